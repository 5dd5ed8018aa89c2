use batchlock::{Result, locked};

#[locked(permit = "partner:{name}")]
async fn no_limit(name: &str) -> Result<()> { Ok(()) }

#[locked(keys = "a", limit = 5)]
async fn no_permit() -> Result<()> { Ok(()) }

#[locked(permit = ["a", "b"], limit = 5)]
async fn written_list() -> Result<()> { Ok(()) }

#[locked(permit = names, limit = 5)]
async fn named_list(names: Vec<String>) -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = count)]
async fn not_a_u32(count: usize) -> Result<()> { Ok(()) }

#[locked(shared = [])]
async fn nothing_shared() -> Result<()> { Ok(()) }

#[locked(shared = tenant)]
async fn optional(tenant: Option<u64>) -> Result<()> { Ok(()) }

fn main() {}
