//! Shared by the examples: where to lock.

/// `REDIS_URL`, if it is set.
pub fn redis_url() -> Option<String> {
    std::env::var("REDIS_URL").ok()
}

/// A locker on `REDIS_URL`, or else on the memory store. It says which.
pub async fn connect(prefix: &str) -> batchlock::Result<batchlock::Locker> {
    let url = redis_url();
    match url {
        Some(_) => println!("Locking in the Redis at REDIS_URL."),
        None => println!("Locking in the memory store. Set REDIS_URL to use Redis."),
    }
    batchlock::Locker::builder().prefix(prefix).connect(url.as_deref().unwrap_or("memory://")).await
}
