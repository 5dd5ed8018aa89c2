//! The rules for the [fast path](crate::manager::fast_path): who may take it, and how a request leaves
//! it.

use super::purpose::{GuardId, Purpose};
use super::state::Manager;
use super::waiting::Room;
use crate::manager::fast_path::{FastRecord, FastStage};
use crate::manager::output::Output;
use crate::manager::request::{Caller, LockRequest};
use crate::manager::waiter::{LocalWaiter, Phase};
use crate::protocol::{
    Action, Expiry, Key, KeyMap, Mode, Op, Release, RequestId, RequestedModes, Token, safe_until,
};
use crate::replication::{DirectAnswer, Fences, Receipt, ResendPolicy};

/// If no more operations than this are ready on the fast path, and another call is about to leave, they
/// go in that call. A call of their own would cost more than their promotion does.
const FEW: usize = 4;

impl Manager {
    /// Promotes the users of a new request's keys. Returns whether it may take the fast path itself.
    pub(super) fn clear_the_way(&mut self, request: &LockRequest) -> bool {
        !self.promote_users_of(&request.keys)
            && request.is_plain()
            && self.fast_path.has_room_for(request.keys.len())
            && self.store.takes_direct_calls()
            && !request.keys.iter().any(|key| self.table.knows(key))
    }

    /// Sends what is ready on the fast path. The rows must have been posted.
    pub(crate) fn send_fast_path(&mut self) {
        if !self.fast_path.has_unsent() {
            return;
        }
        let unsent = self.fast_path.take_unsent();
        let has_company = self.store.fix_order(self.now) && unsent.len() <= FEW;
        for id in unsent {
            let Some(record) = self.fast_path.get(id) else { continue };
            if has_company || !self.store.may_send_direct(&record.request.keys) {
                self.promote(id);
                continue;
            }
            let FastRecord { request, order, token, started, stage } = record;
            *stage = match *stage {
                FastStage::ToAcquire => {
                    let op = request.acquire(
                        request.keys.clone(),
                        KeyMap::EMPTY,
                        (*token, order.priority),
                        request.wait().is_zero(),
                    );
                    let op = Op { keys: op.keys, action: Action::Acquire(op.action) };
                    let policy = ResendPolicy::Since(*started);
                    let pending =
                        self.store.send_direct(Purpose::Attempt(id), op, policy, self.now);
                    FastStage::Acquiring(pending, self.now)
                }
                FastStage::ToRelease(answer) => {
                    let (purpose, op) = release_of(request, id, *token, answer);
                    let policy = ResendPolicy::Persist(self.now, request.options.lease);
                    FastStage::Releasing(self.store.send_direct(purpose, op, policy, self.now))
                }
                stage => stage,
            };
        }
    }

    /// An operation on the fast path has simply succeeded.
    pub(super) fn finish_direct(&mut self, purpose: Purpose, answer: DirectAnswer) {
        match purpose {
            Purpose::Attempt(id) => self.grant_on_fast_path(id, answer),
            Purpose::Release { guard, .. } => {
                self.fast_path.remove(guard.hold);
                self.output(guard.result, Output::Released(Ok(None)));
            }
            _ => unreachable!("the fast path only acquires and releases"),
        }
    }

    /// Promotes the requests that use any of `keys`, and returns whether there were any.
    pub(super) fn promote_users_of(&mut self, keys: &[Key]) -> bool {
        let mut has_promoted = false;
        for key in if self.fast_path.is_empty() { &[] } else { keys } {
            if let Some(id) = self.fast_path.user_of(key) {
                self.promote(id);
                has_promoted = true;
            }
        }
        has_promoted
    }

    /// A request is blocked. What the bodies around it hold must be known, to report a deadlock.
    pub(super) fn promote_ancestors(&mut self, request: &LockRequest) {
        if !self.fast_path.is_empty() {
            request.nesting.ancestors.iter().for_each(|(id, _)| self.promote(id));
        }
    }

    pub(super) fn promote_all(&mut self) {
        self.fast_path.all().into_iter().for_each(|id| self.promote(id));
    }

    /// Moves a request from the fast path into the other components, if it is there. It ends up just as
    /// it would have been without the fast path.
    pub(super) fn promote(&mut self, id: RequestId) {
        let Some(record) = self.fast_path.remove(id) else { return };
        let FastRecord { request, order, token, started, stage } = *record;
        #[cfg(test)]
        self.fast_path.note_promotion(stage);
        match stage {
            FastStage::ToAcquire => {
                self.consider(LocalWaiter::new(request, order, token, started), Room::Unknown);
            }
            FastStage::Acquiring(pending, sent) => {
                let mut waiter = LocalWaiter::new(request, order, token, started);
                let plan = self.table.claim(id, &waiter.request, token, |_| false);
                let (op, _) = waiter.acquire(plan.keys, KeyMap::EMPTY, sent);
                let attempt = self.store.adopt_attempt(pending, &op, (started, sent), self.now);
                waiter.enter(Phase::Attempting(attempt, plan.joined));
                self.park(waiter);
            }
            FastStage::Held(answer) => {
                let plan = self.table.claim(id, &request, token, |_| false);
                let leases = [answer.lease(token, plan.keys, request.ttl())].into();
                let mut fences = Fences::from_elem(answer.fence, request.keys.len());
                self.begin_hold(
                    id,
                    request,
                    (leases, plan.joined),
                    &mut fences,
                    Receipt::default(),
                );
            }
            FastStage::ToRelease(answer) => {
                let (purpose, op) = release_of(&request, id, token, answer);
                self.send_releases(purpose, [op.into()], request.options.lease);
            }
            FastStage::Releasing(pending) => self.store.adopt(pending, self.now),
        }
    }

    fn grant_on_fast_path(&mut self, id: RequestId, answer: DirectAnswer) {
        let request = self.fast_path.hold(id, answer);
        let (keys, caller) = (request.keys.clone(), request.caller);
        let safe_until = Some(Expiry::of_the_lease(safe_until(answer.sent, request.ttl())));
        let (modes, fences) = (RequestedModes::EMPTY, Fences::from_elem(answer.fence, keys.len()));
        self.output(id, Output::Granted { keys: keys.clone(), modes, fences, safe_until });
        match self.executor_of_hold(caller) {
            Some(executor) if self.blocked_executors.contains_key(&executor) => {
                self.promote(id);
                self.check_blocked_executor(executor, &keys);
            }
            // Its guard may now go anywhere, whatever later happens to the executor that awaited it.
            None => {
                self.fast_path.get(id).into_iter().for_each(|it| it.request.caller = Caller::Free)
            }
            Some(_) => {}
        }
    }
}

/// The release of a hold on the fast path, and its purpose.
fn release_of(
    request: &LockRequest,
    hold: RequestId,
    token: Token,
    answer: DirectAnswer,
) -> (Purpose, Op) {
    let (guard, label) = (GuardId { hold, result: hold }, request.options.label.clone());
    let release = Release { token, mode: Mode::Exclusive, provenance: Some(answer.provenance()) };
    let op = Op { keys: request.keys.clone(), action: Action::Release(release) };
    (Purpose::Release { guard, label, error: None }, op)
}
