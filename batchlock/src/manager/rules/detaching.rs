//! `detach` ends a guard and leaves its keys locked, and `resume` takes them over in any process.
//!
//! Detached keys get a new token. Under the old one, a late renewal could shorten their TTL. A
//! detached shared key is one more share of that key, under the same new token.

use std::time::Duration;

use super::purpose::{Detachment, GuardId, Purpose, Releases};
use super::state::Manager;
use super::waiting::Move;
use crate::manager::holds::HeldKeys;
use crate::manager::lock_table::{Blocker, Tie};
use crate::manager::output::Output;
use crate::manager::request::Goal;
use crate::manager::waiter::LocalWaiter;
use crate::protocol::{
    Action, Error, Key, Keys, Label, Mode, MoveKind, Op, RequestId, Source, Token,
};
use crate::replication::{Message, OpResult, ResendPolicy};

/// The operations that detach a guard's keys, and the releases that undo them.
struct DetachPlan {
    label: Label,
    moves: Vec<Op>,
    undoing: Releases,
}

impl DetachPlan {
    /// Moves `keys`, which are one lease's, to `token` for `ttl`.
    fn add(&mut self, keys: &Keys, mode: Mode, source: Source, (token, ttl): (Token, Duration)) {
        self.moves.push(Op::hand_over(
            keys.clone(),
            mode,
            source,
            (token, ttl),
            self.label.clone(),
        ));
        self.undoing.push(Op::release(keys.clone(), token, mode).into());
    }
}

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
        if error.is_some() {
            return self.give_up_keys(guard, keys, error);
        }
        let mut plan =
            DetachPlan { label: keys.label.clone(), moves: Vec::new(), undoing: Releases::new() };
        for key in keys.keys.iter() {
            if let Some(lease) = self.table.lease_with_company(guard.hold, key) {
                self.plan_copy(&mut plan, key, lease, (token, ttl));
            }
        }
        for release in self.unclaim(guard.hold, &keys.keys) {
            let Message { op: Op { keys, action: Action::Release(old) }, .. } = &release else {
                unreachable!("they are releases")
            };
            let source = Source { provenance: old.provenance.clone(), ..self.source(old.token) };
            plan.add(keys, old.mode, source, (token, ttl));
            plan.undoing.push(release);
        }
        let purpose = Purpose::Detach(Detachment { guard, keys, releases: plan.undoing }.into());
        self.store.submit(purpose, plan.moves, ResendPolicy::Since(self.now), self.now);
    }

    /// Plans to detach a shared key whose `lease` other readers go on using. The share is copied to
    /// a spare token, and that copy is moved. If it were copied straight to the ticket, a repeat of
    /// that call could run late, and bring back a ticket that had been used.
    fn plan_copy(
        &mut self,
        plan: &mut DetachPlan,
        key: &Key,
        lease: Token,
        ticket: (Token, Duration),
    ) {
        let (keys, spare) = (Keys::from([key.clone()]), self.leases.new_token(0));
        let provenance = self.leases.provenance(lease);
        // A restart may come between the two steps, so the copy can be restored as its original is.
        let copy = Source { provenance: provenance.clone(), ..self.source(spare) };
        let original = Source { provenance, kind: MoveKind::Copy, ..self.source(lease) };
        plan.add(&keys, Mode::Shared, original, (spare, self.leases.terms(lease).1));
        plan.add(&keys, Mode::Shared, copy, ticket);
    }

    fn source(&self, token: Token) -> Source {
        Source::of(self.store.identity().owner(token).into())
    }

    /// After a failure nobody gets a ticket, so the keys are released under all their tokens.
    pub(super) fn finish_detach(&mut self, detachment: Detachment, result: OpResult) {
        let Detachment { guard, keys, releases } = detachment;
        let result = result.map_err(|failure| failure.error).and_then(|outcome| {
            match outcome.missing_key() {
                Some(key) => Err(self.note_late_loss(guard.hold, keys.label.clone(), key)),
                None => outcome.confirmation().map(|()| outcome.issuer()),
            }
        });
        if let Ok(issuer) = result {
            return self.output(guard.result, Output::Released(Ok(Some(issuer))));
        }
        self.release(guard, keys, releases, result.err());
    }

    /// The rule for a blocked resume. If a hold of this locker is in its way, the ticket is stale.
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
            Tie::Permit => "is a permit; take it with a guard of its own",
        };
        Some(Error::invalid(format_args!("the guard was released, since key {key:?} {reason}")))
    }
}
