//! The task that carries calls to the stores and back.
//!
//! Whatever is ready when it wakes is sent at once. It never waits to collect more.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use futures_util::future::Either;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;

use super::shared::SharedEngine;
use super::stores::Stores;
use crate::protocol::{Fault, Reply, Result, Signal, StoreId};
use crate::support::Roaming;
use crate::transport::SentCall;

/// Runs until the engine has stopped.
pub(super) async fn run(
    shared: Arc<SharedEngine>,
    stores: Arc<Stores>,
    mut incoming: UnboundedReceiver<(StoreId, Signal)>,
    roaming: Roaming,
) {
    let (mut calls, mut jobs) = (FuturesUnordered::new(), FuturesUnordered::new());
    // A `FuturesUnordered` wakes itself whenever it has polled all its futures, which would add a turn
    // to each lone call. One future that is never woken prevents that.
    calls.push(Either::Left(pending()));
    let (mut replies, mut signals) = (Vec::new(), Vec::new());
    poll_fn(|cx| {
        collect_ready(&mut calls, &mut replies, cx);
        while let Poll::Ready(Some(signal)) = incoming.poll_recv(cx) {
            signals.push(signal);
        }
        let Some((new_calls, new_jobs, answered)) =
            shared.exchange(cx.waker(), replies.drain(..), signals.drain(..))
        else {
            return Poll::Ready(());
        };
        roaming.note_callers(answered);
        let is_busy = !new_calls.is_empty() && calls.len() + new_calls.len() > 2;
        calls.extend(new_calls.into_iter().map(|sent| Either::Right(send(&stores, sent))));
        jobs.extend(new_jobs.into_iter().map(|job| job.run(&stores, shared.clock().now())));
        collect_ready(&mut jobs, &mut Vec::new(), cx);
        collect_ready(&mut calls, &mut replies, cx);
        // When there are several calls, yield so that the connections write them, and Redis works
        // while this task does. Meanwhile mail gathers for the next call, and its senders need not
        // wake this task. For a lone call, the extra turn would cost more than it saves.
        if is_busy || !replies.is_empty() || !shared.wait_for_mail(cx.waker()) {
            roaming.yield_now(cx.waker());
        }
        Poll::Pending
    })
    .await;
}

/// Polls every future that has been woken. The windows bound that work.
fn collect_ready<F: Future>(
    futures: &mut FuturesUnordered<F>,
    outputs: &mut Vec<F::Output>,
    cx: &mut Context<'_>,
) {
    while !futures.is_empty()
        && let Poll::Ready(Some(output)) = futures.poll_next_unpin(cx)
    {
        outputs.push(output);
    }
}

async fn send(stores: &Stores, sent: SentCall) -> (SentCall, Result<Reply, Fault>) {
    let reply = stores.call(&sent).await;
    (sent, reply)
}
