//! The life of a claim: it is made for an attempt, granted, and dropped.

use std::collections::{BTreeMap, hash_map};

use smallvec::SmallVec;

use super::claim_set::{Claim, ClaimSource};
use super::table::LockTable;
use crate::manager::request::LockRequest;
use crate::protocol::{Key, KeyMap, Keys, Mode, RequestId, Share, Token, keys};
use crate::replication::Origin;

/// What an attempt has claimed, and what it still needs from the store.
pub(crate) struct AttemptPlan {
    /// The keys that the store must grant. The locker already has the rest of the batch.
    pub(crate) keys: Keys,
    /// Those of them that are not exclusive.
    pub(crate) shares: KeyMap<Share>,
    /// The existing leases that it uses.
    pub(crate) leases: Uses,
    /// Those of them that it does not borrow, but uses in its own right.
    pub(crate) joined: Tokens,
}

/// The claims under one token that a request has dropped.
#[derive(Debug, PartialEq)]
pub(crate) struct DroppedClaims {
    pub(crate) token: Token,
    pub(crate) count: usize,
    /// The keys that nothing uses under this token any more.
    pub(crate) unused: Keys,
}

/// Why a hold's key cannot simply be handed to someone else.
pub(crate) enum Tie {
    Borrowed,
    Lent,
    Permit,
}

pub(crate) type Tokens = SmallVec<[Token; 1]>;
/// Leases, each with the number of its keys that are used.
pub(crate) type Uses = SmallVec<[(Token, usize); 1]>;
/// Keys, each with the hold that it is borrowed from.
pub(crate) type Lenders = SmallVec<[(Key, RequestId); 1]>;

impl LockTable {
    /// Whether the request has a key that it can neither borrow nor take from a lease that the
    /// locker still has.
    pub(crate) fn needs_the_store(&self, request: &LockRequest) -> bool {
        let is_here = |key| self.lender(key, request).is_some() || self.kept.suits(key, request);
        !request.keys.iter().all(is_here)
    }

    /// Claims the request's keys, none of which may be blocked. New leases get `token` and the
    /// tokens reserved after it. A lease that the request joins is also extended if it
    /// `is_too_short`.
    pub(crate) fn claim(
        &mut self,
        id: RequestId,
        request: &LockRequest,
        token: Token,
        is_too_short: impl Fn(Token) -> bool,
    ) -> AttemptPlan {
        let (mut shares, mut leases, mut joined) = (Vec::new(), Uses::new(), Tokens::new());
        let keys = keys::filter(&request.keys, |key| {
            let (entry, wanted) =
                (self.entries.entry(key.clone()).or_default(), request.modes.of(key));
            let mode = wanted.mode();
            let own = Claim {
                request: id,
                token: request.modes.position(key).map_or(token, |it| token.reserved(it)),
                fence: 0,
                has_writers_fence: false,
                mode,
                stored: mode,
                weight: wanted.weight(),
                source: ClaimSource::Store,
                can_fail_on_a_free_key: request.can_fail_on_a_free_key(),
                is_granted: false,
            };
            let (source, leased) = if let Some(it) = entry.claims.lender(key, request.lenders()) {
                (ClaimSource::Lender, Some(*it))
            } else if let Some((token, fence)) = self.kept.take(key, request) {
                (ClaimSource::Locker, Some(Claim { token, fence, ..own }))
            } else {
                // A resume never joins a lease, because its call could then not be repeated safely.
                let may_join = mode.is_joinable() && request.is_ordinary();
                (ClaimSource::Store, if may_join { entry.claims.leased().copied() } else { None })
            };
            let Claim { token, fence, has_writers_fence, stored, weight, .. } =
                leased.unwrap_or(own);
            if leased.is_some() {
                count_use(&mut leases, token);
                if source != ClaimSource::Lender {
                    push_new(&mut joined, token);
                }
            }
            if source == ClaimSource::Store && mode != Mode::Exclusive {
                let (is_join, extends) =
                    (leased.is_some(), leased.is_some() && is_too_short(token));
                shares.push((key.clone(), Share { wanted, token, is_join, extends }));
            }
            if source == ClaimSource::Store && !entry.claims.has_attempts() {
                entry.woken_by = Origin::NONE;
            }
            entry.claims.add(Claim {
                token,
                fence,
                has_writers_fence,
                stored,
                weight,
                source,
                ..own
            });
            if source == ClaimSource::Store
                && wanted.portion().is_some()
                && !request.wait().is_zero()
            {
                self.unsent_waiters.push(key.clone());
            }
            if let Some(queue) = &mut entry.queue {
                (queue.has_lapsed, queue.has_new_attempt) = (false, true);
                self.touch(key);
            }
            source == ClaimSource::Store
        });
        AttemptPlan { keys, shares: KeyMap::new(shares), leases, joined }
    }

    /// Marks a request's claims as granted. `fences` has the fences of the keys that the store
    /// gave, and the rest are filled in. Returns every lease that the request uses, and the keys
    /// that it borrows.
    pub(crate) fn grant(
        &mut self,
        id: RequestId,
        request: &LockRequest,
        fences: &mut [u64],
    ) -> (Tokens, Lenders) {
        let (mut leases, mut lenders) = (Tokens::new(), Lenders::new());
        for (key, fence) in request.keys.iter().zip(fences) {
            let entry = self.entries.get_mut(key).expect(CLAIMED);
            let claim = entry.claims.grant(id, *fence);
            let lender = match claim.mode {
                _ if claim.source != ClaimSource::Lender => None,
                mode if mode.is_joinable() => entry.claims.lender(key, request.lenders()),
                _ => entry.claims.before(id),
            };
            lenders.extend(lender.map(|lender| (key.clone(), lender.request)));
            push_new(&mut leases, claim.token);
            *fence = claim.fence;
            if let Some(queue) = &mut entry.queue {
                queue.meet(entry.claims.usage());
                entry.alert_watchers(key, &mut self.alerted);
                self.changed.insert(key.clone());
                if claim.source == ClaimSource::Store {
                    self.lift_refusal(key, false);
                }
            }
        }
        leases.sort_unstable();
        leases.dedup();
        (leases, lenders)
    }

    /// The attempts that have begun so far are about to be sent.
    pub(crate) fn note_attempts_sent(&mut self) {
        for key in self.unsent_waiters.drain(..) {
            self.entries
                .get_mut(&key)
                .into_iter()
                .for_each(|entry| entry.claims.pace.note_sent_waiter());
        }
    }

    /// Drops a request's claims on rates that the store has granted.
    pub(crate) fn spend(&mut self, id: RequestId, rates: &[Key]) {
        for key in rates {
            let entry = self.entries.get_mut(key).expect(CLAIMED);
            entry.claims.pace.note_grant();
            if let Some(queue) = &mut entry.queue {
                self.idle.set(key, &mut queue.idle, None);
                self.lift_refusal(key, false);
            }
            self.unclaim_key(id, key);
        }
    }

    /// Drops a request's claims on `keys`.
    pub(crate) fn unclaim(&mut self, id: RequestId, keys: &Keys) -> SmallVec<[DroppedClaims; 1]> {
        let dropped =
            SmallVec::<[_; 16]>::from_iter(keys.iter().map(|it| self.unclaim_key(id, it)));
        by_token(keys, &dropped)
    }

    /// A lease is lost, so its claims no longer block anyone here. The store decides whether it
    /// still has the keys, as it does for other processes.
    pub(crate) fn retire_claims(&mut self, token: Token, keys: &[Key]) {
        for key in keys {
            // A key of the lease may have no claim at the moment.
            let Some(entry) = self.entries.get_mut(key) else { continue };
            let retired = entry.claims.retire(token);
            if entry.queue.is_some() {
                for id in retired {
                    self.ready.extend(entry.replace_lender(key, id));
                }
                entry.alert_watchers(key, &mut self.alerted);
                self.changed.insert(key.clone());
            }
        }
    }

    /// A hold is lost. Makes the waiters ready that would have borrowed any of `keys` from it.
    pub(crate) fn recheck_borrowers(&mut self, lender: RequestId, keys: &[Key]) {
        let queues = keys.iter().flat_map(|key| &self.entries.get(key).expect(CLAIMED).queue);
        self.ready.extend(queues.flat_map(|queue| queue.borrowers_from(lender)));
    }

    /// The lease under which a request has `key`.
    pub(crate) fn lease_of(&self, id: RequestId, key: &Key) -> Token {
        self.entries.get(key).expect(CLAIMED).claims.get(id).token
    }

    /// The lease under which a request has `key`, if another request has the key under it too.
    pub(crate) fn lease_with_company(&self, id: RequestId, key: &Key) -> Option<Token> {
        let claims = &self.entries.get(key).expect(CLAIMED).claims;
        claims.has_company(id).then(|| claims.get(id).token)
    }

    /// Whether `key` may stay leased after the hold ends, so that no release would reach the store.
    pub(crate) fn may_outlast(&self, id: RequestId, key: &Key) -> bool {
        let claims = &self.entries.get(key).expect(CLAIMED).claims;
        let Claim { token, mode, .. } = *claims.get(id);
        mode.is_joinable() || claims.has_company(id) || self.kept.has(key, token)
    }

    /// Why a hold cannot detach `key`, if it cannot. A shared key can always be detached, because its
    /// other readers keep their own share.
    pub(crate) fn tie(&self, id: RequestId, key: &Key) -> Option<Tie> {
        let claims = &self.entries.get(key).expect(CLAIMED).claims;
        match claims.get(id) {
            Claim { stored: Mode::Shared, .. } => None,
            Claim { source: ClaimSource::Lender, .. } => Some(Tie::Borrowed),
            Claim { mode: Mode::Exclusive, .. } => claims.has_company(id).then_some(Tie::Lent),
            _ => Some(Tie::Permit),
        }
    }

    /// Drops one claim. Returns its token, and whether nothing uses the key under that token any
    /// more.
    fn unclaim_key(&mut self, id: RequestId, key: &Key) -> (Token, bool) {
        let hash_map::Entry::Occupied(mut occupied) = self.entries.entry(key.clone()) else {
            panic!("{CLAIMED}")
        };
        let entry = occupied.get_mut();
        if let Some(queue) = &mut entry.queue {
            queue.stirred.extend(entry.claims.before(id).map(|claim| claim.request));
        }
        let (is_unused, (claim, was_live)) =
            (!entry.claims.has_company(id), entry.claims.remove(id));
        if entry.queue.is_some() {
            entry.replace_lender(key, id);
            entry.alert_watchers(key, &mut self.alerted);
            self.changed.insert(key.clone());
            // The key is about to be free, and the next attempt can share a call with its release.
            if is_unused && claim.is_granted && was_live {
                self.lift_refusal(key, false);
            }
        } else if entry.claims.is_empty() {
            occupied.remove();
        }
        (claim.token, is_unused && !self.kept.has(key, claim.token))
    }
}

pub(super) const CLAIMED: &str = "a claimed key has an entry";

/// Groups `keys` by token. For each key, `dropped` has its token and whether the key is now unused.
pub(super) fn by_token(keys: &Keys, dropped: &[(Token, bool)]) -> SmallVec<[DroppedClaims; 1]> {
    let Some(&(token, _)) = dropped.first() else { return SmallVec::new() };
    if dropped.iter().all(|it| it.0 == token) {
        let mut are_unused = dropped.iter().map(|(_, is_unused)| *is_unused);
        let unused = keys::filter(keys, |_| are_unused.next() == Some(true));
        return [DroppedClaims { token, count: keys.len(), unused }].into();
    }
    let mut groups = BTreeMap::<Token, (usize, Vec<Key>)>::new();
    for (key, (token, is_unused)) in keys.iter().zip(dropped) {
        let (count, unused) = groups.entry(*token).or_default();
        *count += 1;
        unused.extend(is_unused.then(|| key.clone()));
    }
    let groups = groups.into_iter();
    groups.map(|(token, (count, it))| DroppedClaims { token, count, unused: it.into() }).collect()
}

pub(super) fn count_use(uses: &mut Uses, token: Token) {
    match uses.last_mut() {
        Some((last, count)) if *last == token => *count += 1,
        _ => uses.push((token, 1)),
    }
}

/// Adds a token unless it repeats the last one. That removes the usual repeats at no cost.
fn push_new(tokens: &mut Tokens, token: Token) {
    if tokens.last() != Some(&token) {
        tokens.push(token);
    }
}
