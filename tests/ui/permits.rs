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

#[locked(keys = "a", weight = 5)]
async fn weight_of_nothing() -> Result<()> { Ok(()) }

#[locked(keys = "a", per = "1s")]
async fn rate_of_nothing() -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = 0)]
async fn no_room() -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = 5_000_000_000)]
async fn too_much_room() -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = "5")]
async fn quoted_limit() -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = 5, weight = 6)]
async fn too_heavy() -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = 5, weight = -1)]
async fn negative_weight() -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = 5, weight = text.len())]
async fn weight_that_is_no_u32(text: &str) -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = 5, per = "0s")]
async fn no_window() -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = 5, per = "forever")]
async fn endless_window() -> Result<()> { Ok(()) }

#[locked(permit = "a", limit = 5, per = 60)]
async fn window_with_no_unit() -> Result<()> { Ok(()) }

#[locked(shared = [])]
async fn nothing_shared() -> Result<()> { Ok(()) }

#[locked(shared = tenant)]
async fn optional(tenant: Option<u64>) -> Result<()> { Ok(()) }

fn main() {}
