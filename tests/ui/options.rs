use batchlock::{Result, locked};

#[locked]
async fn no_keys() -> Result<()> { Ok(()) }

#[locked("user:{id}")]
async fn no_name(id: u64) -> Result<()> { Ok(()) }

#[locked(key = "user:{id}")]
async fn misspelt(id: u64) -> Result<()> { Ok(()) }

#[locked(keys = "a", wait = "1s", wait = "2s")]
async fn twice() -> Result<()> { Ok(()) }

#[locked(keys = "a", held)]
async fn no_value() -> Result<()> { Ok(()) }

#[locked(keys = "a", wait = "5 sekunden")]
async fn bad_unit() -> Result<()> { Ok(()) }

#[locked(keys = "a", wait = 5)]
async fn no_unit() -> Result<()> { Ok(()) }

#[locked(keys = "a", lease = "forever")]
async fn endless_lease() -> Result<()> { Ok(()) }

#[locked(keys = "a", keep = "forever")]
async fn endless_keep() -> Result<()> { Ok(()) }

#[locked(keys = "a", on_lost = "finish")]
async fn quoted_choice() -> Result<()> { Ok(()) }

#[locked(keys = "a", locker = url)]
async fn not_a_locker(url: String) -> Result<()> { Ok(()) }

#[locked(keys = "a", on_lost = fail, release = background)]
async fn cannot_know() -> Result<()> { Ok(()) }

fn main() {
    // Each function is still emitted, so its callers get no errors of their own.
    let _ = (no_keys(), misspelt(1), bad_unit());
}
