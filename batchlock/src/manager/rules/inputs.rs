//! The manager's interface: what it is told, and what can be asked of it.

use std::time::{Duration, Instant};

use super::purpose::Purpose;
use super::state::Manager;
use super::waiting::Room;
use crate::manager::fast_path::{FastRecord, FastStage};
use crate::manager::output::Output;
use crate::manager::request::{AdminRequest, Ending, LockRequest};
use crate::manager::waiter::LocalWaiter;
use crate::protocol::{Action, Admin, ErrorKind, MAX_SPAN, Op, RequestId};
use crate::replication::ReplicatedStore;
use crate::support::earliest;

/// A holder that delays closing for this long is probably a loop that nobody has told to stop.
const SLOW_CLOSE: Duration = Duration::from_secs(5);

impl Manager {
    /// Brings the manager up to `now`. The inputs that follow happen at that time.
    pub(crate) fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.settle();
    }

    pub(crate) fn request(&mut self, id: RequestId, request: LockRequest) {
        if self.is_closing && !request.is_nested() {
            return self.output(id, Output::Failed(ErrorKind::Closed.into()));
        }
        if request.may_be_pooled() {
            self.pools.add(id, request, self.now);
            return self.settle();
        }
        let is_fast = self.clear_the_way(&request);
        if let Some(error) =
            self.why_not_lend(&request).or_else(|| self.begin_blocking(id, &request))
        {
            self.output(id, Output::Failed(error));
            return self.settle();
        }
        let order = self.priorities.issue(id, &request, self.store.time(self.now));
        let token = self.leases.new_token(request.modes.len());
        if is_fast {
            let (started, stage) = (self.now, FastStage::ToAcquire);
            self.fast_path.add(FastRecord { request, order, token, started, stage });
            return;
        }
        self.consider(LocalWaiter::new(request, order, token, self.now), Room::Unknown);
        self.settle();
    }

    /// Ends a request in any state, or one of its guards. Returns whether the whole request is
    /// over.
    pub(crate) fn end(&mut self, id: RequestId, ending: Ending) -> bool {
        if ending.is_plain() && self.fast_path.release(id) {
            return true;
        }
        self.promote(id);
        self.pools.remove(id, self.now);
        if self.holds.contains(id) {
            self.end_guard(id, ending);
        } else if let Some(waiter) = self.waiters.try_take(id) {
            self.abort(waiter, None);
        }
        self.settle();
        !self.holds.contains(id)
    }

    /// Runs operations that take no lock, in order with those that do.
    pub(crate) fn admin(&mut self, id: RequestId, request: AdminRequest) {
        if self.is_closing && !request.is_from_a_body {
            return self.output(id, Output::AdminDone(Err(ErrorKind::Closed.into())));
        }
        request.ops.iter().for_each(|op| _ = self.promote_users_of(&op.keys));
        let is_try_set = |op: &&Op| matches!(op.action, Action::Admin(Admin::TrySet { .. }));
        request.ops.iter().filter(is_try_set).for_each(|op| self.stop_keeping(&op.keys));
        // If these operations came between the withdrawal of a waiter's row and its attempt,
        // another locker could take the key first.
        self.post_rows();
        self.store.submit_admin(Purpose::Admin(id), request.ops, self.now);
        self.settle();
    }

    /// Fails the waiters. From now on, only what a running body asks for is served.
    pub(crate) fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.warn_of_slow_close_at = Some(self.now + SLOW_CLOSE);
        }
        self.promote_all();
        for id in self.pools.dissolve() {
            self.output(id, Output::Failed(ErrorKind::Closed.into()));
        }
        for id in self.waiters.outermost() {
            let waiter = self.waiters.take(id);
            self.abort(waiter, Some(ErrorKind::Closed.into()));
        }
        while let Some(keys) = self.table.pop_overkept(self.now + MAX_SPAN) {
            self.stop_keeping(&keys);
        }
        self.settle();
    }

    /// Lets the engine exchange messages with the store, and then acts on whatever has changed.
    pub(crate) fn with_store<T>(
        &mut self,
        exchange: impl FnOnce(&mut ReplicatedStore<Purpose>, Instant) -> T,
    ) -> T {
        let value = exchange(&mut self.store, self.now);
        self.settle();
        value
    }

    /// Tells the store who now heads each local queue that has changed.
    pub(crate) fn post_rows(&mut self) {
        self.table.note_attempts_sent();
        while let Some((key, head)) = self.table.pop_touched(self.store.decides_in_one_call()) {
            self.store.set_head(&key, head);
        }
        self.store.post_rows(self.now);
    }

    pub(crate) fn poll_output(&mut self) -> Option<(RequestId, Output)> {
        self.outputs.pop_front()
    }

    /// Whether there may be something to send to the store.
    pub(crate) fn has_work(&self) -> bool {
        self.fast_path.has_unsent() || self.store.has_work() || self.table.has_touched()
    }

    /// When the manager next needs to be [advanced](Self::advance).
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let Self { table, waiters, holds, leases, store, .. } = self;
        let local = earliest([
            table.deadline(),
            waiters.deadline(),
            holds.deadline(),
            self.deadlocks.deadline(),
        ]);
        let closing = earliest([self.warn_of_slow_close_at, self.lingers_until()]);
        earliest([local, leases.deadline(), store.deadline(), self.fast_path.deadline(), closing])
    }

    /// Whether it is closed, every request has ended, and every release is confirmed or has timed
    /// out.
    pub(crate) fn is_finished(&self) -> bool {
        let is_unused = || self.waiters.is_empty() && self.holds.is_empty();
        let is_done = || self.store.is_idle() && self.lingers_until().is_none();
        self.is_closing && is_unused() && is_done() && !self.has_work()
    }

    fn lingers_until(&self) -> Option<Instant> {
        self.is_closing.then(|| self.store.linger_until())?.filter(|until| self.now < *until)
    }
}
