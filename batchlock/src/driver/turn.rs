//! What lies behind the mutex, and what is done in each turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use futures_util::FutureExt;

use super::callers::{Callers, Deliveries, Delivery};
use super::job::Job;
use super::mailbox::{Input, Letter};
use super::stats::SharedStats;
use super::stores::Stores;
use crate::engine::Engine;
use crate::manager::Ending;
use crate::protocol::RequestId;

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) callers: Callers,
    /// A store that is in this process needs no I/O, so each turn runs its own calls.
    pub(super) in_process: Option<Arc<Stores>>,
    /// The jobs for the I/O task, which is woken when there is something to send.
    pub(super) jobs: Vec<Job>,
    pub(super) io_task: Option<Waker>,
    /// When the timer task's alarm is set for. The task is woken if a deadline comes before that.
    pub(super) alarm: Option<Instant>,
    pub(super) timer_task: Option<Waker>,
}

pub(super) struct Turn<'a> {
    pub(super) state: &'a mut State,
    pub(super) now: Instant,
    /// Only if this is true may the caller's own input be handled at once. Otherwise it would pass
    /// earlier inputs.
    pub(super) has_read_all_mail: bool,
    pub(super) stats: &'a SharedStats,
    pub(super) deliveries: &'a mut Deliveries,
}

impl Turn<'_> {
    /// Brings the engine up to the present, and hands it the mail.
    pub(super) fn begin(&mut self, mail: VecDeque<Letter>) {
        self.state.engine.manager.advance(self.now);
        self.route_outputs();
        mail.into_iter().for_each(|(input, _)| self.handle(input));
    }

    /// Hands a job to the I/O task, or runs it now if the store is in this process. Its sender is
    /// new, so answering it under the mutex wakes nobody.
    pub(super) fn start_job(&mut self, job: Job) {
        match &self.state.in_process {
            Some(stores) => job.run(stores, self.now).now_or_never().expect(AT_ONCE),
            None => self.state.jobs.push(job),
        }
    }

    pub(super) fn handle(&mut self, input: Input) {
        let State { engine, callers, .. } = self.state;
        match input {
            Input::Request(id, request, sender) => {
                callers.waiting.insert(id, sender);
                engine.manager.request(id, request);
            }
            Input::Cancel(id) => self.end(id, Ending::default()),
            Input::Release(id, ending, sender) => {
                callers.releasing.extend(sender.map(|sender| (ending.result_id(id), sender)));
                self.end(id, ending);
            }
            Input::Verify { id, hold, sender } => {
                callers.verifying.insert(id, sender);
                engine.manager.verify(id, hold);
            }
            Input::Admin(id, request, sender) => {
                callers.admin.insert(id, sender);
                engine.manager.admin(id, request);
            }
            Input::Close(sender) => {
                callers.closing.push(sender);
                engine.manager.close();
            }
        }
        self.route_outputs();
    }

    /// Runs the calls to a store in this process, and wakes whichever of the driver's tasks has
    /// work.
    pub(super) fn finish(&mut self) {
        let State { engine, in_process, jobs, io_task, alarm, timer_task, .. } = self.state;
        if let Some(stores) = in_process {
            serve(stores, engine);
        }
        if engine.has_calls() || !jobs.is_empty() {
            self.deliveries.extend(io_task.take().map(Delivery::Wake));
        }
        // An early alarm is harmless, and cheaper than moving it for every lock.
        if engine
            .manager
            .deadline()
            .is_some_and(|deadline| alarm.is_none_or(|alarm| deadline < alarm))
        {
            self.deliveries.extend(timer_task.take().map(Delivery::Wake));
        }
        self.route_outputs();
    }

    /// How many callers this turn has a grant, an error or a release's result for, so far.
    pub(super) fn count_answers(&mut self) -> usize {
        self.route_outputs();
        let is_answer = |it: &&_| matches!(it, Delivery::Progress(..) | Delivery::Released(..));
        self.deliveries.iter().filter(is_answer).count()
    }

    fn end(&mut self, id: RequestId, ending: Ending) {
        let State { engine, callers, .. } = self.state;
        self.deliveries.extend(callers.waiting.remove(&id).map(Delivery::Dismiss));
        let grant = callers.holding.remove(&id);
        let loss = grant.as_ref().and_then(|grant| grant.known_loss());
        if !engine.manager.end(id, Ending { loss, ..ending }) {
            callers.holding.extend(grant.map(|grant| (id, grant)));
        }
    }

    fn route_outputs(&mut self) {
        while let Some((id, output)) = self.state.engine.manager.poll_output() {
            if let Some(delivery) = self.state.callers.route(id, output, self.stats) {
                self.deliveries.push(delivery);
            }
        }
    }
}

/// Answers the engine's calls from a store in this process, until there are no more.
fn serve(stores: &Stores, engine: &mut Engine) {
    while engine.has_calls() {
        for sent in engine.poll_calls() {
            let reply = stores.call(&sent).now_or_never().expect(AT_ONCE);
            engine.handle_reply(sent, reply);
        }
    }
}

const AT_ONCE: &str = "a store in this process answers at once";

impl Drop for State {
    /// Wakes the timer task, which finds that the engine has gone and ends the driver.
    fn drop(&mut self) {
        if let Some(task) = self.timer_task.take() {
            task.wake();
        }
    }
}
