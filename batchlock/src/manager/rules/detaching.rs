//! `detach` ends a guard and leaves its keys locked, and `resume` takes them over in any process.
//!
//! Detached keys get a new token. Under the old one, a late renewal could shorten their TTL.

use std::time::Duration;

use super::purpose::{Detachment, GuardId, Purpose};
use super::state::Manager;
use super::waiting::Move;
use crate::manager::holds::HeldKeys;
use crate::manager::lock_table::{Blocker, Tie};
use crate::manager::output::Output;
use crate::manager::request::Goal;
use crate::manager::waiter::LocalWaiter;
use crate::protocol::{
    Acquire, Action, Error, Key, Keys, Mode, Op, Priority, RequestId, Source, Take, Token,
};
use crate::replication::{Message, OpResult, ResendPolicy};

impl Manager {
    /// Moves a guard's keys to `token` for `ttl`. If the guard is lost, or its keys are not its own
    /// to give away, they are released instead.
    pub(super) fn detach(
        &mut self,
        guard: GuardId,
        keys: HeldKeys,
        loss: Option<Error>,
        (token, ttl): (Token, Duration),
    ) {
        let error = loss.or_else(|| self.why_not_detach(guard.hold, &keys.keys));
        self.stop_keeping(&keys.keys);
        let releases = self.unclaim(guard.hold, &keys.keys);
        if error.is_some() {
            return self.release(guard, keys, releases, error);
        }
        let take_over = |Message { op, .. }: &Message| {
            let Action::Release(old) = &op.action else { unreachable!("they are releases") };
            let owner = self.store.identity().owner(old.token).into();
            let take = Take::Move(Source { owner, provenance: old.provenance.clone() }.into());
            let (label, priority) = (keys.label.clone(), Priority::LAST);
            let acquire = Acquire { token, ttl, label, priority, enqueue: false, take };
            Op { keys: op.keys.clone(), action: Action::Acquire(acquire) }
        };
        let ops = Vec::from_iter(releases.iter().map(take_over));
        let purpose = Purpose::Detach(Detachment { guard, keys, releases, token }.into());
        self.store.submit(purpose, ops, ResendPolicy::Since(self.now), self.now);
    }

    /// After a failure nobody gets a ticket, so the keys are released under both tokens.
    pub(super) fn finish_detach(&mut self, detachment: Detachment, result: OpResult) {
        let Detachment { guard, keys, mut releases, token } = detachment;
        let result = result.map_err(|failure| failure.error).and_then(|outcome| {
            match outcome.missing_key() {
                Some(key) => Err(self.note_late_loss(guard.hold, keys.label.clone(), key)),
                None => outcome.confirmation().map(|()| outcome.issuer()),
            }
        });
        if let Ok(issuer) = result {
            return self.output(guard.result, Output::Released(Ok(Some(issuer))));
        }
        releases.push(Op::release(keys.keys.clone(), token, Mode::Exclusive).into());
        self.release(guard, keys, releases, result.err());
    }

    /// The rule for a blocked resume. If a hold of this locker has the key, the ticket is stale.
    /// The only waiter that can be ahead is another resume, which will soon be decided.
    pub(super) fn if_resuming(waiter: &LocalWaiter, key: &Key, blocker: Blocker) -> Option<Move> {
        match (&waiter.request.goal, blocker) {
            (Goal::Resume(_), Blocker::Holder(_)) => Some(Move::Fail(Error::stale_ticket(key))),
            (Goal::Resume(_), Blocker::Waiter(_)) => Some(Move::Wait),
            _ => None,
        }
    }

    fn why_not_detach(&self, hold: RequestId, keys: &Keys) -> Option<Error> {
        let (key, tie) = keys.iter().find_map(|key| Some((key, self.table.tie(hold, key)?)))?;
        let reason = match tie {
            Tie::Borrowed => "is borrowed; detach its lender instead",
            Tie::Lent => "is lent; end its borrowers first",
            Tie::NotExclusive => "is not exclusive; take it with a guard of its own",
        };
        Some(Error::invalid(format_args!("the guard was released, since key {key:?} {reason}")))
    }
}
