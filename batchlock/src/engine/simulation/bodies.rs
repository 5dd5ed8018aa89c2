//! The callers: they hear the engines' outputs, run bodies, and end, split or detach their guards.

use std::collections::BTreeMap;
use std::time::Duration;

use super::checker::{Grant, Id, Request};
use super::workload::{DETACHED_TTL, LEASE, Occasion};
use super::{MS, NEVER, NODES, Run, Sabotage, Step, World};
use crate::manager::{Disposal, Ending, Goal, Output, Report};
use crate::protocol::{Error, ErrorKind, Key, RequestedMode, Ticket, Token};

/// After this long, no guard is detached. A resume begins a new tree of requests, so in some runs they
/// would multiply for ever.
const GROWTH: Duration = Duration::from_secs(60);

impl World {
    /// A body waits for its nested requests. A cancelled one does not, so they outlive it. Nor does one
    /// that downgrades its keys, by leaving them to readers.
    pub(super) fn finish(&mut self, id: Id, part: Option<Key>) {
        let is_child = |(parent, _): &(Id, _)| *parent == id;
        let downgrades = self.is_mixed(1);
        let is_reader = |it: &Request| {
            it.grant.is_some() && it.wants.values().any(|it| *it == RequestedMode::Shared)
        };
        let mut children =
            self.requests.live.values().filter(|it| it.ancestors.last().is_some_and(is_child));
        if children.any(|it| !(downgrades && is_reader(it))) {
            self.plan_within(100 * MS, Step::Finish(id, part));
        } else {
            if self.is_varied(4) {
                self.verify(id);
            }
            self.end(id, part);
        }
    }

    /// Ends the guard of one key, or of all that are left.
    pub(super) fn end(&mut self, id: Id, part: Option<Key>) {
        // The time that has passed may have granted it.
        self.tell(id.0, |_| ());
        self.collect_outputs();
        let may_grow = self.now < self.started + GROWTH;
        let Some(request) = self.requests.live.get_mut(&id) else { return };
        let mut ending = Ending::default();
        let is_over = request.grant.as_mut().zip(part.as_ref()).is_none_or(|(grant, key)| {
            grant.released.extend(grant.fences.remove(key).map(|it| (key.clone(), it, self.now)));
            grant.fences.is_empty()
        });
        if let Some(grant) = &request.grant {
            let keys = part.iter().chain(grant.fences.keys().filter(|_| part.is_none()));
            let wants = BTreeMap::from_iter(keys.map(|key| (key.clone(), request.wants[key])));
            ending.part = part.map(|key| (key, self.new_id()));
            let result = ending.result_id(id.1);
            let (token, ttl) =
                (Token(u64::MAX - result.0), if self.has_faults { DETACHED_TTL } else { NEVER });
            let detaches = self.is_mixed(3) && may_grow;
            ending.disposal =
                if detaches { Disposal::Detach(token, ttl) } else { Disposal::Release };
            let resume = (wants, self.identities[id.0].owner(token));
            self.releasing.insert((id.0, result), detaches.then_some(resume));
        }
        let ended = (id, ending.part.as_ref().map(|(key, _)| key.clone()));
        let inside = self.requests.live.values_mut().filter(|it| it.ancestors.contains(&ended));
        inside.for_each(|it| it.nested_since = self.now);
        if is_over {
            self.forget(id);
        }
        assert_eq!(self.tell(id.0, |engine| engine.manager.end(id.1, ending)), Some(is_over));
    }

    /// An engine's outputs are taken together, as the driver takes them, before any body starts.
    pub(super) fn collect_outputs(&mut self) {
        let mut granted = Vec::new();
        for node in 0..NODES {
            while let Some((id, output)) =
                self.engines[node].as_mut().and_then(|it| it.manager.poll_output())
            {
                granted.extend(matches!(output, Output::Granted { .. }).then_some((node, id)));
                self.note((node, id), output);
            }
        }
        for id in granted {
            if self.requests.live[&id].valid_grant(self.now).is_some() {
                self.begin_body(id);
            } else {
                self.requests.count("a failure");
                self.plan_within(Duration::ZERO, Step::Cancel(id));
            }
        }
    }

    fn note(&mut self, id: Id, output: Output) {
        let request = self.requests.live.get_mut(&id);
        match output {
            Output::Granted { keys, fences, safe_until, .. } => {
                let fences = keys.iter().cloned().zip(fences).collect();
                let (request, released) = (request.unwrap(), Vec::new());
                let manager = &mut self.engines[id.0].as_mut().unwrap().manager;
                let tokens =
                    keys.iter().map(|key| (key.clone(), manager.token_of(id.1, key))).collect();
                let cutoff = request.max_hold.map(|max_hold| self.now + max_hold);
                let grant = Grant {
                    fences,
                    tokens,
                    released,
                    cutoff,
                    safe_until,
                    is_lost: false,
                    began: None,
                };
                assert!(request.grant.replace(grant).is_none());
                self.requests.note_leases(id, self.now);
                self.requests.note_takers(id);
                self.requests.check_rates(id, self.has_faults);
            }
            Output::Refenced { key, fence } => self.requests.note_new_fence(id, &key, fence),
            Output::Failed(error) => self.note_failure(id, &error),
            Output::Extended { safe_until } => {
                request.unwrap().grant.as_mut().unwrap().safe_until = safe_until;
            }
            Output::Lost { error, .. } => {
                let grant = request.map(|request| request.grant.as_mut().unwrap());
                assert!(grant.is_none_or(|grant| !std::mem::replace(&mut grant.is_lost, true)));
                let has_cause =
                    self.run == Run::Faults || self.requests.has_cause_to_be_lost(id, self.now);
                assert!(has_cause, "{id:?} was lost: {error}{}", self.requests);
                self.requests.count("a loss");
            }
            Output::Released(result) => match (self.releasing.remove(&id).unwrap(), result) {
                (Some((wants, owner)), Ok(issuer)) => {
                    let issuer = issuer.filter(|_| self.sabotage != Some(Sabotage::NoIssuers));
                    let ticket = Ticket { owner: owner.into(), issuer: issuer.unwrap_or_default() };
                    let resume = Occasion::Resume(wants, ticket);
                    self.note_ticket(&resume);
                    for _ in 0..self.rng.u8(u8::from(!self.has_faults)..3) {
                        let node = self.rng.usize(..NODES);
                        self.plan_within(20 * MS, Step::Start(node, resume.clone()));
                    }
                }
                (Some(_), Err(error)) if error.kind() == ErrorKind::InvalidInput => {}
                // Its cause is checked with the loss itself.
                (_, Err(error))
                    if error.kind() == ErrorKind::Lost
                        && matches!(self.run, Run::Interference | Run::Restarts) => {}
                (_, result) => assert!(result.is_ok() || self.run == Run::Faults, "{result:?}"),
            },
            Output::Blocked { report: Report::Deadlock, .. } => {
                request.unwrap().is_victim = true;
                self.cycles.check_victim(id, &self.requests, self.now);
                let is_local = self.requests.wait_graph().has_cycle(id, |other| other.0 == id.0);
                self.requests.count(if is_local {
                    "a victim in one node"
                } else {
                    "a victim across nodes"
                });
            }
            Output::Blocked { .. } => {
                let request = request.unwrap();
                // A resume waits for no holder, but it may wait out an outage.
                let is_in_an_outage =
                    matches!(request.goal, Goal::Resume(_)) && self.run == Run::Faults;
                assert!(request.grant.is_none());
                assert!(matches!(request.goal, Goal::All) || is_in_an_outage);
            }
            Output::ReleaseFailed { .. } => assert!(self.run == Run::Faults),
            Output::AdminDone(result) => {
                let is_closed =
                    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Closed);
                assert!(result.is_ok() || is_closed || self.run == Run::Faults, "{result:?}");
                self.requests.count("an answer to a look");
            }
            Output::Verified => self.requests.count("a verification"),
            Output::SlowClose(_) => assert!(self.has_faults),
        }
    }

    fn note_failure(&mut self, id: Id, error: &Error) {
        // It may have been cancelled while its rollback was in flight.
        let Some(request) = self.requests.live.get(&id) else { return };
        request.check_failure(error);
        assert!(self.run != Run::Minority || error.kind() == ErrorKind::Busy, "{id:?}: {error}");
        let may_deadlock = self.run == Run::Deadlocks;
        let has_given_up = error.kind() == ErrorKind::Busy && !request.is_victim;
        assert!(error.is_deadlock() || !request.is_victim);
        if !may_deadlock && has_given_up {
            self.requests.check_stall(id, error.is_deadlock(), self.now);
        }
        if may_deadlock && has_given_up {
            self.cycles.update(&self.requests, self.now);
            self.cycles.check_give_up(id, error.is_deadlock(), self.now);
        }
        let what = match (&request.goal, error.kind()) {
            _ if request.is_victim => "a victim",
            _ if error.is_deadlock() && !may_deadlock => "a call that stopped its holder",
            _ if error.is_deadlock() => "a wait that ended in a cycle",
            (_, ErrorKind::Busy) if may_deadlock => "a wait that ended in none",
            (_, ErrorKind::InvalidInput) if may_deadlock => "an upgrade",
            (Goal::Resume(_), ErrorKind::Lost) => "a stale ticket",
            (_, ErrorKind::Busy) if !self.has_faults => "a busy try",
            _ => "a failure",
        };
        self.requests.count(what);
        self.forget(id);
    }

    fn forget(&mut self, id: Id) {
        let Request { keeps, ancestors, wants, grant, .. } =
            self.requests.live.remove(&id).unwrap();
        let may_repeat = (self.has_faults || keeps && self.run == Run::NoSteppingBack)
            && ancestors.is_empty()
            && grant.is_some();
        if may_repeat && keeps && self.rng.u8(..3) == 0 {
            self.plan_within(MS, Step::Start(id.0, Occasion::Again(wants)));
        } else if may_repeat && self.rng.u8(..6) == 0 {
            // This one comes before the release has been sent, or before it has been answered.
            let span = self.rng.u32(..2) * MS;
            self.plan_within(span, Step::Start(id.0, Occasion::Again(wants)));
        }
        let Some(key) = self.streams.remove(&id) else { return };
        let is_to_come = |step: &Step| matches!(step, Step::Start(_, Occasion::Once));
        let is_awaited =
            |(id, it): (&Id, &Request)| !self.streams.contains_key(id) && !it.is_resumed_reader();
        let is_anyone_left = self.requests.live.iter().any(is_awaited);
        if is_anyone_left || self.steps.values().any(is_to_come) {
            self.plan_within(MS, Step::Start(id.0, Occasion::Stream(key)));
        }
    }

    fn begin_body(&mut self, id: Id) {
        self.requests.check_grant(id, self.now);
        if !self.has_faults {
            self.requests.check_order(id, self.now);
        }
        let request = self.requests.live.get_mut(&id).unwrap();
        let (depth, grant) = (request.ancestors.len(), request.grant.as_mut().unwrap());
        let keys = Vec::from_iter(grant.fences.keys().cloned().map(Some));
        grant.began = Some(self.now);
        let is_resumed_reader = request.is_resumed_reader();
        let what = match request.goal {
            Goal::All => "a grant",
            Goal::Any { .. } => "a pick",
            Goal::Resume(_) if is_resumed_reader => "a resumed reader",
            Goal::Resume(_) => "a resume",
        };
        self.requests.count(what);
        // Most resumed readers come from a stream, which must not become an endless supply of nested
        // requests: those may keep a wide batch out, as the manual says.
        if self.streams.contains_key(&id) || self.run == Run::Streams && is_resumed_reader {
            return self.plan_within(30 * MS, Step::Finish(id, None));
        }
        let is_split = !keys.is_empty() && self.is_varied(3);
        let guards = if is_split { keys } else { vec![None] };
        // Only a nested request that comes a second after a batch is behind it.
        let (before_nesting, work, children) = match self.run {
            Run::NoSteppingBack if self.rng.u8(..5) > 0 => (500 * MS, 1000 * MS, [0, 0, 0, 1, 3]),
            Run::Deadlocks => {
                (20 * MS, [100 * MS, 2000 * MS][self.rng.usize(..2)], [0, 0, 1, 1, 2])
            }
            _ => (MS, 5 * MS, [0, 0, 0, 1, 3]),
        };
        for _ in 0..children[self.rng.usize(..5)] * usize::from(depth < 2) {
            let only = guards[self.rng.usize(..guards.len())].clone();
            self.plan_within(before_nesting, Step::Start(id.0, Occasion::Inside(id, only)));
        }
        let is_long = self.has_faults
            && self.rng.u8(..if matches!(self.run, Run::Interference | Run::Restarts) {
                3
            } else {
                8
            }) == 0;
        let work = if is_long { 3 * LEASE } else { work };
        for part in guards {
            if part.is_some() {
                self.requests.count("a split key");
            }
            self.plan_within(work, Step::Finish(id, part));
        }
        if self.has_faults && self.rng.u8(..5) == 0 {
            let span = if self.rng.bool() { 3 * MS } else { work };
            self.plan_within(span, Step::Cancel(id));
        }
    }
}
