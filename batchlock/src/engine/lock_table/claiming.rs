//! The rule for granting, and the life of a claim.

use std::collections::{BTreeMap, BTreeSet, hash_map};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::claim_set::{Claim, Source};
use super::entry::Entry;
use crate::engine::lock_table::{Applicant, Entrant, LockTable};
use crate::engine::request::{Goal, Nesting, Request, RequestId};
use crate::engine::ticket::Ticket;
use crate::input::keys::{self, Key, KeyMap, Keys};
use crate::store::{Members, Share, Token, Usage, Way};
use crate::{Error, Mode};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) enum Blocker {
    Holder(RequestId),
    /// This request's attempt is in flight, so the key may yet turn out to have room.
    Attempt(RequestId),
    /// An earlier waiter.
    Waiter(RequestId),
    /// The store has refused the key, and not woken this locker since.
    Store,
}

/// What an attempt has claimed.
pub(in crate::engine) struct Asked {
    /// What the store must grant. The rest of the batch is borrowed or kept.
    pub(in crate::engine) keys: Keys,
    pub(in crate::engine) shares: KeyMap<Share>,
    /// The leases that it uses, besides its own.
    pub(in crate::engine) leases: Uses,
    /// Those of them that were kept.
    pub(in crate::engine) kept: Tokens,
}

/// The claims under one token that a request has dropped.
#[derive(Debug, PartialEq)]
pub(in crate::engine) struct Dropped {
    pub(in crate::engine) token: Token,
    pub(in crate::engine) count: usize,
    /// The keys on which no claim is left under it.
    pub(in crate::engine) unused: Keys,
}

pub(in crate::engine) type Tokens = SmallVec<[Token; 1]>;
/// Leases, each with a count of keys.
pub(in crate::engine) type Uses = SmallVec<[(Token, usize); 1]>;
/// Keys, each with the hold that it is borrowed from.
pub(in crate::engine) type Lenders = SmallVec<[(Key, RequestId); 1]>;

impl LockTable {
    /// Who keeps `applicant` from claiming `key`.
    pub(in crate::engine) fn blocker(&self, key: &Key, applicant: &Applicant) -> Option<Blocker> {
        let Applicant { ticket, request, needs_refusal_since, .. } = *applicant;
        let (entry, way) = (self.entries.get(key)?, request.ways.of(key));
        let lender = entry.claims.lender(key, request.lenders());
        // What waits for a reader to end must not hold up the rest of that reader.
        if lender.is_some_and(|lender| lender.mode == Mode::Shared) {
            return None;
        }
        let lender = lender.map(|lender| lender.request);
        if let Some(claim) = entry.claims.rival(lender, way) {
            let blocker = if claim.is_granted { Blocker::Holder } else { Blocker::Attempt };
            return Some(blocker(claim.request));
        }
        let first = entry.queue.as_ref()?.first(lender);
        if let Some((first, _)) = first.filter(|(first, _)| *first < ticket) {
            return Some(Blocker::Waiter(first.id));
        }
        let refusal = entry.refusal().filter(|it| lender.is_none() && it.way == way)?;
        let is_recent = needs_refusal_since.is_none_or(|since| since <= refusal.asked_at);
        (is_recent && refusal.rank <= ticket.rank).then_some(Blocker::Store)
    }

    /// Every hold that must end before `request` can have `key`.
    pub(in crate::engine) fn holders_in_the_way(
        &self,
        key: &Key,
        request: &Request,
    ) -> impl Iterator<Item = RequestId> + use<'_> {
        let (claims, way) = (self.entries.get(key).map(|it| &it.claims), request.ways.of(key));
        let rivals = claims.map(|it| it.granted_rivals(it.lender(key, request.lenders()), way));
        rivals.into_iter().flatten().map(|claim| claim.request)
    }

    /// A key that a request would have to borrow from a hold which cannot lend it, and that hold.
    pub(in crate::engine) fn sealed_key<'a>(
        &self,
        request: &'a Request,
    ) -> Option<(&'a Key, RequestId)> {
        let Nesting { unrelated, sealed, .. } = &request.nesting;
        let may_be_sealed = !unrelated.is_empty() && matches!(request.goal, Goal::All);
        request.keys.iter().take_while(|_| may_be_sealed).find_map(|key| {
            let (claims, way) = (&self.entries.get(key)?.claims, request.ways.of(key));
            // A reader that has borrowed from a writer stands for that writer, which may go on writing.
            let is_in_the_way = |it: &&Claim| (it.stored, way) != (Mode::Shared, Way::Shared);
            let unrelated = || claims.lender(key, unrelated).filter(is_in_the_way);
            Some((key, claims.lender(key, sealed).or_else(unrelated)?.request))
        })
    }

    /// One of the holds that `count`, if those alone leave no room on `key` for this `way`.
    pub(in crate::engine) fn fills(
        &self,
        key: &Key,
        way: Way,
        counts: impl Fn(RequestId) -> bool,
    ) -> Option<RequestId> {
        let claims = &self.entries.get(key)?.claims;
        let joins_readers = (way, claims.usage()) == (Way::Shared, Usage::Shared);
        let rivals = claims.live().take_while(|_| !joins_readers);
        let mut leases = BTreeSet::new();
        let full = rivals.filter(|it| it.is_granted && counts(it.request)).find(|claim| {
            leases.insert(claim.token);
            !way.fits(Usage::of(claim.stored, leases.len()))
        });
        full.map(|claim| claim.request)
    }

    /// The error for a request that wants a key in a way that its lender cannot give.
    pub(in crate::engine) fn misuse(&self, request: &Request) -> Option<Error> {
        request.keys.iter().take_while(|_| !request.lenders().is_empty()).find_map(|key| {
            let held = self.lender(key, request)?.mode;
            let wanted = request.ways.of(key).mode();
            (held != Mode::Exclusive && held != wanted).then(|| Error::upgrade(key, held, wanted))
        })
    }

    /// Whether any of its keys is neither lent to it nor kept for it.
    pub(in crate::engine) fn needs_the_store(&self, request: &Request) -> bool {
        let is_here = |key| self.lender(key, request).is_some() || self.keeping.suits(key, request);
        !request.keys.iter().all(is_here)
    }

    /// Claims keys that nothing blocks, for an attempt under `token` and those after it. A reader
    /// extends the lease that it joins if that `is_too_short`.
    pub(in crate::engine) fn claim(
        &mut self,
        id: RequestId,
        request: &Request,
        token: Token,
        is_too_short: impl Fn(Token) -> bool,
    ) -> Asked {
        let (mut shares, mut leases, mut kept) = (Vec::new(), Uses::new(), Tokens::new());
        let keys = keys::filter(&request.keys, |key| {
            let (entry, way) = (self.entries.entry(key.clone()).or_default(), request.ways.of(key));
            let (mode, lease_of) = (way.mode(), |it: &Claim| (it.token, it.fence, it.stored));
            let (source, leased) = if let Some(it) = entry.claims.lender(key, request.lenders()) {
                (Source::Lender, Some(lease_of(it)))
            } else if let Some((token, fence)) = self.keeping.take(key, request) {
                push_new(&mut kept, token);
                (Source::Keeper, Some((token, fence, mode)))
            } else {
                let joined = if mode == Mode::Shared { entry.claims.leased() } else { None };
                (Source::Store, joined.map(lease_of))
            };
            let own = request.ways.position(key).map_or(token, |it| token.of_share(it));
            let (token, fence, stored) = leased.unwrap_or((own, 0, mode));
            if leased.is_some() {
                count_use(&mut leases, token);
            }
            if source == Source::Store && mode != Mode::Exclusive {
                let (is_join, extends) =
                    (leased.is_some(), leased.is_some() && is_too_short(token));
                shares.push((key.clone(), Share { way, token, is_join, extends }));
            }
            if source == Source::Store && !entry.claims.has_attempts() {
                entry.woken_by = Members::NONE;
            }
            entry.claims.add(Claim {
                request: id,
                token,
                fence,
                mode,
                stored,
                source,
                can_fail_on_a_free_key: request.keys.len() > 1
                    || matches!(request.goal, Goal::Resume(_)),
                is_granted: false,
                is_lost: false,
            });
            if let Some(queue) = &mut entry.queue {
                queue.has_lapsed = false;
                self.touch(key);
            }
            source == Source::Store
        });
        Asked { keys, shares: KeyMap::new(shares), leases, kept }
    }

    /// Grants a request's claims. `fences` has those of the keys that it took, and gains the rest.
    /// Returns every lease that it uses, and what it borrows.
    pub(in crate::engine) fn grant(
        &mut self,
        id: RequestId,
        request: &Request,
        fences: &mut [u64],
    ) -> (Tokens, Lenders) {
        let (mut leases, mut lenders) = (Tokens::new(), Lenders::new());
        for (key, fence) in request.keys.iter().zip(fences) {
            let entry = self.entries.get_mut(key).expect(CLAIMED);
            let claim = entry.claims.grant(id, *fence);
            let lender = match claim.mode {
                _ if claim.source != Source::Lender => None,
                Mode::Shared => entry.claims.lender(key, request.lenders()),
                _ => entry.claims.before(id),
            };
            lenders.extend(lender.map(|lender| (key.clone(), lender.request)));
            push_new(&mut leases, claim.token);
            *fence = claim.fence;
            if let Some(queue) = &mut entry.queue {
                queue.meet(entry.claims.usage());
                entry.alert_watchers(key, &mut self.alerted);
                self.changed.insert(key.clone());
                if claim.source == Source::Store {
                    self.lift_refusal(key, false);
                }
            }
        }
        leases.sort_unstable();
        leases.dedup();
        (leases, lenders)
    }

    /// Drops a request's claims on `keys`.
    pub(in crate::engine) fn unclaim(
        &mut self,
        id: RequestId,
        keys: &Keys,
    ) -> SmallVec<[Dropped; 1]> {
        let dropped =
            SmallVec::<[_; 16]>::from_iter(keys.iter().map(|it| self.unclaim_key(id, it)));
        by_token(keys, &dropped)
    }

    /// A lost lease keeps nobody out here. The store decides whether it still has the keys, just as
    /// it does for other processes.
    pub(in crate::engine) fn mark_lost(&mut self, token: Token, keys: &[Key]) {
        for key in keys {
            // It may only be kept.
            let Some(entry) = self.entries.get_mut(key) else { continue };
            let lost = entry.claims.lose(token);
            if entry.queue.is_some() {
                for id in lost {
                    self.ready.extend(replace_lender(entry, key, id, &self.entrants));
                }
                entry.alert_watchers(key, &mut self.alerted);
                self.changed.insert(key.clone());
            }
        }
    }

    /// Makes the waiters ready that would have borrowed any of `keys` from a hold that is lost.
    pub(in crate::engine) fn recheck_borrowers(&mut self, lender: RequestId, keys: &[Key]) {
        let queues = keys.iter().flat_map(|key| &self.entries.get(key).expect(CLAIMED).queue);
        self.ready.extend(queues.flat_map(|queue| queue.borrowers_from(lender)));
    }

    /// The lease under which a request has `key`.
    pub(in crate::engine) fn lease_of(&self, id: RequestId, key: &Key) -> Token {
        self.entries.get(key).expect(CLAIMED).claims.get(id).token
    }

    /// Whether `key` may stay leased when a hold ends. A reader can be joined at any moment.
    pub(in crate::engine) fn may_outlast(&self, id: RequestId, key: &Key) -> bool {
        let claims = &self.entries.get(key).expect(CLAIMED).claims;
        let Claim { token, mode, .. } = *claims.get(id);
        mode == Mode::Shared || claims.has_company(id) || self.keeping.has(key, token)
    }

    /// Why a hold cannot detach `key`.
    pub(in crate::engine) fn tie(&self, id: RequestId, key: &Key) -> Option<&'static str> {
        let claims = &self.entries.get(key).expect(CLAIMED).claims;
        match claims.get(id) {
            Claim { source: Source::Lender, .. } => Some("is borrowed; detach its lender instead"),
            Claim { mode: Mode::Shared | Mode::Permit, .. } => {
                Some("is not exclusive; take it with a guard of its own")
            }
            _ => claims.has_company(id).then_some("is lent; end its borrowers first"),
        }
    }

    pub(super) fn lender(&self, key: &Key, request: &Request) -> Option<&Claim> {
        self.entries.get(key)?.claims.lender(key, request.lenders())
    }

    /// Returns the claim's token, and whether the key is no longer claimed or kept under that.
    fn unclaim_key(&mut self, id: RequestId, key: &Key) -> (Token, bool) {
        let hash_map::Entry::Occupied(mut slot) = self.entries.entry(key.clone()) else {
            panic!("{CLAIMED}")
        };
        let entry = slot.get_mut();
        if let Some(queue) = &mut entry.queue {
            queue.stirred.extend(entry.claims.before(id).map(|claim| claim.request));
        }
        let (is_unused, claim) = (!entry.claims.has_company(id), entry.claims.remove(id));
        if entry.queue.is_some() {
            replace_lender(entry, key, id, &self.entrants);
            entry.alert_watchers(key, &mut self.alerted);
            self.changed.insert(key.clone());
            // The next attempt can share a call with the release.
            if is_unused && claim.is_granted && !claim.is_lost {
                self.lift_refusal(key, false);
            }
        } else if entry.claims.is_empty() {
            slot.remove();
        }
        (claim.token, is_unused && !self.keeping.has(key, claim.token))
    }
}

const CLAIMED: &str = "a claimed key has an entry";

/// Sorts `keys` by the token under which each was `dropped`, which also says if that left it unused.
pub(super) fn by_token(keys: &Keys, dropped: &[(Token, bool)]) -> SmallVec<[Dropped; 1]> {
    let Some(&(token, _)) = dropped.first() else { return SmallVec::new() };
    if dropped.iter().all(|it| it.0 == token) {
        let mut are_unused = dropped.iter().map(|(_, is_unused)| *is_unused);
        let unused = keys::filter(keys, |_| are_unused.next() == Some(true));
        return [Dropped { token, count: keys.len(), unused }].into();
    }
    let mut groups = BTreeMap::<Token, (usize, Vec<Key>)>::new();
    for (key, (token, is_unused)) in keys.iter().zip(dropped) {
        let (count, unused) = groups.entry(*token).or_default();
        *count += 1;
        unused.extend(is_unused.then(|| key.clone()));
    }
    let groups = groups.into_iter();
    groups.map(|(token, (count, it))| Dropped { token, count, unused: it.into() }).collect()
}

pub(super) fn count_use(uses: &mut Uses, token: Token) {
    match uses.last_mut() {
        Some((last, count)) if *last == token => *count += 1,
        _ => uses.push((token, 1)),
    }
}

/// Gives those who would have borrowed from `gone` their next lender, if any, and returns them.
fn replace_lender(
    entry: &mut Entry,
    key: &Key,
    gone: RequestId,
    entrants: &HashMap<RequestId, Entrant>,
) -> Vec<Ticket> {
    let borrowers = Vec::from_iter(entry.queue_mut().borrowers_from(gone));
    for ticket in &borrowers {
        let lender = entry.claims.lender(key, &entrants[&ticket.id].ancestors);
        let lender = lender.map(|lender| lender.request);
        entry.queue_mut().set_lender(*ticket, lender);
    }
    borrowers
}

/// Leaves out only a repeat of the last, which costs nothing in the usual case.
fn push_new(tokens: &mut Tokens, token: Token) {
    if tokens.last() != Some(&token) {
        tokens.push(token);
    }
}
