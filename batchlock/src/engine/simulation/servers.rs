//! The members' servers, and the faults that strike a minority of them.

use std::time::{Duration, Instant};

use super::workload::LEASE;
use super::{MS, NODES, Run, SERVER_EPOCH, Step, World};
use crate::protocol::{Incarnation, ServerId, Signal, StoreId};
use crate::stores::{Lifetimes, Memory};

/// The time from one round of faults to the next. A restarted server is trusted again in between.
const ROUND: Duration = LEASE.saturating_mul(4);

pub(super) struct Server {
    pub(super) store: Memory,
    /// How far its clock is ahead.
    pub(super) skew: Duration,
    /// How often it has been restarted.
    pub(super) incarnation: u64,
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
    pub(super) fn new(lifetimes: Lifetimes, skew: Duration, up_since: Instant) -> Self {
        let (store, cut_off_until) = (Memory::new(lifetimes), [up_since; NODES]);
        Self { store, skew, incarnation: 0, up_since, frozen_until: up_since, cut_off_until }
    }

    pub(super) fn incarnation(&self, sent: Instant) -> Incarnation {
        Incarnation { id: self.incarnation, uptime: sent.saturating_duration_since(self.up_since) }
    }
}

impl World {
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

    pub(super) fn suffer(&mut self, member: StoreId, trouble: Trouble) {
        let span = LEASE.mul_f64(1.5 * self.rng.f64());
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
            let fresh = Server::new(Lifetimes::REAL, server.skew, self.now + span);
            *server =
                Server { incarnation: server.incarnation + 1, frozen_until: self.now, ..fresh };
        }
        self.requests.count(what);
        for node in nodes {
            self.servers[member.index()].cut_off_until[node] = self.now + span;
            let signal = |signal| Step::Signal(node, member, signal);
            self.plan_within(20 * MS, signal(Signal::Disconnected(Some(ServerId(0)))));
            self.plan_within(20 * MS, signal(Signal::Listening(ServerId(0), false)));
            self.plan_at(span + 500 * MS, signal(Signal::Listening(ServerId(0), true)));
        }
    }
}
