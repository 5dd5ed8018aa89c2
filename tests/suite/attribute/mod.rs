//! `#[locked]` on every shape of function, with every option.

mod drops;
mod finishing;
mod keys;
mod lints;
mod modes;
mod options;
mod shapes;

use batchlock::with_locker;

use crate::support::{builder, held_keys};

/// Runs a test with a memory store standing in for the global locker.
async fn isolated(test: impl Future<Output = ()>) {
    testkit::soon(with_locker(builder().in_memory().unwrap(), async {
        test.await;
        assert_eq!(locked_now().await, "", "keys were left");
    }))
    .await;
}

/// The keys held in the store after an `.await`, joined by spaces.
async fn locked_now() -> String {
    tokio::task::yield_now().await;
    held_keys(&batchlock::global().unwrap()).await.join(" ")
}

fn assert_send<T: Send>(value: T) -> T {
    value
}
