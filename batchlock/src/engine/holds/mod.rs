//! Granted requests, and their loss.
//!
//! **Invariant.** A hold lives exactly as long as its guard, or the last guard split from it. It is
//! safe no longer than its own `max_hold`, any lease that it uses, or any hold that it borrows
//! from, and is lost with each. Loss is final. Just after its `max_hold` it gives up its keys,
//! whatever its holder does.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::leases::Leases;
use super::request::{Ancestors, Options, Request, RequestId};
use super::timers::{Timer, Timers, earliest};
use super::ttl::Expiry;
use crate::Error;
use crate::input::keys::{self, Key, Keys};
use crate::store::{Label, Token};

/// From a hold's cutoff until its keys are freed. Its body is cancelled meanwhile.
pub(super) const GRACE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Holds {
    live: HashMap<RequestId, Box<Hold>>,
    cutoffs: Timers<RequestId>,
    /// How many are lost. While none is, no request need look at its ancestors.
    lost: usize,
    /// Those whose basis has changed. One with thousands of leases is looked at once for them all.
    unsettled: BTreeSet<RequestId>,
}

struct Hold {
    keys: Keys,
    /// The keys whose own guards have ended. They are only noted, so that each costs little.
    released: BTreeSet<Key>,
    label: Label,
    lease_length: Duration,
    basis: Basis,
    borrowers: BTreeSet<RequestId>,
    /// What its holder was last told.
    safe_until: Option<Expiry>,
    loss: Option<Error>,
    stage: Stage,
    timer: Timer,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Holding,
    /// It has passed a cutoff: its own, or a lender's.
    Overstaying,
    /// It has no claims left, and uses no lease.
    Stripped,
}

impl Hold {
    fn has(&self, key: &Key) -> bool {
        self.keys.binary_search(key).is_ok() && !self.released.contains(key)
    }

    fn claimed(&self, keys: &Keys) -> Claimed {
        let is_claimed = |key: &Key| self.stage != Stage::Stripped && !self.released.contains(key);
        let (label, lease_length) = (self.label.clone(), self.lease_length);
        Claimed { keys: keys::filter(keys, is_claimed), label, lease_length }
    }
}

pub(super) enum Overdue {
    /// Its `max_hold` is up.
    Cutoff(RequestId, Error),
    /// So is the grace after that, and its keys must be freed for it.
    Stripped(RequestId, Claimed),
}

/// What a hold gives up.
pub(super) struct Claimed {
    pub(super) keys: Keys,
    pub(super) label: Label,
    pub(super) lease_length: Duration,
}

/// What a hold's safety rests on.
pub(super) struct Basis {
    /// When its `max_hold` is up.
    pub(super) cutoff: Option<Instant>,
    pub(super) leases: SmallVec<[Token; 1]>,
    pub(super) lenders: SmallVec<[RequestId; 1]>,
}

/// A hold has just been lost.
pub(super) struct Lost {
    pub(super) id: RequestId,
    pub(super) keys: Keys,
    pub(super) label: Label,
}

/// A guard has just ended.
pub(super) struct Ended {
    pub(super) claimed: Claimed,
    pub(super) loss: Option<Error>,
}

impl Holds {
    /// Returns how long the new hold is safe, and any loss in its basis during its attempt.
    pub(super) fn begin(
        &mut self,
        id: RequestId,
        Request { keys, options: Options { label, lease: lease_length, .. }, .. }: Request,
        basis: Basis,
        leases: &Leases,
    ) -> (Option<Expiry>, Option<Error>) {
        let mut loss = basis.leases.iter().find_map(|token| leases.loss(*token)).cloned();
        for lender in &basis.lenders {
            let lender = self.hold_mut(*lender);
            lender.borrowers.insert(id);
            loss = loss.or_else(|| lender.loss.clone());
        }
        let (safe_until, mut timer) = (self.safe_until(&basis, leases), Timer::default());
        self.cutoffs.set(&id, &mut timer, basis.cutoff);
        let (borrowers, stage) = (BTreeSet::new(), Stage::Holding);
        let hold = Hold {
            keys,
            released: BTreeSet::new(),
            label,
            lease_length,
            basis,
            borrowers,
            safe_until,
            loss: None,
            stage,
            timer,
        };
        self.live.insert(id, Box::new(hold));
        (safe_until, loss)
    }

    /// Ends the guard of one key, or with none given, of all. The hold ends with its last key, and
    /// its borrowers then rest on its lenders.
    pub(super) fn end(&mut self, id: RequestId, part: Option<&Key>) -> Ended {
        let Entry::Occupied(mut slot) = self.live.entry(id) else { panic!("{LIVE}") };
        let hold = slot.get_mut();
        if let Some(key) = part.filter(|_| hold.released.len() + 1 < hold.keys.len()) {
            let claimed = hold.claimed(&[key.clone()].into());
            hold.released.insert(key.clone());
            return Ended { claimed, loss: hold.loss.clone() };
        }
        let claimed = hold.claimed(&hold.keys);
        let Hold { basis, borrowers, loss, mut timer, .. } = *slot.remove();
        self.cutoffs.set(&id, &mut timer, None);
        self.lost -= usize::from(loss.is_some());
        for lender in &basis.lenders {
            let theirs = &mut self.hold_mut(*lender).borrowers;
            theirs.remove(&id);
            theirs.extend(&borrowers);
        }
        for borrower in &borrowers {
            let theirs = &mut self.hold_mut(*borrower).basis.lenders;
            theirs.retain(|lender| *lender != id && !basis.lenders.contains(lender));
            theirs.extend_from_slice(&basis.lenders);
        }
        self.unsettled.extend(borrowers);
        Ended { claimed, loss }
    }

    /// A split hold, which may have ended, has given up its last key under `token`.
    pub(super) fn forget_lease(&mut self, id: RequestId, token: Token) {
        self.live.entry(id).and_modify(|hold| hold.basis.leases.retain(|other| *other != token));
        self.unsettled.insert(id);
    }

    /// Loses a hold and all that borrow from it. Returns those that were not lost already.
    pub(super) fn lose(&mut self, id: RequestId, error: &Error) -> Vec<Lost> {
        let (mut lost, mut next) = (Vec::new(), BTreeSet::from([id]));
        while let Some(id) = next.pop_first() {
            let hold = self.live.get_mut(&id).expect(LIVE);
            if hold.loss.is_none() {
                hold.loss = Some(error.clone());
                self.lost += 1;
                next.extend(&hold.borrowers);
                let Claimed { keys, label, .. } = hold.claimed(&hold.keys);
                lost.push(Lost { id, keys, label });
            }
        }
        lost
    }

    /// A lease with these users is safe until another time. Some may be attempts.
    pub(super) fn unsettle(&mut self, users: Vec<RequestId>) {
        self.unsettled.extend(users);
    }

    /// A hold that is now safe until another time.
    pub(super) fn pop_extended(&mut self, leases: &Leases) -> Option<(RequestId, Option<Expiry>)> {
        // A lender is older than its borrowers, so each hold is visited once.
        while let Some(id) = self.unsettled.pop_first() {
            let Some(hold) = self.live.get(&id).filter(|it| it.loss.is_none()) else { continue };
            let safe_until = self.safe_until(&hold.basis, leases);
            if hold.safe_until != safe_until {
                self.unsettled.extend(&hold.borrowers);
                self.hold_mut(id).safe_until = safe_until;
                return Some((id, safe_until));
            }
        }
        None
    }

    /// The loss of an enclosing hold that `request` would have borrowed from. An ancestor may have
    /// ended since the request was made.
    pub(super) fn lost_ancestor(&self, request: &Request) -> Option<Error> {
        request.lenders().iter().take_while(|_| self.lost > 0).find_map(|(id, only)| {
            let hold = self.live.get(&id)?;
            let is_lent = |key: &Key| hold.has(key) && only.is_none_or(|only| only == key);
            hold.loss.as_ref().filter(|_| request.keys.iter().any(is_lent)).cloned()
        })
    }

    /// Those that borrow from a hold are stripped with it, or they would keep its keys.
    pub(super) fn pop_overdue(&mut self, now: Instant) -> Option<Overdue> {
        let id = self.cutoffs.due(now)?;
        let hold = self.live.get_mut(&id).expect(LIVE);
        if hold.stage == Stage::Holding {
            hold.stage = Stage::Overstaying;
            self.cutoffs.set(&id, &mut hold.timer, Some(now + GRACE));
            return Some(Overdue::Cutoff(id, Error::overheld(&hold.keys)));
        }
        let claimed = hold.claimed(&hold.keys);
        hold.stage = Stage::Stripped;
        hold.basis.leases.clear();
        self.cutoffs.set(&id, &mut hold.timer, None);
        for id in hold.borrowers.clone() {
            let borrower = self.live.get_mut(&id).expect(LIVE);
            if borrower.stage != Stage::Stripped {
                borrower.stage = Stage::Overstaying;
                self.cutoffs.set(&id, &mut borrower.timer, Some(now));
            }
        }
        Some(Overdue::Stripped(id, claimed))
    }

    /// What is held around a request, innermost first. An ancestor may have ended.
    pub(super) fn keys_of<'a>(&'a self, ancestors: &'a Ancestors) -> impl Iterator<Item = &'a Key> {
        let live = ancestors.iter().filter_map(|(id, only)| Some((self.live.get(&id)?, only)));
        live.flat_map(|(hold, only)| only.map_or(&hold.keys[..], std::slice::from_ref))
    }

    /// None once it is lost, or has ended.
    pub(super) fn valid_keys(&self, id: RequestId) -> Keys {
        let valid = self.live.get(&id).filter(|hold| hold.loss.is_none());
        valid.map(|hold| hold.claimed(&hold.keys).keys).unwrap_or_default()
    }

    pub(super) fn label(&self, id: RequestId) -> &Label {
        &self.live[&id].label
    }

    pub(super) fn labels(&self) -> Vec<Label> {
        self.live.values().map(|hold| hold.label.clone()).collect()
    }

    pub(super) fn contains(&self, id: RequestId) -> bool {
        self.live.contains_key(&id)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.cutoffs.next()
    }

    fn safe_until(&self, basis: &Basis, leases: &Leases) -> Option<Expiry> {
        let leases = basis.leases.iter().map(|token| Some(leases.safe_until(*token)));
        let lenders = basis.lenders.iter().map(|id| self.live[id].safe_until);
        earliest(leases.chain(lenders).chain([basis.cutoff.map(Expiry::of_max_hold)]))
    }

    fn hold_mut(&mut self, id: RequestId) -> &mut Hold {
        self.live.get_mut(&id).expect(LIVE)
    }
}

#[cfg(test)]
impl Holds {
    pub(super) fn check(&self, leases: &Leases, now: Instant) {
        for (id, Hold { basis, borrowers, safe_until, loss, .. }) in
            self.live.iter().map(|(id, hold)| (id, &**hold))
        {
            assert!(basis.lenders.iter().all(|lender| self.live[lender].borrowers.contains(id)));
            assert!(borrowers.iter().all(|it| self.live[it].basis.lenders.contains(id)));
            if loss.is_none() {
                assert!(basis.leases.iter().all(|token| leases.loss(*token).is_none()));
                assert!(basis.lenders.iter().all(|lender| self.live[lender].loss.is_none()));
                assert_eq!(*safe_until, self.safe_until(basis, leases), "its holder was not told");
                assert!(safe_until.is_none_or(|until| now < until.at), "it ran out unnoticed");
            }
        }
        assert_eq!(self.lost, self.live.values().filter(|hold| hold.loss.is_some()).count());
        self.cutoffs.check(self.live.iter().map(|(id, hold)| (id, &hold.timer)));
    }
}

const LIVE: &str = "only a live hold is named by a lease, a claim or another hold";
