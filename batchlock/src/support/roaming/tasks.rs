//! A small set of futures that any thread may poll, one thread at a time.
//!
//! **Invariant.** When a future is woken, either the set's waker is woken too, or a thread that is
//! polling the set will see that before it stops.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Wake, Waker};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::coop::unconstrained;

/// The futures wake each other, so a poll makes several passes. A reply takes two.
const MOST_PASSES: usize = 4;

pub(super) struct TaskSet {
    /// It is locked while the futures are polled.
    running: Mutex<Vec<SetEntry>>,
    /// The futures that have not been polled yet, or `None` once the set is closed.
    added: Mutex<Option<Vec<SetEntry>>>,
    flags: Arc<SetFlags>,
}

#[derive(Default)]
struct SetFlags {
    is_woken: AtomicBool,
    are_all_woken: AtomicBool,
    is_polled: AtomicBool,
    must_yield: AtomicBool,
}

struct SetEntry {
    work: BoxFuture<'static, ()>,
    alarm: Arc<EntryAlarm>,
    waker: Waker,
}

struct EntryAlarm {
    is_woken: AtomicBool,
    flags: Arc<SetFlags>,
    set_waker: Waker,
}

impl Default for TaskSet {
    fn default() -> Self {
        Self { running: Mutex::default(), added: Some(Vec::new()).into(), flags: Arc::default() }
    }
}

impl TaskSet {
    /// `set_waker` must get some thread to poll the set.
    pub(super) fn add(&self, work: BoxFuture<'static, ()>, set_waker: Waker) {
        let (is_woken, flags) = (AtomicBool::new(true), self.flags.clone());
        let alarm = Arc::new(EntryAlarm { is_woken, flags, set_waker });
        let entry = SetEntry { work, alarm: alarm.clone(), waker: alarm.clone().into() };
        if let Some(added) = &mut *self.added.lock() {
            added.push(entry);
        }
        alarm.wake();
    }

    /// Polls the futures that were woken, and returns whether it must be called again. If another
    /// thread is polling them, that thread does the work.
    pub(super) fn poll(&self) -> bool {
        let SetFlags { is_woken, are_all_woken, is_polled, must_yield } = &*self.flags;
        let Some(mut running) = self.running.try_lock() else { return false };
        is_polled.store(true, SeqCst);
        for _ in 0..MOST_PASSES {
            if must_yield.load(SeqCst) || !is_woken.swap(false, SeqCst) {
                break;
            }
            running.extend(self.added.lock().iter_mut().flat_map(|added| added.drain(..)));
            let is_forced = are_all_woken.swap(false, SeqCst);
            running.retain_mut(|SetEntry { work, alarm, waker }| {
                let is_due = alarm.is_woken.swap(false, SeqCst) || is_forced;
                // At the end of its budget, tokio would leave the waker with the current runtime.
                !is_due
                    || pin!(unconstrained(work)).poll(&mut Context::from_waker(waker)).is_pending()
            });
        }
        must_yield.store(false, SeqCst);
        is_polled.store(false, SeqCst);
        drop(running);
        is_woken.load(SeqCst)
    }

    pub(super) fn is_woken(&self) -> bool {
        self.flags.is_woken.load(SeqCst)
    }

    /// Makes the next poll reach every future. The caller must see to that poll.
    pub(super) fn wake_all(&self) {
        self.flags.are_all_woken.store(true, SeqCst);
        self.flags.is_woken.store(true, SeqCst);
    }

    /// Wakes a future that is being polled, and ends this poll of the set after the current pass.
    pub(super) fn yield_now(&self, waker: &Waker) {
        self.flags.must_yield.store(true, SeqCst);
        waker.wake_by_ref();
    }

    /// Drops every future, now and from now on.
    pub(super) fn close(&self) {
        let added = self.added.lock().take();
        let running = std::mem::take(&mut *self.running.lock());
        drop((added, running));
    }
}

impl Wake for EntryAlarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        self.flags.is_woken.store(true, SeqCst);
        if !self.flags.is_polled.load(SeqCst) {
            self.set_waker.wake_by_ref();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use tokio::sync::oneshot;

    use super::*;

    /// tokio's budget would stop at 128, and a renewal's reply could wait behind thousands of others.
    #[tokio::test]
    async fn one_poll_collects_every_reply_however_many_there_are() {
        let (senders, replies): (Vec<_>, Vec<_>) = (0..5000).map(|_| oneshot::channel()).unzip();
        senders.into_iter().for_each(|sender| sender.send(()).unwrap());
        let (set, collected) = (TaskSet::default(), Arc::new(AtomicUsize::new(0)));
        let count = collected.clone();
        let collect = async move {
            for reply in replies {
                reply.await.unwrap();
                count.fetch_add(1, SeqCst);
            }
        };
        set.add(Box::pin(collect), Waker::noop().clone());
        assert_eq!((set.poll(), collected.load(SeqCst)), (false, 5000));
    }
}
