//! Ends a request, and frees the keys that nothing else in this process is using.

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::hold::{Hold, TAKEN_AWAY, report_loss};
use super::outbox::Outcome;
use super::timers::Timer;
use super::{Engine, Id, Terms};
use crate::api::events;
use crate::input::keys::{Keys, without};
use crate::store::{Action, Op};
use crate::{Error, Result};

impl Engine {
    pub(super) fn end_hold(&mut self, id: Id, confirm: Option<oneshot::Sender<Result<()>>>) {
        let Some(hold) = self.holds.get(&id) else { return };
        let (grant, terms) = (hold.grant.clone(), hold.terms.clone());
        // The holder may have seen its deadline pass before the engine did.
        let loss = grant.known_loss().inspect(|error| self.lose(id, error));
        self.holds.entry(id).and_modify(|hold| hold.ended = true);
        let ops = self.unclaim(id, &grant.keys);
        self.forget_if_unused(id);
        let (stats, label) = (self.settings.stats.clone(), terms.label.clone());
        self.release(ops, &terms, move |result| {
            let result = loss.map_or(result, Err).and_then(|outcomes| {
                check_all_were_owned(&outcomes)
                    .inspect_err(|error| report_loss(&stats, &label, error))
            });
            if let Some(confirm) = confirm {
                let _ = confirm.send(result);
            }
        });
    }

    /// Drops a request's claims, and returns releases for the held keys that nothing uses now.
    pub(super) fn unclaim(&mut self, id: Id, keys: &Keys) -> Vec<Op> {
        let owners: SmallVec<[_; 4]> = keys.iter().map(|key| self.table.unclaim(key, id)).collect();
        let mut distinct: SmallVec<[Id; 4]> = SmallVec::new();
        for owner in owners.iter().flatten() {
            if !distinct.contains(owner) {
                distinct.push(*owner);
            }
        }
        let mut ops = Vec::with_capacity(distinct.len());
        for owner in distinct {
            let is_unused = |entry: &Option<Id>| *entry == Some(owner);
            let keys: Keys = if owners.iter().all(is_unused) {
                keys.clone()
            } else {
                keys.iter()
                    .zip(&owners)
                    .filter(|(_, entry)| is_unused(entry))
                    .map(|(key, _)| key.clone())
                    .collect()
            };
            let Some(Hold { lease, .. }) = self.holds.get_mut(&owner).map(Box::as_mut) else {
                continue;
            };
            lease.keys = without(&lease.keys, &keys);
            ops.push(Op { keys, action: Action::Release { token: lease.token } });
            self.forget_if_unused(owner);
        }
        ops
    }

    fn forget_if_unused(&mut self, id: Id) {
        let Some(hold) =
            self.holds.get_mut(&id).filter(|hold| hold.ended && hold.lease.keys.is_empty())
        else {
            return;
        };
        self.timers.set(Timer::Hold(id), &mut hold.timer, None);
        let Some(hold) = self.holds.remove(&id) else { return };
        for lender in hold.lenders {
            if let Some(lender) = self.holds.get_mut(&lender) {
                lender.borrowers.remove(&id);
            }
        }
        hold.borrowers.into_iter().for_each(|borrower| self.publish_deadlines(borrower));
    }

    /// Sends releases, and keeps resending them for as long as their keys could last.
    pub(super) fn release(
        &mut self,
        ops: Vec<Op>,
        terms: &Terms,
        done: impl FnOnce(Result<Vec<Outcome>>) + Send + 'static,
    ) {
        let label = terms.label.clone();
        let report = move |result: Result<Vec<Outcome>>| {
            if let Err(error) = &result {
                events::release_failed(&label, error);
            }
            done(result);
        };
        let parcels = self.track(ops, terms.lease, Box::new(report));
        self.staged.extend(parcels);
    }
}

/// A repeated release misses the keys that its first copy freed, which proves no loss.
fn check_all_were_owned(outcomes: &[Outcome]) -> Result<()> {
    let mut first_copies = outcomes.iter().filter(|outcome| !outcome.answer.repeated);
    match first_copies.find_map(|outcome| outcome.missing_keys().next()) {
        Some(key) => Err(Error::lost(key, TAKEN_AWAY)),
        None => Ok(()),
    }
}
