//! What lies behind the mutex, and what is done each time that it is held.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use super::callers::{Callers, Deliveries, Delivery};
use super::in_process::InProcess;
use super::inbox::Sender;
use super::mailbox::{Input, Letter};
use crate::Diagnosis;
use crate::api::stats::SharedStats;
use crate::engine::{Ending, Engine, RequestId};
use crate::input::keys::Key;

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) callers: Callers,
    /// The memory store needs no I/O, so each turn serves its own calls.
    pub(super) memory: Option<InProcess>,
    /// For the I/O task, which is woken when there is something to send.
    pub(super) jobs: Vec<Job>,
    pub(super) io_task: Option<Waker>,
    /// For the timer task, which is woken when a deadline comes before its alarm.
    pub(super) alarm: Option<Instant>,
    pub(super) timer_task: Option<Waker>,
}

/// Work for Redis alone, which is not ordered with the operations.
pub(super) enum Job {
    Reach(Sender<()>),
    Diagnose(Sender<Diagnosis>),
    Scan { prefix: String, limit: usize, sender: Sender<Vec<Key>> },
}

pub(super) struct Turn<'a> {
    pub(super) state: &'a mut State,
    pub(super) now: Instant,
    /// An input may be handled at once only then, or it would pass earlier ones.
    pub(super) has_read_all_mail: bool,
    pub(super) stats: &'a SharedStats,
    pub(super) deliveries: &'a mut Deliveries,
}

impl Turn<'_> {
    /// Brings the engine up to the present, and hands it the mail.
    pub(super) fn begin(&mut self, mail: VecDeque<Letter>) {
        self.state.engine.advance(self.now);
        self.route_outputs();
        mail.into_iter().for_each(|(input, _)| self.handle(input));
    }

    pub(super) fn handle(&mut self, input: Input) {
        let State { engine, callers, .. } = self.state;
        match input {
            Input::Request(id, request, sender) => {
                callers.waiting.insert(id, sender);
                engine.request(id, request);
            }
            Input::Cancel(id) => self.end(id, Ending::default()),
            Input::Release(id, ending, sender) => {
                callers.releasing.extend(sender.map(|sender| (ending.result_id(id), sender)));
                self.end(id, ending);
            }
            Input::Verify { id, hold, sender } => {
                callers.admin.insert(id, sender);
                engine.verify(id, hold);
            }
            Input::Admin { id, ops, is_nested, sender } => {
                callers.admin.insert(id, sender);
                engine.admin(id, ops, is_nested);
            }
            Input::Close(sender) => {
                callers.closing.push(sender);
                engine.close();
            }
        }
        self.route_outputs();
    }

    /// Serves the memory store, and wakes whichever of the driver's tasks has work.
    pub(super) fn finish(&mut self) {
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

    fn end(&mut self, id: RequestId, ending: Ending) {
        let State { engine, callers, .. } = self.state;
        self.deliveries.extend(callers.waiting.remove(&id).map(Delivery::Dismiss));
        let grant = callers.holding.remove(&id);
        let loss = grant.as_ref().and_then(|grant| grant.known_loss());
        if !engine.end(id, Ending { loss, ..ending }) {
            callers.holding.extend(grant.map(|grant| (id, grant)));
        }
    }

    fn route_outputs(&mut self) {
        while let Some((id, output)) = self.state.engine.poll_output() {
            if let Some(delivery) = self.state.callers.route(id, output, self.stats) {
                self.deliveries.push(delivery);
            }
        }
    }
}

impl Drop for State {
    /// The timer task then finds the engine gone, and ends the driver.
    fn drop(&mut self) {
        if let Some(task) = self.timer_task.take() {
            task.wake();
        }
    }
}
