//! The members' servers, and the faults that strike a minority of them.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::workload::LEASE;
use super::{MS, NODES, Run, SERVER_EPOCH, Sabotage, Step, World};
use crate::protocol::{ServerId, Signal, StoreId};
use crate::stores::{HANDOVER, Lifetimes, Lookout, Memory, RecoverySettings, ServerFacts, Session};

/// The time from one round of faults to the next. A restarted server is trusted again in between.
const ROUND: Duration = LEASE.saturating_mul(4);

pub(super) struct Server {
    pub(super) store: Memory,
    /// How far its clock is ahead.
    pub(super) skew: Duration,
    /// It stays the same through a restart.
    pub(super) address: u64,
    /// It grows with each restart and failover.
    pub(super) incarnation: u64,
    pub(super) facts: ServerFacts,
    /// What each node knows about it.
    pub(super) sessions: [Session; NODES],
    /// Until then it may lack the keys of a lease that is still good.
    pub(super) forgetful_until: Instant,
    pub(super) up_since: Instant,
    /// It runs nothing until then, and then all that has come meanwhile.
    pub(super) frozen_until: Instant,
    pub(super) cut_off_until: [Instant; NODES],
}

#[derive(Clone, Copy)]
pub(super) enum Trouble {
    Kill,
    Restart,
    Freeze,
    /// The server is cut off from one node, or from all.
    CutOff(Option<usize>),
}

impl Server {
    /// Its first incarnation is older than any grace, by its own account.
    pub(super) fn new(
        lifetimes: Lifetimes,
        skew: Duration,
        up_since: Instant,
        sessions: [Session; NODES],
    ) -> Self {
        Self {
            store: Memory::new(lifetimes),
            skew,
            address: 0,
            incarnation: 0,
            facts: ServerFacts::default(),
            sessions,
            forgetful_until: up_since,
            up_since,
            frozen_until: up_since,
            cut_off_until: [up_since; NODES],
        }
    }

    /// It is back at `up_since`, which is `started` by its own clock.
    pub(super) fn restart(&mut self, store: Memory, up_since: Instant, started: Duration) {
        self.incarnation += 1;
        self.facts = ServerFacts { run: self.incarnation, started, ..ServerFacts::default() };
        (self.store, self.up_since) = (store, up_since);
        self.frozen_until = self.frozen_until.min(up_since);
    }
}

impl World {
    pub(super) fn recovery_for_each_node(&self) -> [Session; NODES] {
        let is_sabotaged =
            matches!(self.sabotage, Some(Sabotage::NoGrace | Sabotage::NoRestartRule));
        let settings = RecoverySettings {
            grace: if is_sabotaged { Duration::ZERO } else { LEASE },
            allows_eviction: self.sabotage == Some(Sabotage::NoEvictionRule),
            handover: if self.has_failovers { HANDOVER } else { Duration::ZERO },
            is_quorum_member: self.quorum.has_several(),
        };
        self.generations
            .clone()
            .map(|generations| Session::new(Lookout::new(settings, generations)))
    }

    pub(super) fn server_time(&self, member: StoreId) -> Duration {
        SERVER_EPOCH + (self.now - self.started) + self.servers[member.index()].skew
    }

    /// How far a server's clock is ahead. Only priorities see this, because the model has one clock
    /// for all of a cluster's keys.
    pub(super) fn skew_of(&self, server: ServerId) -> Duration {
        if server == ServerId(0) { Duration::ZERO } else { self.cluster_skew }
    }

    /// Plans the faults. Each round strikes as many members as the quorum can spare.
    pub(super) fn plan_troubles(&mut self, spread: Duration) {
        let spare = self.quorum.spare();
        for round in (0..).map(|round| ROUND * round).take_while(|at| *at < spread) {
            if self.run == Run::Faults && spare > 0 && self.rng.bool() {
                self.plan_restart_behind_a_cut(round, spare);
                continue;
            }
            if self.run == Run::Faults && spare > 0 && self.rng.u8(..4) == 0 {
                self.plan_restart_of_all(round);
                continue;
            }
            for member in self.rng.choose_multiple(self.quorum.members(), spare) {
                let node = self.rng.bool().then(|| self.rng.usize(..NODES));
                let all = [Trouble::Kill, Trouble::Restart, Trouble::Freeze, Trouble::CutOff(node)];
                let (trouble, at) = (all[self.rng.usize(..4)], round + self.rng.u32(..400) * MS);
                self.plan_at(at, Step::Trouble(member, trouble));
            }
        }
    }

    /// A node's holds are on a bare majority, and the node cannot restore the keys that some of
    /// those members forget.
    fn plan_restart_behind_a_cut(&mut self, round: Duration, spare: usize) {
        let members = self.rng.choose_multiple(self.quorum.members(), 2 * spare);
        let (cut, later) = (Trouble::CutOff(Some(self.rng.usize(..NODES))), round + LEASE / 2);
        for pair in members.chunks(2) {
            self.plan_at(round, Step::Trouble(pair[0], cut));
            self.plan_at(later, Step::Trouble(pair[1], Trouble::Restart));
            self.plan_at(later, Step::Trouble(pair[1], cut));
        }
    }

    /// Every member forgets a node's holds, and the node cannot restore them.
    fn plan_restart_of_all(&mut self, round: Duration) {
        let cut = Trouble::CutOff(Some(self.rng.usize(..NODES)));
        for member in self.quorum.members() {
            self.plan_at(round + LEASE / 2, Step::Trouble(member, Trouble::Restart));
            self.plan_at(round + LEASE / 2, Step::Trouble(member, cut));
        }
    }

    pub(super) fn suffer(&mut self, member: StoreId, trouble: Trouble) {
        let span = LEASE.mul_f64(1.5 * self.rng.f64());
        let time = self.server_time(member);
        let (server, until) = (&mut self.servers[member.index()], self.now + span);
        let (what, nodes, span) = match trouble {
            Trouble::Freeze => {
                server.frozen_until = until;
                ("a freeze", 0..0, span)
            }
            Trouble::CutOff(node) => ("a cut", node.map_or(0..NODES, |it| it..it + 1), span),
            Trouble::Kill => ("a kill", 0..NODES, span),
            Trouble::Restart => ("a restart", 0..NODES, Duration::ZERO),
        };
        if matches!(trouble, Trouble::Kill | Trouble::Restart) {
            server.forgetful_until = self.now + span + LEASE;
            server.restart(Memory::new(Lifetimes::REAL), self.now + span, time + span);
        }
        self.requests.count(what);
        self.disconnect(member, nodes, span);
    }

    pub(super) fn disconnect(&mut self, member: StoreId, nodes: Range<usize>, span: Duration) {
        for node in nodes {
            self.servers[member.index()].cut_off_until[node] = self.now + span;
            let signal = |signal| Step::Signal(node, member, signal);
            self.plan_within(20 * MS, signal(Signal::MayHaveForgotten(Some(ServerId(0)))));
            self.plan_within(20 * MS, signal(Signal::Listening(ServerId(0), false)));
            self.plan_at(span + 500 * MS, signal(Signal::Listening(ServerId(0), true)));
        }
    }
}
