//! A caller that goes away at any point leaves nothing behind.

use std::future::poll_fn;
use std::task::Poll;

use futures_util::FutureExt;
use testkit::{eventually, soon};

use crate::support::*;

#[tokio::test]
async fn a_future_dropped_after_any_number_of_polls_leaves_nothing() {
    let (server, relay, locker) = relayed().await;
    for polls in 0.. {
        let mut call =
            Box::pin(locker.lock(["a", "b"]).run(async |_| tokio::task::yield_now().await));
        let mut left = polls;
        let finished = poll_fn(|cx| {
            if left == 1 {
                relay.hold_replies();
            }
            if left > 0 && call.poll_unpin(cx).is_ready() {
                return Poll::Ready(true);
            }
            left -= 1;
            if left > 0 { Poll::Pending } else { Poll::Ready(false) }
        });
        let finished = soon(finished).await;
        drop(call);
        relay.mend();
        assert!(locker.holders(["a", "b"]).await.unwrap().is_empty(), "after {polls} polls");
        if finished {
            assert!(polls >= 2);
            break;
        }
    }
    soon(locker.close()).await;
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn a_grant_that_nobody_waits_for_is_released() {
    let (server, relay, locker) = relayed().await;
    relay.hold_replies();
    let task = tokio::spawn(locker.lock(["a"]).into_future());
    eventually("the acquire runs", || server.keys() == ["lock:a"]).await;
    task.abort();
    assert!(task.await.unwrap_err().is_cancelled());
    relay.mend();
    eventually("the key is free", || server.keys().is_empty()).await;
}

#[tokio::test]
async fn a_stalled_release_completes_without_its_task() {
    let (server, relay, locker) = relayed().await;
    let guard = locker.lock(["a"]).await.unwrap();
    relay.silence();
    assert!(guard.release().now_or_never().is_none());
    drop(locker);
    assert_eq!(server.keys(), ["lock:a"]);
    relay.mend();
    eventually("the key is free", || server.keys().is_empty()).await;
    eventually("the locker stops", || server.clients().is_empty()).await;
}
