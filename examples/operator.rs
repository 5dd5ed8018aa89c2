//! Lists who holds what, and frees a stuck key. `LOCK_PREFIX` overrides the default prefix.
//!
//! ```text
//! operator list [start of key]
//! operator free <key>
//! ```

mod support;

use anyhow::{Result, bail};

const LIMIT: usize = 1000;

#[tokio::main]
async fn main() -> Result<()> {
    let locker = support::connect(&std::env::var("LOCK_PREFIX").unwrap_or("lock:".into())).await?;
    // The memory store starts empty, so give it something to show.
    let _sample = match support::redis_url() {
        None => Some(locker.lock(["order:7", "sku:tea"]).label("sample").await?),
        Some(_) => None,
    };
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] | ["list"] => list(&locker, "").await,
        ["list", start] => list(&locker, start).await,
        ["free", key] => {
            let was_held = locker.force_release([key]).await? > 0;
            println!("{key:?} {}.", if was_held { "is now free" } else { "was not held" });
            Ok(())
        }
        _ => bail!("usage: operator list [start of key] | operator free <key>"),
    }
}

async fn list(locker: &batchlock::Locker, start: &str) -> Result<()> {
    let holders = locker.list(start, LIMIT).await?;
    for holder in &holders {
        let expiry = holder.ttl().map_or("never expires".into(), |ttl| format!("{ttl:.1?} left"));
        println!("{:?} is held by {holder}; {expiry}", holder.key());
    }
    println!("{} held (at most {LIMIT} are shown).", holders.len());
    Ok(())
}
