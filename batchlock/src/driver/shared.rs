//! The engine behind its mutex. A *turn* is one spell of holding that mutex, by a caller or by one
//! of the driver's tasks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::callers::{Callers, Deliveries, Delivery, Progress};
use super::clock::Clock;
use super::inbox::{Inbox, Sender};
use super::job::Job;
use super::mailbox::{Input, Mailbox};
use super::stats::SharedStats;
use super::stores::Stores;
use super::turn::{State, Turn};
use crate::engine::Engine;
use crate::manager::{AdminRequest, Disposal, Ending, LockRequest};
use crate::protocol::{
    Diagnosis, Error, ErrorKind, Fault, Issuer, Key, Reply, RequestId, Result, ServerId, Signal,
    StoreId,
};
use crate::replication::Survey;
use crate::support::Reporter;
use crate::transport::SentCall;

/// A grant that needs no store yields once in this many times. Otherwise a tight loop of them would
/// starve the other tasks on its thread, which may include the driver.
const LOCAL_GRANTS_PER_YIELD: u64 = 128;
/// The longest that dropping a locker's last handle blocks its thread.
const LAST_WAIT: Duration = Duration::from_millis(250);

pub(crate) struct SharedEngine {
    /// The state is `None` once the engine has stopped.
    state: Mutex<Option<Box<State>>>,
    stopped: Condvar,
    mailbox: Mailbox,
    has_io: bool,
    requests_made: AtomicU64,
    clock: Clock,
    stats: SharedStats,
    reporter: Reporter,
    /// Detects a `fork`. Unlike reading the process id, it costs no system call.
    forks: forkguard::Guard,
}

/// How a caller names its request.
#[derive(Clone, Copy)]
pub(crate) struct Handle {
    pub(crate) id: RequestId,
    /// A measure of its work. It is narrow, because each locked function's future has several handles.
    key_count: u32,
    /// Whether its inputs are handled in a turn of the caller's own, because they may need no I/O.
    /// Other inputs need the driver anyway, and go by the mailbox.
    takes_turns: bool,
}

impl SharedEngine {
    pub(super) fn new(
        mut engine: Engine,
        in_process: Option<Arc<Stores>>,
        clock: Clock,
        reporter: Reporter,
    ) -> Self {
        let has_io = in_process.is_none();
        if !has_io {
            engine.handle_signal(StoreId::default(), Signal::Listening(ServerId::default(), true));
        }
        let (callers, jobs, io_task, alarm, timer_task) = Default::default();
        let state = State { engine, callers, in_process, jobs, io_task, alarm, timer_task };
        Self {
            state: Mutex::new(Some(Box::new(state))),
            stopped: Condvar::new(),
            mailbox: Mailbox::new(),
            has_io,
            requests_made: AtomicU64::new(0),
            clock,
            stats: SharedStats::default(),
            reporter,
            forks: forkguard::new(),
        }
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn stats(&self) -> &SharedStats {
        &self.stats
    }

    pub(crate) fn request(&self, request: LockRequest) -> (Handle, Inbox<Progress>) {
        let (id, key_count) = (self.new_id(), request.keys.len() as u32);
        let takes_turns = request.may_be_granted_locally() || !self.has_io;
        let handle = Handle { id, key_count, takes_turns };
        let may_skip_yield = id.0 % LOCAL_GRANTS_PER_YIELD != 0;
        let is_granted = |callers: &Callers| may_skip_yield && callers.holding.contains_key(&id);
        (handle, self.give(handle, |sender| Input::Request(id, request, sender), is_granted))
    }

    /// Ends a request whose caller has no guard.
    pub(crate) fn cancel(&self, handle: Handle) {
        self.tell(handle, Input::Cancel(handle.id));
    }

    /// Ends a guard without waiting for the result. `part` is its key, if the hold was split.
    pub(crate) fn release_in_background(&self, handle: Handle, part: Option<Key>) {
        let (handle, ending) = self.ending(handle, part, Disposal::Release);
        self.tell(handle, Input::Release(handle.id, ending, None));
    }

    /// Ends a guard. The inbox gets the result once the store has answered.
    pub(crate) fn release(
        &self,
        handle: Handle,
        part: Option<Key>,
        disposal: Disposal,
    ) -> Inbox<Option<Issuer>> {
        let (handle, ending) = self.ending(handle, part, disposal);
        let id = ending.result_id(handle.id);
        let is_released = |callers: &Callers| !callers.releasing.contains_key(&id);
        self.give(handle, |sender| Input::Release(handle.id, ending, Some(sender)), is_released)
    }

    /// Renews a hold's keys if its end would not release them all. Any loss is published before the
    /// inbox is answered.
    pub(crate) fn verify(&self, hold: Handle) -> Inbox<()> {
        let (id, handle) = (self.new_id(), Handle { takes_turns: true, ..hold });
        let is_done = |callers: &Callers| !callers.verifying.contains_key(&id);
        self.give(handle, |sender| Input::Verify { id, hold: hold.id, sender }, is_done)
    }

    pub(crate) fn admin(&self, request: AdminRequest) -> Inbox<Survey> {
        let key_count = request.ops.iter().map(|op| op.keys.len()).sum::<usize>() as u32;
        let id = self.new_id();
        let handle = Handle { id, key_count, takes_turns: true };
        self.give(handle, |sender| Input::Admin(id, request, sender), |_| false)
    }

    /// Connects to the stores once, without trying again.
    pub(crate) fn reach(&self) -> Inbox<()> {
        self.start_job(Job::Reach)
    }

    pub(crate) fn wait_out_grace(&self) -> Inbox<()> {
        self.start_job(Job::WaitOutGrace)
    }

    /// Finds up to `limit` keys that start with `prefix`.
    pub(crate) fn scan(&self, prefix: String, limit: usize) -> Inbox<Vec<Key>> {
        self.start_job(|sender| Job::Scan { prefix, limit, sender })
    }

    pub(crate) fn diagnose(&self) -> Inbox<Diagnosis> {
        self.start_job(Job::Diagnose)
    }

    /// The inbox fails with `Closed` once the engine has finished.
    pub(crate) fn close(&self) -> Inbox<()> {
        let handle = Handle { id: self.new_id(), key_count: 0, takes_turns: true };
        self.give(handle, Input::Close, |_| false)
    }

    /// Closes the engine, and waits briefly for its releases, because the process may be about to
    /// exit.
    pub(crate) fn close_and_linger(&self) {
        self.close();
        if self.may_block() {
            self.stopped.wait_while_for(&mut self.state.lock(), |state| state.is_some(), LAST_WAIT);
        }
    }

    /// The I/O task's turn: it hands in replies and signals, and takes the calls and jobs to send.
    /// It also learns how many callers it has answered.
    pub(super) fn exchange(
        &self,
        waker: &Waker,
        replies: impl Iterator<Item = (SentCall, Result<Reply, Fault>)>,
        signals: impl Iterator<Item = (StoreId, Signal)>,
    ) -> Option<(Vec<SentCall>, Vec<Job>, usize)> {
        self.turn(|turn| {
            let state = &mut *turn.state;
            signals.for_each(|(store, signal)| state.engine.handle_signal(store, signal));
            replies.for_each(|(sent, reply)| state.engine.handle_reply(sent, reply));
            state.io_task.get_or_insert_with(|| waker.clone());
            (state.engine.poll_calls(), std::mem::take(&mut state.jobs), turn.count_answers())
        })
    }

    /// Hands in a signal from a store in this process, which has no I/O task.
    pub(super) fn signal(&self, store: StoreId, signal: Signal) {
        self.turn(|Turn { state, .. }| state.engine.handle_signal(store, signal));
    }

    /// Arranges for mail to wake the I/O task. Returns false if there is already mail.
    pub(super) fn wait_for_mail(&self, waker: &Waker) -> bool {
        self.mailbox.wait(waker)
    }

    /// The timer task's turn: it fires what is due, and gets the time for the next alarm. Returns
    /// `None` once the engine has stopped.
    pub(super) fn tick(&self, waker: &Waker) -> Option<Option<Instant>> {
        self.turn(|Turn { state, .. }| {
            state.timer_task.get_or_insert_with(|| waker.clone());
            state.alarm = state.engine.manager.deadline();
            state.alarm
        })
    }

    /// Loses every hold, and fails every request, now and from now on.
    pub(super) fn stop(&self) {
        let state = self.state.lock().take();
        self.mailbox.close();
        self.stopped.notify_all();
        drop(state);
    }

    pub(crate) fn check_blocking(&self) -> Result<()> {
        let refusal = "a blocking call could stop the runtime that this locker runs on; \
                       make the locker without Builder::runtime";
        if self.clock.0.is_none() { Ok(()) } else { Err(Error::invalid(refusal)) }
    }

    /// Whether this thread may block until the engine stops. A tokio task must not, because it may
    /// be one of the driver's. On a user's runtime, any thread may be the one that the driver
    /// needs.
    pub(super) fn may_block(&self) -> bool {
        self.clock.0.is_none() && tokio::task::try_id().is_none() && self.check_process().is_ok()
    }

    fn ending(&self, handle: Handle, part: Option<Key>, disposal: Disposal) -> (Handle, Ending) {
        let key_count = if part.is_some() { 1 } else { handle.key_count };
        let part = part.map(|key| (key, self.new_id()));
        (Handle { key_count, ..handle }, Ending { loss: None, part, disposal })
    }

    fn new_id(&self) -> RequestId {
        RequestId(self.requests_made.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Fails in the child of a `fork`. The child has no driver, shares its parent's sockets, and
    /// may find a mutex locked for ever.
    fn check_process(&self) -> Result<()> {
        // A guard reports each fork only once, so a copy is asked.
        if !self.forks.clone().detected_fork() {
            return Ok(());
        }
        let cause = "it was made before this process was forked; make a new locker in the child";
        Err(Error::new(ErrorKind::Closed, cause))
    }

    /// Hands in an input that has no answer.
    fn tell(&self, handle: Handle, input: Input) {
        if self.check_process().is_ok() {
            self.hand_in(handle, input, |_| true);
        }
    }

    /// Hands in an input that has an answer. The caller will yield, unless the input `is_done` at
    /// once.
    fn give<T>(
        &self,
        handle: Handle,
        input: impl FnOnce(Sender<T>) -> Input,
        is_done: impl FnOnce(&Callers) -> bool,
    ) -> Inbox<T> {
        self.with_inbox(|sender| !self.hand_in(handle, input(sender), is_done))
    }

    /// Handles an input in a turn, or else posts it. Returns whether it `is_done` already.
    fn hand_in(
        &self,
        handle: Handle,
        input: Input,
        is_done: impl FnOnce(&Callers) -> bool,
    ) -> bool {
        let mut unread = Some(input);
        let handle_now = |turn: &mut Turn| {
            turn.handle(unread.take_if(|_| turn.has_read_all_mail)?);
            Some(is_done(&turn.state.callers))
        };
        let was_done = handle.takes_turns && self.turn(handle_now).flatten() == Some(true);
        if let Some(input) = unread {
            self.mailbox.post((input, handle.key_count as usize));
        }
        was_done
    }

    fn start_job<T>(&self, job: impl FnOnce(Sender<T>) -> Job) -> Inbox<T> {
        self.with_inbox(|sender| self.turn(|turn| turn.start_job(job(sender))).is_some())
    }

    /// Makes an inbox, and gives its sender to `ask`, which returns whether the caller must yield.
    fn with_inbox<T>(&self, ask: impl FnOnce(Sender<T>) -> bool) -> Inbox<T> {
        if let Err(error) = self.check_process() {
            return Inbox::failed(error);
        }
        let (sender, inbox) = Inbox::new();
        inbox.yielding(ask(sender))
    }

    /// Brings the engine up to the present, and runs `act` on it. Returns `None` if the engine has
    /// stopped.
    fn turn<T>(&self, act: impl FnOnce(&mut Turn) -> T) -> Option<T> {
        let mut deliveries = Deliveries::new();
        let mut locked = self.state.lock();
        let state = locked.as_mut()?;
        // After a panic nothing in the engine can be trusted, so it stops. The caller gets `Closed`
        // rather than the panic, because a second panic in a guard's drop would abort the process.
        let value = catch_unwind(AssertUnwindSafe(|| {
            // The mail is taken before the clock is read, both under the mutex, so that no input is
            // newer than the turn's time.
            let ((mail, has_read_all_mail), now) = (self.mailbox.take(), self.clock.now());
            let (stats, deliveries) = (&self.stats, &mut deliveries);
            let mut turn = Turn { state, now, has_read_all_mail, stats, deliveries };
            turn.begin(mail);
            let value = act(&mut turn);
            turn.finish();
            value
        }));
        let stopped = locked.take_if(|state| value.is_err() || state.engine.manager.is_finished());
        drop(locked);
        // If a waker panics, the remaining deliveries are lost, and they may include grants. So the
        // engine stops then too.
        let make = |delivery: Delivery| delivery.make(&self.reporter);
        let made = catch_unwind(AssertUnwindSafe(|| deliveries.into_iter().for_each(make)));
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
