//! A *hold* is a request that has been granted. This component owns whether each hold is lost.
//!
//! **Invariant.** A hold lives exactly as long as its guard, or as the last guard that was split
//! from it. It is safe until the earliest of its own `max_hold`, the end of any lease that it uses,
//! and the end of any hold from which it borrows. It is lost with any of those, and a loss is
//! final. Just after its `max_hold` it gives up its keys, whatever its holder does, and its
//! borrowers give up the keys that they have from it.

mod loans;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, hash_map};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::loans::Loans;
use super::leases::Leases;
use super::lock_table::{Lenders, Tokens};
use super::request::{Ancestors, Executor, LockRequest, Options};
use crate::protocol::{Error, Expiry, Key, Keys, Label, RequestId, Token, keys};
use crate::support::{Timer, Timers, earliest};

/// The time from a hold's `max_hold` until its keys are freed. Its body is cancelled in between.
pub(super) const TIME_TO_CANCEL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Holds {
    live: HashMap<RequestId, Box<Hold>>,
    loans: Loans,
    cutoffs: Timers<RequestId>,
    /// Why each lost hold was lost. It is nearly always empty, and then costs nothing to look in.
    losses: HashMap<RequestId, Error>,
    /// The holds whose `safe_until` may have changed. A hold with thousands of leases is then
    /// updated once for them all.
    unsettled: BTreeSet<RequestId>,
}

struct Hold {
    keys: Keys,
    /// The keys of a split hold whose guards have ended. Listing them is cheaper than copying
    /// `keys` each time.
    released: BTreeSet<Key>,
    /// The keys that it has had to give up because its own `max_hold`, or a lender's, has passed.
    stripped: BTreeSet<Key>,
    label: Label,
    lease_length: Duration,
    executor: Option<Executor>,
    cutoff: Option<Instant>,
    /// What it depends on, each with the time until which that was safe when last looked at. Those
    /// times only get later, so only the earliest ever needs another look.
    supports: BinaryHeap<Reverse<(Expiry, Support)>>,
    /// The time that its holder was last told.
    safe_until: Option<Expiry>,
    /// Its `max_hold` has passed, and its timer is now set for freeing its keys.
    is_overstaying: bool,
    timer: Timer,
}

/// Something that a hold depends on, and is lost with.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Support {
    Lease(Token),
    Lender(RequestId),
}

impl Hold {
    fn has(&self, key: &Key) -> bool {
        self.keys.binary_search(key).is_ok() && !self.released.contains(key)
    }

    fn claimed(&self, keys: &Keys) -> HeldKeys {
        let is_claimed = |key: &Key| !self.stripped.contains(key) && !self.released.contains(key);
        let (label, lease_length) = (self.label.clone(), self.lease_length);
        HeldKeys { keys: keys::filter(keys, is_claimed), label, lease_length }
    }
}

pub(super) enum Overdue {
    /// The hold's `max_hold` is up.
    Cutoff(RequestId, Error),
    /// The time to cancel its body has passed too. These keys must be freed, for the hold and for
    /// its borrowers.
    Stripped(Vec<(RequestId, HeldKeys)>),
}

/// Keys that a hold gives up, with what is needed to release them.
pub(super) struct HeldKeys {
    pub(super) keys: Keys,
    pub(super) label: Label,
    pub(super) lease_length: Duration,
}

/// What a new hold depends on.
pub(super) struct HoldBasis {
    /// When its `max_hold` is up.
    pub(super) cutoff: Option<Instant>,
    pub(super) leases: Tokens,
    pub(super) lenders: Lenders,
    /// The executor that must run before the hold can end.
    pub(super) executor: Option<Executor>,
}

/// A hold that has just been lost.
pub(super) struct LostHold {
    pub(super) id: RequestId,
    pub(super) keys: Keys,
    pub(super) label: Label,
}

/// A guard that has just ended.
pub(super) struct EndedGuard {
    pub(super) claimed: HeldKeys,
    pub(super) loss: Option<Error>,
}

impl Holds {
    /// Starts a hold. Returns how long it is safe, and the error if something that it depends on
    /// was lost during its attempt.
    pub(super) fn begin(
        &mut self,
        id: RequestId,
        LockRequest { keys, options: Options { label, lease: lease_length, .. }, .. }: LockRequest,
        HoldBasis { cutoff, leases: tokens, lenders, executor }: HoldBasis,
        leases: &Leases,
    ) -> (Option<Expiry>, Option<Error>) {
        let mut loss = tokens.iter().find_map(|token| leases.loss(*token)).cloned();
        let lease = |token: &Token| Reverse((leases.safe_until(*token), Support::Lease(*token)));
        let mut supports = BinaryHeap::from_iter(tokens.iter().map(lease));
        for (key, lender) in lenders {
            if self.loans.add(lender, &key, id) {
                supports.extend(self.as_support(lender));
                loss = loss.or_else(|| self.losses.get(&lender).cloned());
            }
        }
        let (safe_until, mut timer) = (safe_until(&supports, cutoff), Timer::default());
        self.cutoffs.set(&id, &mut timer, cutoff);
        let hold = Hold {
            keys,
            released: BTreeSet::new(),
            stripped: BTreeSet::new(),
            label,
            lease_length,
            executor,
            cutoff,
            supports,
            safe_until,

            is_overstaying: false,
            timer,
        };
        self.live.insert(id, Box::new(hold));
        (safe_until, loss)
    }

    /// Ends the guard of one key, or with `None`, of the whole hold. The hold ends with its last
    /// key.
    pub(super) fn end(&mut self, id: RequestId, part: Option<&Key>) -> EndedGuard {
        let hold = self.live.get_mut(&id).expect(LIVE);
        let loss = self.losses.get(&id).cloned();
        let claimed;
        if let Some(key) = part.filter(|_| hold.released.len() + 1 < hold.keys.len()) {
            claimed = hold.claimed(&[key.clone()].into());
            hold.released.insert(key.clone());
            self.unsettled.insert(id);
        } else {
            claimed = hold.claimed(&hold.keys);
            self.cutoffs.set(&id, &mut hold.timer, None);
            if loss.is_some() {
                self.losses.remove(&id);
            }
            self.live.remove(&id);
        }
        if !self.loans.is_empty() {
            claimed.keys.iter().for_each(|key| self.pass_on_loans(id, key));
        }
        EndedGuard { claimed, loss }
    }

    /// Loses a hold and every hold that borrows from it. Returns those that were not already lost.
    pub(super) fn lose(&mut self, id: RequestId, error: &Error) -> Vec<LostHold> {
        let (mut lost, mut next) = (Vec::new(), BTreeSet::from([id]));
        while let Some(id) = next.pop_first() {
            let hold = self.live.get(&id).expect(LIVE);
            if let hash_map::Entry::Vacant(loss) = self.losses.entry(id) {
                loss.insert(error.clone());
                next.extend(self.loans.borrowers(id));
                let HeldKeys { keys, label, .. } = hold.claimed(&hold.keys);
                lost.push(LostHold { id, keys, label });
            }
        }
        lost
    }

    /// The lease of these users is now safe until a different time. Some of them may not be holds
    /// yet.
    pub(super) fn unsettle(&mut self, users: Vec<RequestId>) {
        self.unsettled.extend(users);
    }

    /// A hold has moved one of its keys to this lease.
    pub(super) fn add_lease(&mut self, id: RequestId, token: Token, leases: &Leases) {
        self.hold_mut(id).supports.push(Reverse((leases.safe_until(token), Support::Lease(token))));
        self.unsettled.insert(id);
    }

    /// The next hold whose `safe_until` has changed.
    pub(super) fn pop_extended(&mut self, leases: &Leases) -> Option<(RequestId, Option<Expiry>)> {
        // A lender is older than its borrowers, so each hold is visited once.
        while let Some(id) = self.unsettled.pop_first() {
            if !self.is_valid(id) {
                continue;
            }
            self.update_earliest_support(id, leases);
            let hold = self.hold_mut(id);
            let safe_until = safe_until(&hold.supports, hold.cutoff);
            if std::mem::replace(&mut hold.safe_until, safe_until) != safe_until {
                self.unsettled.extend(self.loans.borrowers(id));
                return Some((id, safe_until));
            }
        }
        None
    }

    /// The error of a lost enclosing hold from which `request` would have borrowed. An ancestor may
    /// have ended since the request was made.
    pub(super) fn lost_ancestor(&self, request: &LockRequest) -> Option<Error> {
        request.lenders().iter().take_while(|_| !self.losses.is_empty()).find_map(|(id, only)| {
            let hold = self.live.get(&id)?;
            let is_lent = |key: &Key| hold.has(key) && only.is_none_or(|only| only == key);
            self.losses.get(&id).filter(|_| request.keys.iter().any(is_lent)).cloned()
        })
    }

    /// The next hold that has reached its `max_hold`, or the time for freeing its keys after that.
    pub(super) fn pop_overdue(&mut self, now: Instant) -> Option<Overdue> {
        let id = self.cutoffs.due(now)?;
        let hold = self.live.get_mut(&id).expect(LIVE);
        if !std::mem::replace(&mut hold.is_overstaying, true) {
            self.cutoffs.set(&id, &mut hold.timer, Some(now + TIME_TO_CANCEL));
            return Some(Overdue::Cutoff(id, Error::overheld(&hold.keys)));
        }
        self.cutoffs.set(&id, &mut hold.timer, None);
        let keys = hold.claimed(&hold.keys).keys;
        Some(Overdue::Stripped(self.strip(id, &keys)))
    }

    /// The keys that a request's ancestors hold, innermost first. An ancestor may have ended.
    pub(super) fn keys_of<'a>(&'a self, ancestors: &'a Ancestors) -> impl Iterator<Item = &'a Key> {
        let live = ancestors.iter().filter_map(|(id, only)| Some((self.live.get(&id)?, only)));
        live.flat_map(|(hold, only)| only.map_or(&hold.keys[..], std::slice::from_ref))
    }

    /// The keys that the hold still has. There are none once it is lost or has ended.
    pub(super) fn valid_keys(&self, id: RequestId) -> Keys {
        let valid = self.live.get(&id).filter(|_| self.is_valid(id));
        valid.map(|hold| hold.claimed(&hold.keys).keys).unwrap_or_default()
    }

    pub(super) fn label(&self, id: RequestId) -> &Label {
        &self.live[&id].label
    }

    pub(super) fn executor(&self, id: RequestId) -> Option<Executor> {
        self.live[&id].executor
    }

    pub(super) fn labels(&self) -> Vec<Label> {
        self.live.values().map(|hold| hold.label.clone()).collect()
    }

    pub(super) fn contains(&self, id: RequestId) -> bool {
        self.live.contains_key(&id)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.cutoffs.next()
    }

    /// A hold has given up `key`. Whoever borrowed the key from it now borrows from that hold's own
    /// lender, if it had one.
    fn pass_on_loans(&mut self, id: RequestId, key: &Key) {
        let lender = self.loans.remove(id, key);
        for borrower in self.loans.borrowers_of(id, key) {
            self.loans.remove(borrower, key);
            if let Some(lender) = lender.filter(|lender| self.loans.add(*lender, key, borrower)) {
                let support = self.as_support(lender);
                self.hold_mut(borrower).supports.extend(support);
            }
            self.unsettled.insert(borrower);
        }
    }

    /// Takes `keys` from a hold, and from all that have borrowed them. A borrower keeps its other
    /// keys.
    fn strip(&mut self, id: RequestId, keys: &[Key]) -> Vec<(RequestId, HeldKeys)> {
        let (mut next, mut stripped) = (BTreeMap::from([(id, keys.to_vec())]), Vec::new());
        // A lender is older than its borrowers, so each hold is visited once.
        while let Some((id, mut keys)) = next.pop_first() {
            keys.sort_unstable();
            for key in &keys {
                self.loans.remove(id, key);
                for borrower in self.loans.borrowers_of(id, key) {
                    next.entry(borrower).or_default().push(key.clone());
                }
            }
            let hold = self.hold_mut(id);
            let claimed = hold.claimed(&keys.into());
            hold.stripped.extend(claimed.keys.iter().cloned());
            stripped.push((id, claimed));
        }
        stripped
    }

    fn as_support(&self, lender: RequestId) -> Option<Reverse<(Expiry, Support)>> {
        Some(Reverse((self.live[&lender].safe_until?, Support::Lender(lender))))
    }

    /// Refreshes a hold's supports, earliest first, until it finds one that has not changed.
    fn update_earliest_support(&mut self, id: RequestId, leases: &Leases) {
        let mut supports = std::mem::take(&mut self.hold_mut(id).supports);
        while let Some(&Reverse((known, support))) = supports.peek() {
            let until = self.support_until(id, support, leases);
            if until == Some(known) {
                break;
            }
            supports.pop();
            supports.extend(until.map(|until| Reverse((until, support))));
        }
        self.hold_mut(id).supports = supports;
    }

    /// Until when `support` is safe, or `None` if the hold no longer depends on it.
    fn support_until(&self, id: RequestId, support: Support, leases: &Leases) -> Option<Expiry> {
        match support {
            Support::Lease(token) => leases.is_used_by(token, id).then(|| leases.safe_until(token)),
            Support::Lender(lender) if self.loans.has(lender, id) => self.live[&lender].safe_until,
            Support::Lender(_) => None,
        }
    }

    /// Whether the hold has neither ended nor been lost.
    fn is_valid(&self, id: RequestId) -> bool {
        self.live.contains_key(&id) && !self.losses.contains_key(&id)
    }

    fn hold_mut(&mut self, id: RequestId) -> &mut Hold {
        self.live.get_mut(&id).expect(LIVE)
    }
}

fn safe_until(
    supports: &BinaryHeap<Reverse<(Expiry, Support)>>,
    cutoff: Option<Instant>,
) -> Option<Expiry> {
    earliest([supports.peek().map(|Reverse((until, _))| *until), cutoff.map(Expiry::of_max_hold)])
}

#[cfg(test)]
impl Holds {
    pub(super) fn check(&self, leases: &Leases, now: Instant) {
        let mut ends = BTreeMap::<RequestId, Vec<Option<Expiry>>>::new();
        for (lender, key, borrower) in self.loans.check() {
            let [lending, borrowing] = [lender, borrower].map(|id| &self.live[id]);
            assert!(lender < borrower && (self.is_valid(*lender) || !self.is_valid(*borrower)));
            assert!(
                [lending, borrowing].iter().all(|it| it.has(key) && !it.stripped.contains(key))
            );
            ends.entry(*borrower).or_default().push(lending.safe_until);
        }
        for (token, user) in leases.uses() {
            assert!(!self.is_valid(user) || leases.loss(token).is_none());
            ends.entry(user).or_default().push(Some(leases.safe_until(token)));
        }
        for (id, hold) in self.live.iter().filter(|(id, _)| self.is_valid(**id)) {
            let ends = ends.remove(id).into_iter().flatten();
            let expected = earliest(ends.chain([hold.cutoff.map(Expiry::of_max_hold)]));
            assert_eq!(hold.safe_until, expected, "its holder was not told");
            assert!(expected.is_none_or(|until| now < until.at), "it ran out unnoticed");
        }
        assert!(self.losses.keys().all(|id| self.live.contains_key(id)));
        self.cutoffs.check(self.live.iter().map(|(id, hold)| (id, &hold.timer)));
    }
}

const LIVE: &str = "only a live hold is named by a lease, a claim or another hold";
