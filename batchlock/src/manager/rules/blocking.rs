//! Fails a blocking request that would wait for a holder which it keeps from running.
//!
//! While a request blocks an executor, nothing on that executor can ask for a key or release one.
//! So the request is checked when it arrives, and again only if an earlier request from that
//! executor is granted.

use super::state::Manager;
use crate::manager::request::{Caller, Executor, Goal, LockRequest};
use crate::protocol::{Error, Key, RequestId};

impl Manager {
    /// Records that a new request blocks its executor, if it does. Returns an error if it could
    /// never be granted.
    pub(super) fn begin_blocking(&mut self, id: RequestId, request: &LockRequest) -> Option<Error> {
        let (Caller::Blocks(executor), Goal::All) = (request.caller, &request.goal) else {
            return None;
        };
        let error = self.stall(request, executor, &request.keys);
        if error.is_none() {
            self.blocked_executors.insert(executor, id);
        }
        error
    }

    /// A request has stopped waiting, so it no longer blocks its executor.
    pub(super) fn end_blocking(&mut self, request: &LockRequest) {
        if let Caller::Blocks(executor) = request.caller {
            self.blocked_executors.remove(&executor);
        }
    }

    /// The executor that must run before a new hold of this `caller` can end.
    pub(super) fn executor_of_hold(&self, caller: Caller) -> Option<Executor> {
        match caller {
            Caller::Runs(executor) => Some(executor),
            Caller::Awaits(executor) => {
                self.blocked_executors.contains_key(&executor).then_some(executor)
            }
            Caller::Free | Caller::Blocks(_) => None,
        }
    }

    /// A hold on `executor` has just been granted these `keys`.
    pub(super) fn check_blocked_executor(&mut self, executor: Executor, keys: &[Key]) {
        let Some(&id) = self.blocked_executors.get(&executor) else { return };
        if let Some(error) = self.stall(self.waiters.request(id), executor, keys) {
            let waiter = self.waiters.take(id);
            self.abort(waiter, Some(error));
        }
    }

    /// The error for a request that wants one of `keys`, if the holds on `executor` leave it no
    /// room.
    fn stall(&self, request: &LockRequest, executor: Executor, keys: &[Key]) -> Option<Error> {
        let is_stopped = |hold| self.holds.executor(hold) == Some(executor);
        let mut wanted = keys.iter().filter(|key| request.keys.binary_search(key).is_ok());
        let (key, hold) = wanted.find_map(|key| {
            Some((key, self.table.fills(key, request.modes.of(key), is_stopped)?))
        })?;
        let more = "; that holder is async code on this same thread or task, which cannot run while \
                    this call blocks it: await the lock, or move the call into spawn_blocking";
        Some(Error::busy(key, self.holder_here(hold, key), more, true))
    }
}
