//! What each caller has been told, and the promises that this must keep.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use super::executors::Relation;
use super::losses::Causes;
use super::rates::Rates;
use super::recovery::STRAY;
use super::workload::{LEASE, LONGEST_KEEP};
use super::{MS, Run, World};
use crate::manager::{Caller, Goal};
use crate::protocol::{
    Error, ErrorKind, Expiry, Holder, Key, Label, Mode, RequestId, RequestedMode, Token, Usage,
};
use crate::replication::{Doubts, Members};

/// Longer than both the difference between the nodes' clocks and the time to post a waiter's row.
pub(super) const SLACK: Duration = MS.saturating_mul(150);
/// Longer than it takes to ask for the rest of a batch that is partly kept.
const ATTEMPT: Duration = MS.saturating_mul(15);

/// A node, and one of its requests.
pub(super) type Id = (usize, RequestId);

#[derive(Default)]
pub(super) struct Requests {
    pub(super) live: BTreeMap<Id, Request>,
    keys: BTreeMap<Key, History>,
    resumed: BTreeSet<String>,
    pub(super) causes: Causes,
    pub(super) rates: Rates,
    /// The first request that each node's tokens were granted to, and its weight.
    takers: BTreeMap<(usize, Token), (Id, u32)>,
    pub(super) tally: Tally,
}

/// How often each thing has happened, to show that a run tested it.
pub(super) type Tally = BTreeMap<&'static str, usize>;

pub(super) struct Request {
    pub(super) wants: BTreeMap<Key, RequestedMode>,
    /// They are not among its `wants`.
    pub(super) rates: BTreeMap<Key, RequestedMode>,
    pub(super) label: Label,
    pub(super) goal: Goal,
    /// The requests around it, innermost last, each with the one key that it lends if it was split.
    pub(super) ancestors: Vec<(Id, Option<Key>)>,
    pub(super) started: Instant,
    /// When it started, or a guard around it last ended.
    pub(super) nested_since: Instant,
    pub(super) is_victim: bool,
    pub(super) waits_for_ever: bool,
    pub(super) keeps: bool,
    pub(super) max_hold: Option<Duration>,
    pub(super) caller: Caller,
    pub(super) relation: Relation,
    pub(super) grant: Option<Grant>,
}

/// What a holder has been told.
pub(super) struct Grant {
    /// The fences of the keys whose guards have not ended.
    pub(super) fences: BTreeMap<Key, u64>,
    /// The token under which it was granted each key. Permits that one call grants have the same fence.
    pub(super) tokens: BTreeMap<Key, Token>,
    /// The other keys, each with its fence and when its guard ended.
    pub(super) released: Vec<(Key, u64, Instant)>,
    pub(super) cutoff: Option<Instant>,
    pub(super) safe_until: Option<Expiry>,
    pub(super) is_lost: bool,
    /// When its body began.
    pub(super) began: Option<Instant>,
}

#[derive(Default)]
struct History {
    /// The mode in which each fence was given.
    leases: BTreeMap<u64, Mode>,
    last_exclusive: u64,
    /// When each node last got the key without passing anyone.
    last_turns: BTreeMap<usize, Instant>,
}

impl Request {
    pub(super) fn valid_grant(&self, now: Instant) -> Option<&Grant> {
        let is_valid =
            |it: &&Grant| !it.is_lost && it.safe_until.is_none_or(|until| now < until.at);
        self.grant.as_ref().filter(is_valid)
    }

    pub(super) fn check_failure(&self, error: &Error) {
        assert!(self.grant.is_none());
        let is_outage = error.kind() == ErrorKind::Unavailable
            && !error.to_string().contains("raise the lease");
        assert!(!(is_outage && self.waits_for_ever), "it lost its place");
        let may_be_busy =
            matches!(self.goal, Goal::All) && (!self.waits_for_ever || error.is_deadlock());
        assert!(may_be_busy || error.kind() != ErrorKind::Busy);
    }

    /// The ticket of a request that had only a rate has no keys, and counts too.
    pub(super) fn is_resumed_reader(&self) -> bool {
        matches!(self.goal, Goal::Resume(_))
            && (self.wants.is_empty() || self.wants.values().any(|it| *it == RequestedMode::Shared))
    }

    pub(super) fn is_inside(&self, other: Id, key: &Key) -> bool {
        let mut ancestors = self.ancestors.iter();
        ancestors.any(|(id, only)| *id == other && only.as_ref().is_none_or(|only| only == key))
    }
}

impl Requests {
    pub(super) fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// The mode of the lease that `fence` names, once a body has begun under it.
    pub(super) fn stored_mode(&self, key: &Key, fence: u64) -> Option<Mode> {
        self.keys.get(key)?.leases.get(&fence).copied()
    }

    /// The token under which a hold has `key`, and the weight that was taken under it.
    pub(super) fn permit_of(&self, id: Id, key: &Key) -> (Token, u32) {
        let token = self.live[&id].grant.as_ref().unwrap().tokens[key];
        (token, self.takers[&(id.0, token)].1)
    }

    pub(super) fn note_takers(&mut self, id: Id) {
        let request = &self.live[&id];
        for (key, token) in &request.grant.as_ref().unwrap().tokens {
            self.takers.entry((id.0, *token)).or_insert((id, request.wants[key].weight()));
        }
    }

    /// A key that a reader had borrowed has been downgraded.
    pub(super) fn note_new_fence(&mut self, id: Id, key: &Key, fence: u64) {
        let request = self.live.get_mut(&id).unwrap();
        let old = request.grant.as_mut().unwrap().fences.insert(key.clone(), fence).unwrap();
        assert!(
            old < fence && request.wants[key] == RequestedMode::Shared,
            "{id:?} was downgraded"
        );
        let mode =
            self.keys.entry(key.clone()).or_default().leases.entry(fence).or_insert(Mode::Shared);
        assert_eq!(*mode, Mode::Shared, "{key} reused a fence");
        self.causes.note_downgrade(key, old, fence);
        self.count("a downgrade");
    }

    /// Checks a body that is about to begin against all that are running, and all that have.
    pub(super) fn check_grant(&mut self, id: Id, now: Instant) {
        let request = &self.live[&id];
        let fences = request.grant.as_ref().unwrap().fences.clone();
        assert!(fences.keys().all(|key| request.wants.contains_key(key)));
        match &request.goal {
            Goal::Any { at_most, .. } => assert!(fences.len() <= *at_most, "it picked too many"),
            Goal::All => assert_eq!(fences.len(), request.wants.len()),
            Goal::Resume(ticket) => {
                let is_first = self.resumed.insert(ticket.owner.to_string());
                assert!(is_first || fences.is_empty(), "a ticket worked twice, for {id:?}");
            }
        }
        let is_at_once = request.started == now && request.ancestors.is_empty();
        let at_once = request.wants.iter().find(|(key, _)| is_at_once && fences.contains_key(*key));
        if let Some((_, wanted)) = at_once {
            assert!(request.keeps && wanted.mode() != Mode::Permit, "{id:?} did not ask the store");
            self.count(if *wanted == RequestedMode::Shared { "a kept read" } else { "a kept key" });
        }
        self.check_nothing_is_borrowed(id, now);
        for (key, fence) in fences {
            if self.causes.was_just_deleted(&key, now) {
                let mode = self.live[&id].wants[&key].mode();
                self.keys.entry(key).or_default().leases.entry(fence).or_insert(mode);
                continue;
            }
            self.check_fence(id, &key, fence);
            self.check_company(id, &key, fence, now);
        }
    }

    /// Checks that a grant passes no older waiter. The exception is a kept key, which may pass a
    /// waiter on another node, just after its own node got the key in turn.
    pub(super) fn check_order(&mut self, id: Id, now: Instant) {
        for key in Vec::from_iter(self.live[&id].grant.as_ref().unwrap().fences.keys().cloned()) {
            let passed = self.passed(id, &key);
            let last_turns = &mut self.keys.get_mut(&key).unwrap().last_turns;
            if passed.is_empty() {
                last_turns.insert(id.0, now);
                continue;
            }
            let is_kept =
                last_turns.get(&id.0).is_some_and(|at| now < *at + LONGEST_KEEP + ATTEMPT);
            let may_pass = is_kept && self.live[&id].keeps && passed.iter().all(|it| it.0 != id.0);
            assert!(may_pass, "{id:?} passed {passed:?} for {key}");
            self.count("a waiter passed");
        }
    }

    /// The much older waiters for `key` alone, unless they might have entered together with `id`.
    fn passed(&self, id: Id, key: &Key) -> Vec<Id> {
        let request = &self.live[&id];
        let may_pass = !request.ancestors.is_empty() || matches!(request.goal, Goal::Resume(_));
        let is_passed = |older: &Request| {
            let is_plain = older.ancestors.is_empty() && older.waits_for_ever;
            let is_older = older.grant.is_none() && older.started + SLACK < request.started;
            let is_rival = |wanted: &RequestedMode| {
                let ours = request.wants[key];
                let fits = |one: RequestedMode, other: RequestedMode| {
                    one.is_compatible(Usage::of(other.mode(), other.weight().into()))
                };
                !fits(*wanted, ours) && !fits(ours, *wanted)
            };
            is_plain
                && is_older
                && older.wants.len() + older.rates.len() == 1
                && older.wants.get(key).is_some_and(is_rival)
        };
        let all = self.live.iter().filter(|(_, older)| !may_pass && is_passed(older));
        all.map(|(other, _)| *other).collect()
    }

    fn check_fence(&mut self, id: Id, key: &Key, fence: u64) {
        let (request, history) = (&self.live[&id], self.keys.entry(key.clone()).or_default());
        let (mode, highest) = (request.wants[key].mode(), history.leases.keys().last().copied());
        assert!(fence >= history.last_exclusive, "the fence of {key} is below a writer's");
        if let Some(stored) = history.leases.get(&fence) {
            let may_reuse = !request.ancestors.is_empty() || *stored != Mode::Exclusive;
            assert!(may_reuse && [mode, Mode::Exclusive].contains(stored), "{key} reused a fence");
            return;
        }
        history.leases.insert(fence, mode);
        if mode == Mode::Exclusive {
            assert!(highest < Some(fence), "the fence of {key} did not grow");
            history.last_exclusive = fence;
        }
    }

    fn check_company(&mut self, id: Id, key: &Key, fence: u64, now: Instant) {
        let (request, leases) = (&self.live[&id], &self.keys[key].leases);
        let (wanted, own) = (request.wants[key], (id.0, self.permit_of(id, key).0));
        let (mut earlier_permits, mut seen) = (BTreeMap::new(), Vec::new());
        for (other, theirs) in &self.live {
            let running = theirs.valid_grant(now).and_then(|it| it.began.zip(it.fences.get(key)));
            let Some((began, &their_fence)) = running else { continue };
            let (token, weight) = self.permit_of(*other, key);
            let are_readers = [wanted, theirs.wants[key]] == [RequestedMode::Shared; 2];
            seen.push(match (leases[&fence], leases[&their_fence]) {
                _ if request.is_inside(*other, key) && matches!(request.goal, Goal::All) => {
                    assert_eq!(fence, their_fence, "borrowing changed a fence");
                    "a borrower"
                }
                // A writer from which either of them borrows is compared by itself.
                _ if are_readers && id.0 == other.0 => "a second reader here",
                _ if are_readers => "a reader elsewhere",
                (Mode::Permit, Mode::Permit) if own != (other.0, token) => {
                    // One with a higher limit may have been granted later, and heard of sooner.
                    let limit = |it: RequestedMode| it.portion().map(|it| it.limit);
                    let is_taker = self.takers[&(other.0, token)].0 == *other;
                    let counts = began < request.started
                        || is_taker && limit(theirs.wants[key]) <= limit(wanted);
                    earlier_permits.extend(counts.then_some(((other.0, token), weight)));
                    if weight > 1 { "a heavy permit" } else { "a second permit" }
                }
                _ => panic!("{id:?} and {other:?} both hold {key}"),
            });
        }
        if let Some(portion) = wanted.portion().filter(|_| self.takers[&own].0 == id) {
            let total = earlier_permits.values().sum::<u32>() + portion.weight;
            assert!(total <= portion.limit, "{id:?} passed its limit on {key}");
        }
        seen.into_iter().for_each(|what| self.count(what));
    }
}

impl fmt::Display for Requests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.live.iter().try_for_each(
            |(id, Request { wants, rates, goal, ancestors, grant, .. })| {
                let state = if grant.is_some() { "holds" } else { "wants" };
                write!(f, "\n{id:?} {state} {goal:?} of {wants:?} {rates:?} inside {ancestors:?}")
            },
        )
    }
}

impl World {
    /// While a holder believes in its lock, no rival could be granted it. Where no message is lost,
    /// nor could a rival be granted the keys that a lost hold took for itself.
    pub(super) fn check_holders_own_their_keys(&mut self) {
        let (requests, now, mut held) = (&self.requests, self.now, Vec::new());
        // A run that is sabotaged must go on until the harm is done.
        for (id, request) in requests.live.iter().filter(|_| self.sabotage.is_none()) {
            for (key, &fence) in request.grant.iter().flat_map(|grant| &grant.fences) {
                let is_held = request.valid_grant(now).is_some()
                    || self.run == Run::Interference
                        && requests.outlasts_a_loss(*id, (key, fence), now);
                if is_held && !requests.causes.was_just_deleted(key, now) {
                    // A reader's key may be on its way from exclusive to shared.
                    let stored = requests
                        .stored_mode(key, fence)
                        .filter(|_| request.wants[key] != RequestedMode::Shared);
                    held.push((*id, key.clone(), stored));
                }
            }
        }
        for (id, key, stored) in held {
            let (mut open, mut doubts) = (Members::NONE, Doubts::default());
            for member in self.quorum.members() {
                let holders = self.holders(member, &key);
                let is_ours = |it: &Holder| {
                    stored.is_none_or(|mode| it.mode() == mode)
                        && it.value().unwrap().contains(&self.identities[id.0].id)
                };
                if !holders.iter().any(is_ours) {
                    open.add(member);
                }
                if now < self.servers[member.index()].forgetful_until {
                    doubts.young.add(member);
                    doubts.recovering.add(member);
                }
                if now < self.servers[member.index()].up_since + LEASE {
                    doubts.young.add(member);
                }
            }
            let is_stray = id.0 == STRAY && self.aftermath.deposed.is_some();
            assert!(
                is_stray || !self.quorum.is_won(open, doubts),
                "{id:?} has lost {key} unawares"
            );
        }
    }
}
