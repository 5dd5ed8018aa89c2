//! The engine behind its mutex. Callers and the driver's tasks each take a turn at it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;

use super::callers::{Callers, Deliveries, Delivery, Progress};
use super::clock::Clock;
use super::in_process::InProcess;
use super::inbox::{Inbox, Sender};
use crate::api::stats::SharedStats;
use crate::engine::{Answers, Engine, Request, RequestId, SentCall};
use crate::input::keys::Key;
use crate::store::{Fault, Op, Reply, Signal};
use crate::{ErrorKind, Result};

/// A grant that needs no store yields one time in this many, or a tight loop of them would starve
/// the other tasks of its thread, which may include the driver.
const LOCAL_GRANTS_PER_YIELD: u64 = 128;

pub(crate) struct SharedEngine {
    /// `None` once it has stopped.
    state: Mutex<Option<Box<State>>>,
    clock: Clock,
    stats: SharedStats,
}

struct State {
    engine: Engine,
    callers: Callers,
    /// The memory store needs no I/O, so each turn serves its own calls.
    memory: Option<InProcess>,
    /// For the I/O task, which is woken when there is something to send.
    jobs: Vec<Job>,
    io_task: Option<Waker>,
    /// For the timer task, which is woken when a deadline comes before its alarm.
    alarm: Option<Instant>,
    timer_task: Option<Waker>,
}

/// Work for Redis alone, which needs no place in the order of operations.
pub(super) enum Job {
    Introduce(Sender<()>),
    Scan { prefix: String, limit: usize, sender: Sender<Vec<Key>> },
}

/// One time that the mutex is held.
struct Turn<'a> {
    state: &'a mut State,
    now: Instant,
    stats: &'a SharedStats,
    deliveries: &'a mut Deliveries,
}

impl SharedEngine {
    pub(super) fn new(mut engine: Engine, memory: Option<InProcess>, clock: Clock) -> Self {
        if memory.is_some() {
            engine.handle_signal(Signal::Listening(true));
        }
        let (callers, jobs, io_task, alarm, timer_task) = Default::default();
        let state = State { engine, callers, memory, jobs, io_task, alarm, timer_task };
        Self { state: Mutex::new(Some(Box::new(state))), clock, stats: SharedStats::default() }
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn stats(&self) -> &SharedStats {
        &self.stats
    }

    pub(crate) fn request(&self, request: Request) -> Result<(RequestId, Inbox<Progress>)> {
        let (sender, inbox) = Inbox::new();
        let made = self.turn(|turn| {
            let id = turn.state.engine.request(request);
            turn.state.callers.waiting.insert(id, sender);
            turn.route_outputs();
            (id, turn.state.callers.holding.contains_key(&id))
        });
        let (id, is_local) = made.ok_or(ErrorKind::Closed)?;
        Ok((id, inbox.yielding(!is_local || id.0 % LOCAL_GRANTS_PER_YIELD == 0)))
    }

    /// Ends a request, whatever state it is in.
    pub(crate) fn end(&self, id: RequestId) {
        let sender = self.turn(|turn| {
            turn.end(id);
            turn.state.callers.waiting.remove(&id)
        });
        drop(sender);
    }

    /// Ends a hold, and gives the result of its release.
    pub(crate) fn release(&self, id: RequestId) -> Inbox<()> {
        let (sender, inbox) = Inbox::new();
        let needs_store = self.turn(|turn| {
            turn.state.callers.releasing.insert(id, sender);
            turn.end(id);
            turn.route_outputs();
            turn.state.callers.releasing.contains_key(&id)
        });
        inbox.yielding(needs_store == Some(true))
    }

    pub(crate) fn admin(&self, ops: Vec<Op>, is_nested: bool) -> Inbox<Box<Answers>> {
        self.turn_with_inbox(|Turn { state, .. }, sender| {
            state.callers.admin.insert(state.engine.admin(ops, is_nested), sender);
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
        drop(state);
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
            // Read under the mutex, so that the engine's time follows the order of its inputs.
            let now = self.clock.now();
            state.engine.advance(now);
            let mut turn = Turn { state, now, stats: &self.stats, deliveries: &mut deliveries };
            let value = act(&mut turn);
            turn.finish();
            value
        }));
        let stopped = locked.take_if(|state| value.is_err() || state.engine.is_finished());
        drop(locked);
        deliveries.into_iter().for_each(Delivery::make);
        drop(stopped);
        value.ok()
    }
}

impl Turn<'_> {
    fn end(&mut self, id: RequestId) {
        // The clock may have lost this very hold, or granted this very request, a moment ago.
        self.route_outputs();
        let grant = self.state.callers.holding.remove(&id);
        self.state.engine.end(id, grant.and_then(|grant| grant.known_loss()));
    }

    fn route_outputs(&mut self) {
        while let Some((id, output)) = self.state.engine.poll_output() {
            self.deliveries.extend(self.state.callers.route(id, output, self.stats));
        }
    }

    fn finish(&mut self) {
        let State { engine, memory, jobs, io_task, alarm, timer_task, .. } = self.state;
        if let Some(memory) = memory {
            memory.serve(engine, self.now);
        }
        if engine.has_calls() || !jobs.is_empty() {
            self.deliveries.extend(io_task.take().map(Delivery::Wake));
        }
        // An early alarm is harmless, and cheaper than moving it for every lock.
        if engine.deadline().is_some_and(|deadline| alarm.is_none_or(|alarm| deadline < alarm)) {
            self.deliveries.extend(timer_task.take().map(Delivery::Wake));
        }
        self.route_outputs();
    }
}

impl Drop for State {
    /// The timer task then finds the engine gone, and ends the driver.
    fn drop(&mut self) {
        self.timer_task.take().inspect(|task| task.wake_by_ref());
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
