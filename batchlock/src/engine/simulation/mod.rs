//! Several real engines against the memory store, on a simulated network and clock.

mod bodies;
mod checker;
mod cycles;
mod executors;
mod interference;
mod losses;
mod network;
mod rates;
mod recovery;
mod servers;
mod tests;
mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::checker::{Id, Requests, Tally};
use self::cycles::Cycles;
use self::interference::Interference;
use self::recovery::{Aftermath, Upset};
use self::servers::{Server, Trouble};
use self::workload::{DETACHED_TTL, HOT_KEY, LEASE, Occasion, RATE_STREAM, Wants};
use super::{Engine, Settings};
use crate::manager::{Backoff, ManagerSettings};
use crate::protocol::{
    BID_TTL, Call, Fault, HEARTBEAT_INTERVAL, Identity, Key, Reply, Result, Route, ServerId,
    Signal, StoreId,
};
use crate::replication::{DispatchSettings, Quorum};
use crate::stores::{Generations, Lifetimes};
use crate::testing::two_owners;
use crate::transport::{SentCall, WINDOW};

const MS: Duration = Duration::from_millis(1);
/// The interval of a timer that is turned off. A run that depends on such a timer takes too long,
/// and fails.
const NEVER: Duration = Duration::from_secs(1_000_000);
const TIME_LIMIT: Duration = Duration::from_secs(3600);
/// A request that has not been granted after this long is starving.
const STREAMS_LIMIT: Duration = Duration::from_secs(20);
const SERVER_EPOCH: Duration = Duration::from_secs(1_800_000_000);
const NODES: usize = 3;

enum Step {
    Start(usize, Occasion),
    /// The body has done its own work, or that on one key if it was split.
    Finish(Id, Option<Key>),
    Cancel(Id),
    /// A call reaches its server, unless that has restarted since this incarnation.
    Serve(usize, SentCall, u64),
    /// A copy of a call reaches the server, and nobody hears its reply.
    ServeCopy(usize, Call, (StoreId, Route), u64),
    Reply(usize, SentCall, Result<Reply, Fault>),
    Signal(usize, StoreId, Signal),
    Crash(usize),
    /// A node cannot reach any server for several response timeouts.
    Outage(usize),
    Trouble(StoreId, Trouble),
    Upset(Upset),
    Interfere(usize, Interference),
}

#[derive(Clone, Copy, PartialEq)]
enum Run {
    /// Messages are lost, late and repeated, and nodes crash. A quorum's members suffer too, and a
    /// lone primary forgets locks in every way.
    Faults,
    /// No message is lost, and a lone primary restarts briefly. That alone must lose no hold.
    Restarts,
    /// Only a minority of a quorum's members suffers.
    Minority,
    /// No message is lost. Keys are freed by force, holds pass their `max_hold`, and calls block.
    Interference,
    /// Nothing fails, and nobody sends heartbeats or polls. Only wake-ups move the waiters.
    NoHeartbeats,
    /// Nothing fails, and a batch never leaves all its queues. Only the rule that nested requests
    /// pass a queue can then prevent a deadlock. Each nested request has one key here, because an
    /// older nested batch that is in all its queues cannot be passed.
    NoSteppingBack,
    /// Nothing fails. Until all others have ended, readers and permit holders overlap without a
    /// gap, and writers that keep their key ask for it again at once.
    Streams,
    /// Nothing fails. Nested requests take keys in any order, and so deadlock. Each gives up in the end,
    /// because a cycle through several permits stays unseen.
    Deadlocks,
}

/// A safety rule that is taken out, to see the checker catch that.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sabotage {
    NoRestartRule,
    NoWriteBack,
    NoGrace,
    NoEvictionRule,
    /// A primary does not tell that it was a replica.
    NoPromotions,
    NoEndorsement,
    /// An old primary may grant for as long as the new one is in its grace.
    GrantsUntilTheGraceEnds,
    NoHandover,
    NoIssuers,
}

struct World {
    rng: fastrand::Rng,
    run: Run,
    has_faults: bool,
    keys: u8,
    slots: u8,
    /// How far the clock of a cluster's second primary is ahead of the first's.
    cluster_skew: Duration,
    started: Instant,
    now: Instant,
    steps: BTreeMap<(Instant, u64), Step>,
    steps_planned: u64,
    quorum: Quorum,
    servers: Vec<Server>,
    /// Whether an old primary may outlive a failover, as it does with Sentinels.
    has_failovers: bool,
    aftermath: Aftermath,
    generations: [Generations; NODES],
    sabotage: Option<Sabotage>,
    identities: Vec<Arc<Identity>>,
    /// Each node's engine, or `None` after it has crashed.
    engines: Vec<Option<Engine>>,
    /// In quarters, how much of the work is not plain exclusive batches.
    mixing: u32,
    /// In quarters, how many requests have a `keep`.
    keeping: u32,
    requests_made: u64,
    requests: Requests,
    cycles: Cycles,
    /// The lowest key that each request's descendants may take.
    floors: BTreeMap<Id, u8>,
    streams: BTreeMap<Id, u8>,
    /// Guards that have ended and are yet to hear the result, with the keys, their modes and their
    /// new owner if they detached.
    releasing: BTreeMap<Id, Option<(Wants, String)>>,
}

impl Run {
    fn has_faults(self) -> bool {
        matches!(self, Self::Faults | Self::Restarts | Self::Minority | Self::Interference)
    }
}

impl World {
    fn new(seed: u64, run: Run, size: usize, sabotage: Option<Sabotage>) -> Self {
        let has_faults = run.has_faults();
        let real = Lifetimes { bid: BID_TTL * [1, 10][seed as usize / 4 % 2], ..Lifetimes::REAL };
        let lasting = Lifetimes { row: NEVER, heartbeat: NEVER, ..real };
        let lifetimes = if run == Run::NoHeartbeats { lasting } else { real };
        let (mut rng, up_since) = (fastrand::Rng::with_seed(seed), Instant::now());
        // Some runs begin with every server too young to be trusted.
        let now = up_since
            + if !matches!(run, Run::Minority | Run::Interference) && size > 1 && seed % 7 == 6 {
                MS
            } else {
                LEASE
            };
        let slots = if size > 1 { 1 } else { [1, 1, 2, 5][rng.usize(..4)] };
        let is_skewed = has_faults && size > 1;
        let mut skew = || if is_skewed { LEASE * rng.u32(..90) / 100 } else { Duration::ZERO };
        let skews = Vec::from_iter((0..size).map(|_| skew()));
        let mut world = Self {
            quorum: Quorum::new(size),
            servers: Vec::new(),
            // No locker bids where there are Sentinels, so some runs have none.
            has_failovers: run == Run::Faults && size == 1 && seed % 3 != 2,
            aftermath: Aftermath::default(),
            generations: Default::default(),
            sabotage,
            keys: if rng.u8(..8) == 0 { 24 } else { 8 },
            slots,
            cluster_skew: if slots > 1 && !has_faults && rng.bool() {
                2000 * MS
            } else {
                Duration::ZERO
            },
            mixing: rng.u32(..4),
            keeping: if size > 1 { 0 } else { [0, 0, 2, 4][rng.usize(..4)] },
            rng,
            run,
            has_faults,
            started: now,
            now,
            steps: BTreeMap::new(),
            steps_planned: 0,
            identities: (0..NODES).map(|node| Arc::new(Identity::new([node as u8; 12]))).collect(),
            engines: Vec::new(),
            requests_made: 0,
            requests: Requests::default(),
            cycles: Cycles::default(),
            floors: BTreeMap::new(),
            streams: BTreeMap::new(),
            releasing: BTreeMap::new(),
        };
        for skew in skews {
            world.servers.push(Server::new(
                lifetimes,
                skew,
                up_since,
                world.recovery_for_each_node(),
            ));
        }
        (0..NODES).for_each(|node| world.add_engine(node));
        let spread = if has_faults { 3000 * MS } else { 60 * MS };
        for index in (0..24).take_while(|_| run == Run::Streams) {
            world.plan_within(MS, Step::Start(index % NODES, Occasion::Stream(index as u8 % 2)));
        }
        for index in (0..6).take_while(|_| run == Run::Streams) {
            world.plan_within(MS, Step::Start(index % NODES, Occasion::Stream(RATE_STREAM)));
        }
        for index in (0..2 * world.keeping as usize).take_while(|_| run == Run::Streams) {
            world.plan_within(MS, Step::Start(index % NODES, Occasion::Stream(HOT_KEY)));
        }
        for _ in 0..if matches!(run, Run::Streams | Run::Deadlocks) { 15 } else { 40 } {
            let node = world.rng.usize(..NODES);
            world.plan_within(spread, Step::Start(node, Occasion::Once));
        }
        for _ in (0..3).take_while(|_| seed % 3 == 2 && size == 1 && run != Run::Deadlocks) {
            world.plan_rush(spread);
        }
        for _ in (0..2).take_while(|_| seed % 4 == 1 && size == 1 && run != Run::Deadlocks) {
            world.plan_tries(spread);
        }
        world.plan_interference(spread);
        if matches!(run, Run::Faults | Run::Minority) {
            world.plan_troubles(spread);
        }
        if run == Run::Restarts || run == Run::Faults && size == 1 && !seed.is_multiple_of(4) {
            world.plan_upsets(spread);
        }
        if run == Run::Faults && world.rng.bool() {
            world.plan_within(spread, Step::Crash(0));
        }
        if run == Run::Faults && world.rng.bool() {
            world.plan_within(spread, Step::Outage(1));
        }
        world
    }

    fn add_engine(&mut self, node: usize) {
        let settings = Settings {
            identity: self.identities[node].clone(),
            dispatch: DispatchSettings {
                quorum: self.quorum,
                prefix: String::new(),
                window: [1, 3, 10, WINDOW][self.rng.usize(..4)],
                response_timeout: 500 * MS,
            },
            heartbeat_interval: if self.run == Run::NoHeartbeats {
                NEVER
            } else {
                HEARTBEAT_INTERVAL
            },
            store_time: SERVER_EPOCH + self.rng.u32(..20) * MS,
            manager: ManagerSettings {
                least_stay: if self.run == Run::NoSteppingBack {
                    NEVER
                } else {
                    HEARTBEAT_INTERVAL
                },
                backoff: if self.has_faults { Backoff::default() } else { Backoff::fixed(NEVER) },
                seed: self.rng.u64(..),
            },
        };
        self.engines.push(Some(Engine::new(settings, self.now)));
        // Some clusters never give their map.
        let has_map = self.slots > 1 && (self.rng.u8(..4) > 0 || !self.cluster_skew.is_zero());
        if has_map {
            self.tell(node, |engine| {
                engine.handle_signal(StoreId(0), Signal::Owners(two_owners()))
            });
            for server in [0, 8192].map(ServerId) {
                let micros =
                    (self.server_time(StoreId(0)) + self.skew_of(server)).as_micros() as u64;
                let clock = Signal::Clock { server, micros, round_trip: MS };
                self.tell(node, |engine| engine.handle_signal(StoreId(0), clock));
            }
        }
        if has_map && self.has_faults {
            let moved = (0..16384).map(|slot| ServerId(slot / 4096 % 2 * 8192)).collect();
            self.plan_within(3000 * MS, Step::Signal(node, StoreId(0), Signal::Owners(moved)));
        }
        for server in [0, 8192].into_iter().take(1 + usize::from(has_map)) {
            for member in self.quorum.members() {
                let listening = Signal::Listening(ServerId(server), true);
                self.plan_within(20 * MS, Step::Signal(node, member, listening));
            }
        }
    }

    fn plan_within(&mut self, span: Duration, step: Step) {
        let delay = span.mul_f64(self.rng.f64());
        self.plan_at(delay, step);
    }

    fn plan_at(&mut self, delay: Duration, step: Step) {
        self.steps_planned += 1;
        self.steps.insert((self.now + delay, self.steps_planned), step);
    }

    /// Gives an engine one input, and checks every invariant after it. `None` if it has crashed.
    fn tell<T>(&mut self, node: usize, input: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        let engine = self.engines[node].as_mut()?;
        engine.manager.advance(self.now);
        let value = input(engine);
        engine.manager.check();
        Some(value)
    }

    fn run(mut self) -> Tally {
        let limit = if self.run == Run::Streams { STREAMS_LIMIT } else { TIME_LIMIT };
        let have_ended =
            |world: &Self| world.requests.live.is_empty() && world.releasing.is_empty();
        loop {
            let deadlines = self.engines.iter().flatten().filter_map(|it| it.manager.deadline());
            let Some(next) = deadlines.chain(self.steps.keys().next().map(|(at, _)| *at)).min()
            else {
                break;
            };
            // Time always moves, or a timer that keeps firing would hang the test.
            self.now = next.max(self.now + Duration::from_micros(1));
            if self.now - self.started > limit && self.steps.is_empty() && have_ended(&self) {
                break;
            }
            assert!(self.now - self.started < limit, "these never ended: {}", self.requests);
            while let Some(step) = self.steps.first_entry().filter(|step| step.key().0 <= self.now)
            {
                let step = step.remove();
                self.take(step);
                self.collect_outputs();
            }
            for node in 0..NODES {
                // Like the driver, this polls only if the engine says that it has calls. So work
                // that is not announced hangs the run.
                let deadline = self.engines[node].as_ref().and_then(|it| it.manager.deadline());
                if deadline.is_some_and(|at| at <= self.now) {
                    self.tell(node, |_| ());
                }
                self.collect_outputs();
                while self.engines[node].as_ref().is_some_and(Engine::has_calls) {
                    let calls = self.tell(node, Engine::poll_calls).unwrap();
                    calls.into_iter().for_each(|sent| self.send(node, sent));
                }
            }
            self.check_holders_own_their_keys();
            self.check_doomed_holds();
            if self.run == Run::Deadlocks {
                self.cycles.update(&self.requests, self.now);
            }
        }
        for engine in self.engines.iter_mut().flatten() {
            engine.manager.promotions().for_each(|stage| self.requests.count(stage));
            engine.manager.close();
            assert!(engine.manager.is_finished() && engine.manager.poll_output().is_none());
        }
        assert!(have_ended(&self), "a caller never heard: {}", self.requests);
        // After a fault a stray acquire or an unused ticket can leave a key, but only for its TTL.
        let stray = if self.has_faults { DETACHED_TTL } else { rates::WINDOW };
        if !self.has_faults {
            self.requests.check_nothing_is_spent_in_vain();
        }
        for (member, server) in self.quorum.members().zip(&self.servers) {
            let left = server.store.scan("", 1, self.server_time(member) + stray);
            assert!(left.is_empty(), "a key was left");
        }
        self.requests.tally
    }

    fn take(&mut self, step: Step) {
        match step {
            _ if self.stands_still(&step) => self.plan_at(20 * MS, step),
            Step::Interfere(node, kind) => self.interfere(node, kind),
            Step::Start(node, occasion) => self.start(node, occasion),
            Step::Finish(id, part) => self.finish(id, part),
            Step::Cancel(id) => self.end(id, None),
            Step::Serve(node, sent, incarnation) => self.serve(node, sent, incarnation),
            Step::ServeCopy(node, call, (member, route), incarnation) => {
                self.run_call(node, &call, (member, incarnation), route);
            }
            Step::Reply(node, sent, reply) => {
                _ = self.tell(node, |it| it.handle_reply(sent, reply))
            }
            Step::Signal(node, member, signal) => {
                _ = self.tell(node, |it| it.handle_signal(member, signal))
            }
            Step::Crash(node) => {
                self.engines[node] = None;
                self.requests.live.retain(|id, _| id.0 != node);
                self.releasing.retain(|id, _| id.0 != node);
            }
            Step::Outage(node) => {
                let until = self.now + 2000 * MS;
                self.servers.iter_mut().for_each(|server| server.cut_off_until[node] = until);
            }
            Step::Upset(upset) => self.upset(upset),
            Step::Trouble(member, trouble) => self.suffer(member, trouble),
        }
    }
}
