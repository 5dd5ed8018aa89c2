//! The engine behind its mutex. Callers and the driver's tasks each take a turn at it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;

use super::callers::{Callers, Deliveries, Delivery, Progress};
use super::clock::Clock;
use super::in_process::InProcess;
use super::inbox::{Inbox, Sender};
use super::mailbox::{Input, Mailbox};
use super::turn::{Job, State, Turn};
use crate::Result;
use crate::api::stats::SharedStats;
use crate::engine::{Answer, Engine, Request, RequestId, SentCall};
use crate::input::keys::Key;
use crate::store::{Fault, Op, Reply, Signal};

/// A grant that needs no store yields one time in this many, or a tight loop of them would starve
/// the other tasks of its thread, which may include the driver.
const LOCAL_GRANTS_PER_YIELD: u64 = 128;

pub(crate) struct SharedEngine {
    /// `None` once it has stopped.
    state: Mutex<Option<Box<State>>>,
    mailbox: Mailbox,
    has_io: bool,
    requests_made: AtomicU64,
    clock: Clock,
    stats: SharedStats,
}

/// How a caller names its request.
#[derive(Clone, Copy)]
pub(crate) struct Handle {
    pub(crate) id: RequestId,
    /// A nested request may only borrow, and the memory store needs no I/O. Other requests need the
    /// driver anyway, and go by the mailbox.
    takes_turns: bool,
}

impl SharedEngine {
    pub(super) fn new(mut engine: Engine, memory: Option<InProcess>, clock: Clock) -> Self {
        let has_io = memory.is_none();
        if !has_io {
            engine.handle_signal(Signal::Listening(true));
        }
        let (callers, jobs, io_task, alarm, timer_task) = Default::default();
        let state = State { engine, callers, memory, jobs, io_task, alarm, timer_task };
        Self {
            state: Mutex::new(Some(Box::new(state))),
            mailbox: Mailbox::new(),
            has_io,
            requests_made: AtomicU64::new(0),
            clock,
            stats: SharedStats::default(),
        }
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn stats(&self) -> &SharedStats {
        &self.stats
    }

    pub(crate) fn request(&self, request: Request) -> (Handle, Inbox<Progress>) {
        let (id, (sender, inbox)) = (self.new_id(), Inbox::new());
        let handle = Handle { id, takes_turns: !self.has_io || !request.ancestors.is_empty() };
        let input = Input::Request(id, request, sender);
        let is_local = self.give(handle, input, |callers| callers.holding.contains_key(&id));
        (handle, inbox.yielding(!is_local || id.0 % LOCAL_GRANTS_PER_YIELD == 0))
    }

    /// Ends a request, whatever state it is in.
    pub(crate) fn end(&self, handle: Handle) {
        self.give(handle, Input::End(handle.id, None), |_| true);
    }

    /// Ends a hold, and gives the result of its release.
    pub(crate) fn release(&self, handle: Handle) -> Inbox<()> {
        let (id, (sender, inbox)) = (handle.id, Inbox::new());
        let input = Input::End(id, Some(sender));
        inbox.yielding(!self.give(handle, input, |callers| !callers.releasing.contains_key(&id)))
    }

    pub(crate) fn admin(&self, ops: Vec<Op>, is_nested: bool) -> Inbox<Vec<Answer>> {
        let id = self.new_id();
        self.turn_with_inbox(|Turn { state, .. }, sender| {
            state.callers.admin.insert(id, sender);
            state.engine.admin(id, ops, is_nested);
        })
    }

    /// Reaches the servers, without trying again if it cannot.
    pub(crate) fn introduce(&self) -> Inbox<()> {
        self.turn_with_inbox(|Turn { state, .. }, sender| match state.memory {
            Some(_) => drop(sender.send(Ok(()))),
            None => state.jobs.push(Job::Introduce(sender)),
        })
    }

    /// Up to `limit` keys that start with `prefix`.
    pub(crate) fn scan(&self, prefix: String, limit: usize) -> Inbox<Vec<Key>> {
        self.turn_with_inbox(|Turn { state, now, .. }, sender| match &state.memory {
            Some(memory) => drop(sender.send(Ok(memory.scan(&prefix, limit, *now)))),
            None => state.jobs.push(Job::Scan { prefix, limit, sender }),
        })
    }

    /// The inbox fails with `Closed` once the engine has finished.
    pub(crate) fn close(&self) -> Inbox<()> {
        self.turn_with_inbox(|Turn { state, .. }, sender| {
            state.callers.closing.push(sender);
            state.engine.close();
        })
    }

    /// The I/O task's turn: hands in what has come from Redis, and takes what is to go.
    pub(super) fn exchange(
        &self,
        waker: &Waker,
        replies: impl Iterator<Item = (SentCall, Result<Reply, Fault>)>,
        signals: impl Iterator<Item = Signal>,
    ) -> Option<(Vec<SentCall>, Vec<Job>)> {
        self.turn(|Turn { state, .. }| {
            replies.for_each(|(sent, reply)| state.engine.handle_reply(sent, reply));
            signals.for_each(|signal| state.engine.handle_signal(signal));
            state.io_task.get_or_insert_with(|| waker.clone());
            (state.engine.poll_calls(), std::mem::take(&mut state.jobs))
        })
    }

    /// Has the I/O task woken when there is mail.
    pub(super) fn wait_for_mail(&self, waker: &Waker) {
        self.mailbox.wait(waker);
    }

    /// The timer task's turn: fires what is due, and gives the time for the next alarm.
    pub(super) fn tick(&self, waker: &Waker) -> Option<Option<Instant>> {
        self.turn(|Turn { state, .. }| {
            state.timer_task.get_or_insert_with(|| waker.clone());
            state.alarm = state.engine.deadline();
            state.alarm
        })
    }

    /// Loses every hold, and fails every request, now and from now on.
    pub(super) fn stop(&self) {
        let state = self.state.lock().take();
        self.mailbox.close();
        drop(state);
    }

    fn new_id(&self) -> RequestId {
        RequestId(self.requests_made.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Returns whether the input `is_done` with no call to the store.
    fn give(&self, handle: Handle, input: Input, is_done: impl FnOnce(&Callers) -> bool) -> bool {
        if !handle.takes_turns {
            self.mailbox.post(input);
            return false;
        }
        let was_done = self.turn(|turn| {
            turn.handle(input);
            is_done(&turn.state.callers)
        });
        was_done == Some(true)
    }

    /// The sender is new, so using it under the mutex wakes nobody.
    fn turn_with_inbox<T>(&self, act: impl FnOnce(&mut Turn, Sender<T>)) -> Inbox<T> {
        let (sender, inbox) = Inbox::new();
        self.turn(|turn| act(turn, sender));
        inbox
    }

    /// Brings the engine up to the present, and runs `act` on it. `None` if it has stopped.
    fn turn<T>(&self, act: impl FnOnce(&mut Turn) -> T) -> Option<T> {
        let mut deliveries = Deliveries::new();
        let mut locked = self.state.lock();
        let state = locked.as_mut()?;
        // After a panic nothing in the engine can be trusted, so it stops. The caller is told
        // `Closed`, since a second panic in a guard's drop would abort the process.
        let value = catch_unwind(AssertUnwindSafe(|| {
            // Read in this order, under the mutex, so that no input is later than its time.
            let (mail, now) = (self.mailbox.take(), self.clock.now());
            let mut turn = Turn { state, now, stats: &self.stats, deliveries: &mut deliveries };
            turn.begin(mail);
            let value = act(&mut turn);
            turn.finish();
            value
        }));
        let stopped = locked.take_if(|state| value.is_err() || state.engine.is_finished());
        drop(locked);
        // A waker or a subscriber that panics leaves the rest undelivered, grants among them.
        let made =
            catch_unwind(AssertUnwindSafe(|| deliveries.into_iter().for_each(Delivery::make)));
        if stopped.is_some() || made.is_err() {
            self.stop();
        }
        value.ok()
    }
}

#[cfg(test)]
impl SharedEngine {
    pub(super) fn is_unlocked(&self) -> bool {
        !self.state.is_locked()
    }

    pub(super) fn panic_under_the_mutex(&self) {
        self.turn(|_| panic!("a bug in the engine"));
    }
}
