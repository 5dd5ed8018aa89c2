//! Each key's claims and local queue.
//!
//! **Invariant.** The live claims on a key share one lease, and each was borrowed from the one
//! under it. So only the top one uses the key, and only that one can be undecided.
//!
//! [`LockTable::blocker`] is the one rule for granting. It is the store's rule too: a free key goes
//! only to the first in its queue. A ticket never changes, so in time each waiter is the oldest.

mod entry;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, hash_map};
use std::time::Instant;

use foldhash::HashMap;
use smallvec::SmallVec;

pub(super) use self::entry::Refusal;
use self::entry::{Claim, Entry};
use super::request::{Ancestors, RequestId};
use super::ticket::Ticket;
use super::timers::Timers;
use crate::Holder;
use crate::input::keys::{self, Key, Keys};
use crate::store::{Rank, Token};

#[derive(Default)]
pub(super) struct LockTable {
    entries: HashMap<Key, Entry>,
    /// The waiters that are in a queue.
    members: HashMap<RequestId, Member>,
    /// When each refusal lapses.
    retries: Timers<Key>,
    /// Keys whose next waiter may be able to move.
    changed: BTreeSet<Key>,
    /// Waiters that may be able to move.
    ready: BTreeSet<Ticket>,
    /// Keys whose queue may have a new head, or be empty.
    touched: BTreeSet<Key>,
}

struct Member {
    queues: Keys,
    ancestors: Ancestors,
}

/// A request, as far as the rule for granting needs to know it.
pub(super) struct Applicant<'a> {
    pub(super) ticket: Ticket,
    pub(super) ancestors: &'a Ancestors,
    /// It does not accept the refusal of an attempt that began before this.
    pub(super) needs_refusal_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Blocker {
    Holder(RequestId),
    /// This request's attempt is in flight, so the key may yet turn out free.
    Attempt(RequestId),
    /// An earlier waiter.
    Waiter(RequestId),
    /// The store has refused the key, and not woken this locker since.
    Store,
}

/// The first of a key's queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Head {
    pub(super) rank: Rank,
    pub(super) is_key_claimed: bool,
}

pub(super) type Tokens = SmallVec<[Token; 1]>;
pub(super) type Lenders = SmallVec<[RequestId; 1]>;

impl LockTable {
    /// Who keeps `applicant` from claiming `key`.
    pub(super) fn blocker(&self, key: &Key, applicant: &Applicant) -> Option<Blocker> {
        let entry = self.entries.get(key)?;
        let user = entry.user();
        if let Some(claim) =
            user.filter(|claim| applicant.ancestors.iter().all(|id| id != claim.request))
        {
            let blocker = if claim.is_granted { Blocker::Holder } else { Blocker::Attempt };
            return Some(blocker(claim.request));
        }
        if let Some(next) = self.next_in(entry).filter(|next| *next < applicant.ticket) {
            return Some(Blocker::Waiter(next.id));
        }
        let refusal = entry.refusal().filter(|_| user.is_none())?;
        let is_recent = applicant.needs_refusal_since.is_none_or(|since| since <= refusal.asked_at);
        (is_recent && refusal.rank <= applicant.ticket.rank).then_some(Blocker::Store)
    }

    /// Claims keys that nothing blocks, for an attempt under `token`. Returns those that the store
    /// must grant, and the leases of the rest, which are borrowed.
    pub(super) fn claim(
        &mut self,
        request: RequestId,
        keys: &Keys,
        token: Token,
    ) -> (Keys, Tokens) {
        let mut leases = Tokens::new();
        let fresh = keys::filter(keys, |key| {
            let entry = self.entries.entry(key.clone()).or_default();
            let lender = entry.user();
            let (token, fence) = lender.map_or((token, 0), |lender| (lender.token, lender.fence));
            entry.claims.push(Claim { request, token, fence, is_granted: false, is_lost: false });
            entry.is_woken = false;
            if entry.queue.is_some() {
                self.touched.insert(key.clone());
            }
            lender.inspect(|_| add_once(&mut leases, token)).is_none()
        });
        (fresh, leases)
    }

    /// Grants a request's claims. `fences` has those of the keys under its own `token`, and gains
    /// the rest. Returns every lease that it uses, and the requests that it borrows from.
    pub(super) fn grant(
        &mut self,
        request: RequestId,
        keys: &[Key],
        token: Token,
        fences: &mut [u64],
    ) -> (Tokens, Lenders) {
        let (mut leases, mut lenders) = (Tokens::new(), Lenders::new());
        for (key, fence) in keys.iter().zip(fences) {
            let entry = self.entries.get_mut(key).expect(CLAIMED);
            let position = entry.position(request);
            let (under, [claim, ..]) = entry.claims.split_at_mut(position) else { unreachable!() };
            if claim.token == token {
                claim.fence = *fence;
            }
            (claim.is_granted, *fence) = (true, claim.fence);
            add_once(&mut leases, claim.token);
            if let Some(lender) = under.last().filter(|lender| lender.token == claim.token) {
                add_once(&mut lenders, lender.request);
            }
            entry.release_watchers(&mut self.ready);
        }
        (leases, lenders)
    }

    /// Drops a request's claims. Returns each token that they were under, with the keys on which
    /// no claim is left under it.
    pub(super) fn unclaim(
        &mut self,
        request: RequestId,
        keys: &Keys,
    ) -> SmallVec<[(Token, Keys); 1]> {
        let mut tokens = Tokens::new();
        let mut unused = SmallVec::<[Option<Token>; 16]>::with_capacity(keys.len());
        for key in keys.iter() {
            let hash_map::Entry::Occupied(mut slot) = self.entries.entry(key.clone()) else {
                panic!("{CLAIMED}")
            };
            let entry = slot.get_mut();
            let Claim { token, .. } = entry.claims.remove(entry.position(request));
            add_once(&mut tokens, token);
            unused.push(entry.claims.iter().all(|claim| claim.token != token).then_some(token));
            if entry.queue.is_some() {
                entry.release_watchers(&mut self.ready);
                self.changed.insert(key.clone());
            } else if entry.claims.is_empty() {
                slot.remove();
            }
        }
        let keys_of = |token| {
            let mut unused = unused.iter();
            (token, keys::filter(keys, |_| unused.next() == Some(&Some(token))))
        };
        tokens.into_iter().map(keys_of).collect()
    }

    /// A lost lease keeps nobody out here. The store decides whether it still has the keys, just as
    /// it does for other processes.
    pub(super) fn mark_lost(&mut self, token: Token, keys: &[Key]) {
        for key in keys {
            let entry = self.entries.get_mut(key).expect(CLAIMED);
            entry.claims.iter_mut().for_each(|claim| claim.is_lost |= claim.token == token);
            if entry.queue.is_some() {
                self.changed.insert(key.clone());
            }
        }
    }

    /// The lease of the hold that uses `key`.
    pub(super) fn lease_on(&self, key: &Key) -> Option<Token> {
        let claim = self.entries.get(key)?.user()?;
        claim.is_granted.then_some(claim.token)
    }

    /// Who held `key` when the store last refused it.
    pub(super) fn holder_elsewhere(&self, key: &Key) -> Option<Holder> {
        self.entries.get(key)?.refusal()?.holder.clone()
    }

    /// Puts a waiter in the queues of `keys`, and takes it out of any others.
    pub(super) fn enqueue(&mut self, ticket: Ticket, ancestors: &Ancestors, keys: &Keys) {
        if self.members.get(&ticket.id).is_some_and(|member| member.queues == *keys) {
            return;
        }
        self.dequeue(ticket);
        for key in keys.iter() {
            self.entries.entry(key.clone()).or_default().queue_mut().waiters.insert(ticket);
            self.touched.insert(key.clone());
        }
        self.members
            .insert(ticket.id, Member { queues: keys.clone(), ancestors: ancestors.clone() });
    }

    /// Forgets a waiter, whether or not it is in a queue.
    pub(super) fn dequeue(&mut self, ticket: Ticket) {
        self.ready.remove(&ticket);
        for key in self.members.remove(&ticket.id).iter().flat_map(|member| member.queues.iter()) {
            let queue = self.entries.get_mut(key).expect(QUEUED).queue_mut();
            queue.waiters.remove(&ticket);
            queue.watchers.remove(&ticket);
            self.changed.insert(key.clone());
        }
    }

    /// Makes a waiter in `key`'s queue ready once the attempt on that key is decided.
    pub(super) fn watch(&mut self, key: &Key, ticket: Ticket) {
        self.entries.get_mut(key).expect(QUEUED).queue_mut().watchers.insert(ticket);
    }

    /// Records the store's refusal of a claimed key. It lapses at `retry_at`, or on a wake-up.
    pub(super) fn refuse(&mut self, key: &Key, refusal: Refusal, retry_at: Instant) {
        let entry = self.entries.get_mut(key).expect(CLAIMED);
        // A wake-up that overtook this refusal was sent after it, so the key may be free already.
        let retry_at = if entry.is_woken { refusal.asked_at } else { retry_at };
        let queue = entry.queue_mut();
        queue.refusal = Some(refusal);
        self.retries.set(key, &mut queue.retry, Some(retry_at));
        self.touched.insert(key.clone());
    }

    /// The store says that `key` is free. Nobody here may want it any more.
    pub(super) fn wake(&mut self, key: &Key) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.is_woken = true;
            self.lift_refusal(key);
        }
    }

    pub(super) fn wake_all(&mut self) {
        Vec::from_iter(self.entries.keys().cloned()).iter().for_each(|key| self.wake(key));
    }

    /// Makes the nested waiters for these claimed keys ready, since they may need a lost lender.
    pub(super) fn recheck_nested(&mut self, keys: &[Key]) {
        let waiters = keys.iter().map(|key| self.entries.get(key).expect(CLAIMED).waiters());
        self.ready.extend(waiters.flat_map(|waiters| waiters.take_while(|it| it.is_nested())));
    }

    pub(super) fn recheck(&mut self, ticket: Ticket) {
        self.ready.insert(ticket);
    }

    /// The oldest waiter that may be able to move.
    pub(super) fn pop_ready(&mut self, now: Instant) -> Option<RequestId> {
        while let Some(key) = self.retries.due(now) {
            self.lift_refusal(&key);
        }
        while let Some(key) = self.changed.pop_first() {
            self.ready.extend(self.next_in(self.entries.get(&key).expect(QUEUED)));
            self.touched.insert(key);
        }
        self.ready.pop_first().map(|ticket| ticket.id)
    }

    /// The waiter whose turn on `key` is next, if the key has any.
    pub(super) fn next_for(&self, key: &Key) -> Option<RequestId> {
        self.next_in(self.entries.get(key)?).map(|ticket| ticket.id)
    }

    pub(super) fn has_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    /// A key whose head may have changed. An empty queue lasts until now, so that its refusal also
    /// serves a waiter that has just left it and comes back.
    pub(super) fn pop_touched(&mut self) -> Option<(Key, Option<Head>)> {
        let key = self.touched.pop_first()?;
        let entry = self.entries.get_mut(&key).expect(QUEUED);
        let is_key_claimed = entry.user().is_some();
        let head = entry.waiters().next().map(|first| Head { rank: first.rank, is_key_claimed });
        if let Some(mut empty) = entry.queue.take_if(|_| head.is_none()) {
            self.retries.set(&key, &mut empty.retry, None);
            self.changed.remove(&key);
            if entry.claims.is_empty() {
                self.entries.remove(&key);
            }
        }
        Some((key, head))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retries.next()
    }

    /// The first in the queue, or for a key in use, the first that may borrow it.
    fn next_in(&self, entry: &Entry) -> Option<Ticket> {
        let Some(user) = entry.user() else { return entry.waiters().next() };
        let mut nested = entry.waiters().take_while(|ticket| ticket.is_nested());
        nested.find(|ticket| self.members[&ticket.id].ancestors.iter().any(|id| id == user.request))
    }

    fn lift_refusal(&mut self, key: &Key) {
        if let Some(queue) = &mut self.entries.get_mut(key).expect(QUEUED).queue {
            queue.refusal = None;
            self.retries.set(key, &mut queue.retry, None);
            self.changed.insert(key.clone());
        }
    }
}

#[cfg(test)]
impl LockTable {
    /// Checks the invariant, and returns each granted or borrowed claim as (lease, user, key).
    pub(super) fn check(&self) -> BTreeSet<(Token, RequestId, Key)> {
        let mut uses = BTreeSet::new();
        for (key, entry) in &self.entries {
            let live = Vec::from_iter(entry.claims.iter().skip_while(|claim| claim.is_lost));
            assert!(live.iter().all(|claim| !claim.is_lost), "a lost claim lies on a live one");
            for pair in live.windows(2) {
                assert!(pair[0].is_granted && pair[0].token == pair[1].token, "claims conflict");
            }
            let is_leased = |claim: &&Claim| {
                entry.claims.iter().any(|other| other.is_granted && other.token == claim.token)
                    || claim.fence != 0
            };
            uses.extend(
                entry.claims.iter().filter(is_leased).map(|it| (it.token, it.request, key.clone())),
            );
            assert!(entry.waiters().all(|ticket| self.members[&ticket.id].queues.contains(key)));
            let is_listed = self.touched.contains(key) || self.changed.contains(key);
            let is_waited_for = entry.waiters().next().is_some() || is_listed;
            assert!(is_waited_for || entry.queue.is_none() && !entry.claims.is_empty(), "a leak");
        }
        for (id, member) in &self.members {
            let has_member = |key| self.entries[key].waiters().any(|ticket| ticket.id == *id);
            assert!(member.queues.iter().all(has_member));
        }
        let queues = self.entries.iter().filter_map(|(key, it)| Some((key, it.queue.as_ref()?)));
        assert!(queues.clone().all(|(_, queue)| queue.watchers.is_subset(&queue.waiters)));
        self.retries.check(queues.map(|(key, queue)| (key, &queue.retry)));
        uses
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.members.is_empty() && self.ready.is_empty()
    }
}

const CLAIMED: &str = "a claimed key has an entry";
const QUEUED: &str = "a key with a queue has an entry";

fn add_once<T: PartialEq>(items: &mut SmallVec<[T; 1]>, item: T) {
    if !items.contains(&item) {
        items.push(item);
    }
}
