//! Shared by the examples: where to lock, and when to stop.

#![allow(dead_code, reason = "each example uses only a part of this")]

use tokio::signal::unix::{SignalKind, signal};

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

/// Starts to listen for Ctrl-C and `SIGTERM`. The future resolves when one of them has come.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Serves `app` on `PORT` until it is told to stop, and then closes the global locker.
pub async fn serve(app: axum::Router) -> anyhow::Result<()> {
    let (port, stop) =
        (std::env::var("PORT").map_or(Ok(3000), |port| port.parse())?, stop_signal()?);
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("Listening on {}", listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;

    // axum does not wait for a body whose client has hung up. This does, and sends the last releases.
    batchlock::global()?.close().await;
    println!("Stopped with no key held.");
    Ok(())
}
