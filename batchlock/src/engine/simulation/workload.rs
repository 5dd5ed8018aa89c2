//! Random trees of requests, in every mode.

use std::collections::BTreeMap;
use std::time::Duration;

use super::checker::{Id, Request};
use super::executors::Relation;
use super::rates::POOLED;
use super::{MS, NEVER, NODES, Run, Step, World};
use crate::manager::{Ancestors, Caller, Goal, LockRequest, Nesting, Options};
use crate::protocol::{Key, Keys, RequestId, RequestedMode, RequestedModes, Ticket};
use crate::testing::permit;

pub(super) const LEASE: Duration = Duration::from_millis(600);
/// Where there are faults, detached keys outlast a grace.
pub(super) const DETACHED_TTL: Duration = LEASE.saturating_mul(3);
pub(super) const LONGEST_KEEP: Duration = Duration::from_millis(60);
/// The key that has an endless stream of writers. The two keys below it have streams of readers and
/// of permit holders.
pub(super) const HOT_KEY: u8 = 2;
/// Stands for the stream of light requests for a rate.
pub(super) const RATE_STREAM: u8 = 3;

/// The keys of a batch, with their modes.
pub(super) type Wants = BTreeMap<Key, RequestedMode>;

/// What a request is made for.
#[derive(Clone)]
pub(super) enum Occasion {
    Once,
    /// It is made again whenever it ends, until all others have.
    Stream(u8),
    /// In the body of a hold, which lends one key if it was split.
    Inside(Id, Option<Key>),
    Resume(Wants, Ticket),
    /// A given batch. If the same one has just ended, it may find its keys kept.
    Again(Wants),
    /// A try for a rate.
    Try,
}

impl World {
    pub(super) fn start(&mut self, node: usize, occasion: Occasion) {
        let (mut ancestors, mut options) = (Vec::new(), self.options());
        let (mut wants, goal) = match &occasion {
            Occasion::Once => self.random_batch(&BTreeMap::new(), None),
            Occasion::Try => {
                options.wait = Duration::ZERO;
                (Wants::new(), Goal::All)
            }
            Occasion::Again(wants) => (wants.clone(), Goal::All),
            Occasion::Stream(key) => {
                options.wait = [Duration::ZERO, Duration::MAX][self.rng.usize(..2)];
                let wanted = [
                    RequestedMode::Shared,
                    permit(self.rng.u32(1..4), 1),
                    RequestedMode::Exclusive,
                ];
                (
                    wanted
                        .get(usize::from(*key))
                        .map(|it| (self.key(*key), *it))
                        .into_iter()
                        .collect(),
                    Goal::All,
                )
            }
            Occasion::Resume(wants, ticket) => (wants.clone(), Goal::Resume(ticket.clone().into())),
            Occasion::Inside(id, only) => {
                let Some(parent) = self.requests.live.get(id) else { return };
                ancestors = [&parent.ancestors[..], &[(*id, only.clone())]].concat();
                let (held, mut lent) =
                    (&parent.grant.as_ref().unwrap().fences, parent.wants.clone());
                lent.retain(|key, _| {
                    held.contains_key(key) && only.as_ref().is_none_or(|it| it == key)
                });
                if self.run == Run::Deadlocks {
                    options.wait = [0, 300, 1000, 4000, 8000][self.rng.usize(..5)] * MS;
                    self.random_batch(&lent, None)
                } else {
                    self.random_batch(&lent, Some(self.floors[id]))
                }
            }
        };
        let rates = match (&occasion, &goal) {
            (Occasion::Stream(RATE_STREAM) | Occasion::Try, _) => Wants::from([self.rate(0, 1)]),
            (Occasion::Once | Occasion::Inside(..), Goal::All) => self.random_rates(),
            _ => Wants::new(),
        };
        let is_single = self.run == Run::NoSteppingBack && !ancestors.is_empty();
        let rates = Wants::from_iter(rates.into_iter().take(if is_single { 1 } else { 2 }));
        if !rates.is_empty() && (is_single || self.rng.u8(..3) == 0) {
            wants.clear();
        }
        let (id, all_wants) = ((node, self.new_id()), || wants.iter().chain(&rates));
        let is_try = matches!(occasion, Occasion::Try);
        options.label = if is_try { POOLED.into() } else { id.1.0.to_string().into() };
        let label = options.label.clone();
        let (caller, relation) = self.random_caller(node, &occasion);
        // A cycle through a blocked executor and another one is not found, so it must time out.
        if matches!(caller, Caller::Blocks(_)) {
            options.wait = options.wait.min(500 * MS);
        }
        let mut modes = Vec::from_iter(all_wants().map(|(key, wanted)| (key.clone(), *wanted)));
        modes.retain(|(_, wanted)| *wanted != RequestedMode::Exclusive);
        let within =
            |outer: Ancestors, (id, only): &(Id, Option<Key>)| outer.with(id.1, only.clone());
        let all = ancestors.iter().fold(Ancestors::default(), within);
        let all_if = |is_so: bool| if is_so { all.clone() } else { Ancestors::default() };
        let (unrelated, sealed) =
            (all_if(relation != Relation::Awaited), all_if(relation == Relation::Sealed));
        let request = LockRequest {
            keys: all_wants().map(|(key, _)| key.clone()).collect(),
            modes: RequestedModes::new(modes),
            goal: goal.clone(),
            nesting: Nesting { ancestors: all, unrelated, sealed },
            caller,
            is_verbose: self.rng.bool(),
            options,
        };
        let waits_for_ever = request.options.wait == Duration::MAX && matches!(goal, Goal::All);
        let keeps = !request.options.keep.is_zero();
        let max_hold = request.options.max_hold;
        let Some(()) = self.tell(node, |engine| engine.manager.request(id.1, request)) else {
            return;
        };
        let floor = ancestors.last().map_or(0, |(parent, _)| self.floors[parent]);
        self.floors.insert(id, wants.keys().map(|key| number(key) + 1).fold(floor, u8::max));
        // With no faults nothing expires, so a ticket must be used.
        if self.rng.u8(..6) == 0 && (self.has_faults || !matches!(goal, Goal::Resume(_))) {
            self.plan_within(40 * MS, Step::Cancel(id));
        }
        if let Occasion::Stream(key) = occasion {
            self.streams.insert(id, key);
        }
        let request = Request {
            wants,
            rates,
            label,
            goal,
            ancestors,
            started: self.now,
            nested_since: self.now,
            is_victim: false,
            waits_for_ever,
            keeps,
            max_hold,
            caller,
            relation,
            grant: None,
        };
        self.requests.live.insert(id, request);
    }

    /// Several requests on each node want one key at about the same time, so they bid for it.
    pub(super) fn plan_rush(&mut self, spread: Duration) {
        let (number, begins) = (self.rng.u8(..self.keys), spread.mul_f64(self.rng.f64()));
        let wants = Wants::from([(self.key(number), RequestedMode::Exclusive)]);
        for index in 0..4 * NODES {
            let delay = begins + self.rng.u32(..5000) * Duration::from_micros(1);
            self.plan_at(delay, Step::Start(index % NODES, Occasion::Again(wants.clone())));
        }
    }

    pub(super) fn new_id(&mut self) -> RequestId {
        self.requests_made += 1;
        RequestId(self.requests_made)
    }

    /// A batch from the keys that are `lent` and those from `floor` on, so that nesting cannot
    /// deadlock.
    fn random_batch(&mut self, lent: &Wants, floor: Option<u8>) -> (Wants, Goal) {
        let is_single = self.run == Run::NoSteppingBack && floor.is_some();
        let size =
            if is_single { 1 } else { [1, 1, 1, 2, 2, 3, self.keys.into()][self.rng.usize(..7)] };
        if self.is_mixed(8) {
            let mut numbers = self.rng.choose_multiple(0..self.keys, 2 * size);
            self.rng.shuffle(&mut numbers);
            let candidates: Keys = numbers.into_iter().map(|number| self.key(number)).collect();
            let wants =
                candidates.iter().map(|key| (key.clone(), RequestedMode::Exclusive)).collect();
            return (wants, Goal::Any { candidates, at_most: self.rng.usize(1..4) });
        }
        let choices = lent.keys().map(number).chain(floor.unwrap_or(0)..self.keys);
        let mut wants = BTreeMap::new();
        for number in self.rng.choose_multiple(choices, size) {
            let key = self.key(number);
            let wanted = match lent.get(&key) {
                Some(wanted) if *wanted != RequestedMode::Exclusive => *wanted,
                Some(_) if self.is_mixed(2) => RequestedMode::Shared,
                _ if self.is_mixed(8) => self.usual_mode(number + 1),
                _ if self.is_mixed(1) => self.usual_mode(number),
                _ => RequestedMode::Exclusive,
            };
            wants.insert(key, wanted);
        }
        (wants, Goal::All)
    }

    /// True once in `one_in` times, in a run that mixes the modes.
    pub(super) fn is_mixed(&mut self, one_in: u32) -> bool {
        self.is_varied(one_in) && !self.quorum.has_several()
    }

    /// The same, for the variations that a quorum also supports.
    pub(super) fn is_varied(&mut self, one_in: u32) -> bool {
        self.rng.u32(..4 * one_in) < self.mixing
    }

    fn usual_mode(&mut self, key: u8) -> RequestedMode {
        if key.is_multiple_of(2) {
            RequestedMode::Shared
        } else {
            let limit = self.rng.u32(1..4);
            permit(limit, [1, self.rng.u32(1..=limit)][self.rng.usize(..2)])
        }
    }

    pub(super) fn key(&self, number: u8) -> Key {
        format!("{number:02}{{{}}}", number % self.slots).into()
    }

    fn options(&mut self) -> Options {
        let (keeps, label) = (self.rng.u32(..4) < self.keeping, "".into());
        let keep = if keeps { [3 * MS, LONGEST_KEEP][self.rng.usize(..2)] } else { Duration::ZERO };
        if !self.has_faults {
            return Options { wait: Duration::MAX, lease: NEVER, max_hold: None, keep, label };
        }
        let waits = [Duration::ZERO, 50 * MS, 5000 * MS, Duration::MAX, Duration::MAX];
        let has_max_hold = self.rng.u8(..4) == 0 && self.run != Run::Minority;
        let max_hold = has_max_hold.then(|| [300 * MS, 2 * LEASE][self.rng.usize(..2)]);
        let lease = if self.is_varied(4) { LEASE / 2 } else { LEASE };
        let keep = if max_hold.is_some() { Duration::ZERO } else { keep };
        Options { wait: waits[self.rng.usize(..5)], lease, max_hold, keep, label }
    }
}

fn number(key: &Key) -> u8 {
    key[..2].parse().unwrap()
}
