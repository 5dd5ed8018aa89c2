//! The faults in which a lone primary forgets locks, and what a locker's store does about an old
//! primary that outlives a failover.

use std::time::{Duration, Instant};

use super::checker::Id;
use super::servers::Server;
use super::workload::{LEASE, Occasion, Wants};
use super::{MS, NODES, Run, Sabotage, Step, World};
use crate::protocol::{
    Acquire, Admin, Call, Error, ErrorKind, Identity, IfRefused, Key, Mode, Op, Priority, Release,
    RequestedMode, Route, StoreId, Take, Token, slot_of,
};
use crate::stores::{Endorsement, HANDOVER, Lifetimes, Memory, ServerFacts, oldest_endorsement};

const PRIMARY: StoreId = StoreId(0);
/// The node that goes on using an old primary.
pub(super) const STRAY: usize = 2;
/// A restart that takes this long is well within half of even the shorter lease.
const BRIEF: Duration = MS.saturating_mul(100);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Upset {
    /// What the server has now is what a later restart or failover brings back.
    Snapshot,
    Restart {
        is_empty: bool,
    },
    /// A replica takes over. One node goes on using the old primary for a while.
    Failover,
    /// The same process is the primary again, after a spell as a replica.
    FailBack,
    /// A full server drops a key.
    Eviction,
    /// Someone deletes a held key on purpose, or every key.
    Deletion,
}

/// What these faults leave behind.
#[derive(Default)]
pub(super) struct Aftermath {
    snapshot: Option<Memory>,
    /// The latest ticket, which the snapshot keeps, and which is tried again after the next fault.
    ticket: Option<Occasion>,
    has_had_a_ticket: bool,
    /// The old primary, and until when the stray node uses it.
    pub(super) deposed: Option<(Server, Instant)>,
    /// Each node's latest endorsement, of a server's address.
    endorsements: [Option<Endorsement<u64>>; NODES],
    /// Holds that had a key taken from them, and when they must have heard of that.
    doomed: Vec<(Id, Key, Instant)>,
}

impl World {
    pub(super) fn plan_upsets(&mut self, spread: Duration) {
        let mut at = Duration::ZERO;
        while at < spread {
            let is_empty = self.rng.bool();
            let kinds =
                [Upset::Restart { is_empty }, Upset::Eviction, Upset::FailBack, Upset::Failover];
            let choices =
                if self.run == Run::Faults { 3 + usize::from(self.has_failovers) } else { 1 };
            let upset = kinds[self.rng.usize(..choices)];
            self.plan_at(at, Step::Upset(Upset::Snapshot));
            at += self.rng.u32(..400) * MS;
            if upset == Upset::Failover && self.rng.bool() {
                // These nodes reach the new primary with their leases nearly over.
                (0..NODES)
                    .filter(|node| *node != STRAY)
                    .for_each(|node| self.plan_at(at, Step::Outage(node)));
                at += LEASE * self.rng.u32(30..70) / 100;
            }
            self.plan_at(at, Step::Upset(upset));
            if upset == (Upset::Restart { is_empty }) && self.rng.u8(..4) == 0 {
                self.plan_at(at + LEASE / 2, Step::Upset(Upset::Deletion));
            }
            // Some come within the last one's grace.
            at += [300, 1500, 1500][self.rng.usize(..3)] * MS;
        }
    }

    pub(super) fn upset(&mut self, upset: Upset) {
        let (now, time, held) = (self.now, self.server_time(PRIMARY), self.random_held_key());
        let (server, snapshot) = (&mut self.servers[0], self.aftermath.snapshot.clone());
        let empty = || Memory::new(Lifetimes::REAL);
        let promotion =
            Some(server.incarnation + 1).filter(|_| self.sabotage != Some(Sabotage::NoPromotions));
        let (what, downtime) = match upset {
            Upset::Snapshot if self.aftermath.ticket.is_some() => return,
            Upset::Snapshot => return self.aftermath.snapshot = Some(server.store.clone()),
            Upset::Deletion => return held.into_iter().for_each(|key| self.delete(&key)),
            Upset::Eviction => {
                if held.is_some_and(|key| server.store.drop_key(&key)) {
                    self.requests.count("an evicted key");
                }
                server.facts.evictions += 1;
                return server.forgetful_until = now + LEASE;
            }
            Upset::Restart { is_empty } => {
                let longest = if self.run == Run::Faults { LEASE } else { BRIEF };
                let downtime = longest.mul_f64(self.rng.f64());
                server.restart(
                    snapshot.filter(|_| !is_empty).unwrap_or_else(empty),
                    now + downtime,
                    time + downtime,
                );
                ("a restart", downtime)
            }
            Upset::FailBack => {
                (server.store, server.facts.promotion) =
                    (snapshot.unwrap_or_else(empty), promotion);
                server.incarnation += 1;
                ("a fail-back", Duration::ZERO)
            }
            Upset::Failover => {
                let (skew, incarnation) =
                    (LEASE * self.rng.u32(..50) / 100, server.incarnation + 1);
                let mut successor = Server::new(
                    Lifetimes::REAL,
                    skew,
                    server.up_since,
                    self.recovery_for_each_node(),
                );
                successor.store = snapshot.unwrap_or_else(empty);
                successor.facts =
                    ServerFacts { run: incarnation, promotion, ..ServerFacts::default() };
                (successor.incarnation, successor.address) = (incarnation, incarnation);
                // The worst case is an endorsement at the last moment.
                self.endorse(STRAY, self.servers[0].address).unwrap();
                let old = std::mem::replace(&mut self.servers[0], successor);
                let until = now + LEASE.mul_f64(4.0 * self.rng.f64());
                self.aftermath.deposed = Some((old, until));
                // The stray node may be granted a key that expires there, once its holder has moved on.
                for key in held.into_iter().chain(self.random_held_key()) {
                    let wants = Wants::from([(key, RequestedMode::Exclusive)]);
                    self.plan_within(HANDOVER, Step::Start(STRAY, Occasion::Again(wants)));
                }
                ("a failover", Duration::ZERO)
            }
        };
        self.requests.count(what);
        self.aftermath.doomed.clear();
        if let Some(resume) = self.aftermath.ticket.take() {
            self.plan_at(downtime, Step::Start(0, resume.clone()));
            self.plan_at(downtime + LEASE, Step::Start(0, resume));
        }
        self.servers[0].forgetful_until = now + LEASE + HANDOVER;
        self.disconnect(PRIMARY, 0..NODES, downtime);
        if self.run == Run::Faults && self.rng.bool() {
            let node = self.rng.usize(..NODES);
            self.disconnect(PRIMARY, node..node + 1, downtime + LEASE);
        }
        if upset == (Upset::Restart { is_empty: true }) && self.rng.u8(..4) == 0 {
            self.random_held_key().into_iter().for_each(|key| self.intrude(&key));
        }
    }

    /// The worst time for a snapshot is before a ticket is used, and for a fault, soon after that.
    pub(super) fn note_ticket(&mut self, resume: &Occasion) {
        if self.has_failovers {
            self.aftermath.snapshot = Some(self.servers[0].store.clone());
            self.aftermath.ticket = Some(resume.clone());
            if !std::mem::replace(&mut self.aftermath.has_had_a_ticket, true) {
                self.plan_at(LEASE / 4, Step::Upset(Upset::FailBack));
            }
        }
    }

    /// The server to which a node sends its calls for `member`.
    pub(super) fn server_for(&self, node: usize, member: StoreId) -> &Server {
        match &self.aftermath.deposed {
            Some((old, until)) if node == STRAY && self.now < *until => old,
            _ => &self.servers[member.index()],
        }
    }

    /// How long a node must wait before it sends a call, or `None` if its server is not endorsed.
    pub(super) fn handover(&mut self, node: usize, member: StoreId) -> Option<Duration> {
        let address = self.server_for(node, member).address;
        if !self.has_failovers || self.sabotage == Some(Sabotage::NoEndorsement) {
            return Some(Duration::ZERO);
        }
        if self.aftermath.endorsements[node].as_ref().is_none_or(|it| it.server != address) {
            self.endorse(node, address).ok()?;
        }
        let left = self.aftermath.endorsements[node].as_ref()?.usable_at - self.now;
        Some(if self.sabotage == Some(Sabotage::NoHandover) { Duration::ZERO } else { left })
    }

    /// Fails if a call that has just run at `address` needs an endorsement, and cannot have one.
    pub(super) fn require_endorsement(
        &mut self,
        node: usize,
        address: u64,
        call: &Call,
    ) -> Result<(), Error> {
        let age = match self.sabotage {
            _ if !self.has_failovers => None,
            Some(Sabotage::NoEndorsement) => None,
            Some(Sabotage::GrantsUntilTheGraceEnds) => call.longest_ttl().map(|_| LEASE),
            _ => oldest_endorsement(call, LEASE),
        };
        let covers = |age| {
            self.aftermath.endorsements[node]
                .as_ref()
                .is_some_and(|it| it.covers(&address, age, self.now))
        };
        match age {
            Some(age) if !covers(age / 2) && address == self.servers[0].address => {
                self.endorse(node, address)
            }
            Some(age) if !covers(age) => Err(ErrorKind::Unavailable.into()),
            _ => Ok(()),
        }
    }

    /// A hold must not go on as if nobody had had its key.
    pub(super) fn check_doomed_holds(&self) {
        for (id, key, _) in self.aftermath.doomed.iter().filter(|(_, _, by)| *by < self.now) {
            let grant = self.requests.live.get(id).and_then(|it| it.valid_grant(self.now));
            assert!(
                !grant.is_some_and(|it| it.fences.contains_key(key)),
                "{id:?} outlived losing {key}"
            );
        }
    }

    /// Only the current primary is ever endorsed.
    fn endorse(&mut self, node: usize, address: u64) -> Result<(), Error> {
        if address != self.servers[0].address {
            return Err(ErrorKind::Unavailable.into());
        }
        let latest = &mut self.aftermath.endorsements[node];
        *latest = Some(Endorsement::after(latest.take(), address, self.now, self.now));
        Ok(())
    }

    fn random_held_key(&mut self) -> Option<Key> {
        let grants = self.requests.live.values().filter_map(|it| it.valid_grant(self.now));
        self.rng.choice(Vec::from_iter(grants.flat_map(|it| it.fences.keys()).cloned()))
    }

    /// Under other faults, a restore that is repeated or resent may rightly follow the deletion.
    fn delete(&mut self, key: &Key) {
        let holders = Vec::from_iter(self.holders(PRIMARY, key).into_iter().map(|it| it.id));
        if self.run == Run::Restarts && !holders.is_empty() {
            self.run_as_a_stranger(
                key,
                Call::Admin(vec![Op { keys: [key.clone()].into(), action: Admin::Free(holders) }]),
            );
            self.doom(key, "a deletion in a grace");
            if self.rng.bool() {
                self.servers[0].store = Memory::new(Lifetimes::REAL);
                self.excuse_every_loss();
            }
        }
    }

    /// A rival that ignores the grace takes a forgotten key, and is gone again before its holder
    /// comes back.
    fn intrude(&mut self, key: &Key) {
        if self.run != Run::Restarts {
            return;
        }
        let (keys, token) = ([key.clone()], Token(1));
        let (label, priority, take) = ("".into(), Priority::LAST, Take::EXCLUSIVE);
        let acquire =
            Acquire { token, ttl: LEASE, label, priority, if_refused: IfRefused::Leave, take };
        let acquires = vec![Op { keys: keys.clone().into(), action: acquire }];
        self.run_as_a_stranger(key, Call::Lock { releases: vec![], rows: vec![], acquires });
        let release = Release { token, mode: Mode::Exclusive, provenance: None };
        let releases = vec![Op { keys: keys.into(), action: release }];
        self.run_as_a_stranger(key, Call::Lock { releases, rows: vec![], acquires: vec![] });
        self.doom(key, "an intruder");
        // Its grant stops every restore in the slot.
        self.excuse_every_loss();
    }

    fn excuse_every_loss(&mut self) {
        for key in Vec::from_iter((0..self.keys).map(|number| self.key(number))) {
            self.requests.causes.note_deletion(&key, self.now);
        }
    }

    fn run_as_a_stranger(&mut self, key: &Key, call: Call) {
        let route = Route {
            slot: (self.slots > 1).then(|| slot_of("", key)),
            has_helpers: true,
            allows_bids: false,
        };
        let time = self.server_time(PRIMARY);
        self.servers[0].store.run(&Identity::new([u8::MAX; 12]), &call, route, time);
    }

    fn doom(&mut self, key: &Key, what: &'static str) {
        self.requests.count(what);
        self.requests.causes.note_deletion(key, self.now);
        let holds = self.requests.live.iter().filter(|(_, it)| {
            it.valid_grant(self.now).is_some_and(|it| it.fences.contains_key(key))
        });
        self.aftermath.doomed.extend(holds.map(|(id, _)| (*id, key.clone(), self.now + LEASE)));
    }
}
