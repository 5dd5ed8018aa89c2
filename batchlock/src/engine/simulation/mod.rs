//! Several real engines against the memory store, on a simulated network and clock.

mod bodies;
mod checker;
mod cycles;
mod network;
mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::checker::{Id, Requests, Tally};
use self::cycles::Cycles;
use self::workload::{HOT_KEY, Origin};
use super::testing::two_owners;
use super::{BEAT, Engine, SentCall, Settings, WINDOW};
use crate::Backoff;
use crate::input::keys::Key;
use crate::store::memory::{Lifetimes, Memory};
use crate::store::record::Identity;
use crate::store::{Call, Fault, Reply, Route, ServerId, Signal};

const MS: Duration = Duration::from_millis(1);
/// For a timer that is off. A run that needs one takes too long, and fails.
const NEVER: Duration = Duration::from_secs(1_000_000);
const TIME_LIMIT: Duration = Duration::from_secs(3600);
/// Whoever has not had its turn by then is starving.
const STREAMS_LIMIT: Duration = Duration::from_secs(20);
const SERVER_EPOCH: Duration = Duration::from_secs(1_800_000_000);
const NODES: usize = 3;

enum Step {
    Start(usize, Origin),
    /// The body has done its own work, or that on one key if it was split.
    Finish(Id, Option<Key>),
    Cancel(Id),
    /// A call reaches the server.
    Serve(usize, SentCall),
    /// A copy of a call reaches the server, and nobody hears its reply.
    ServeCopy(usize, Call, Route),
    Reply(usize, SentCall, Result<Reply, Fault>),
    Signal(usize, Signal),
    Crash(usize),
    /// A node cannot reach the server for several response timeouts.
    Outage(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Run {
    Faults,
    /// Nothing fails, and nobody beats or polls. Only wake-ups move the waiters.
    NoBeats,
    /// Nothing fails, and a batch never leaves all its queues. Only nested requests' passing them
    /// can keep it from deadlock. They have one key each here: an older nested batch in all its
    /// queues cannot be passed, and must step back.
    NoSteppingBack,
    /// Nothing fails. Until all others have ended, readers and permit holders overlap without a gap,
    /// and writers that keep their key ask for it again at once.
    Streams,
    /// Nothing fails. Nested requests take keys in any order, and give up after a while.
    Deadlocks,
}

struct World {
    rng: fastrand::Rng,
    run: Run,
    has_faults: bool,
    slots: u8,
    started: Instant,
    now: Instant,
    steps: BTreeMap<(Instant, u64), Step>,
    steps_planned: u64,
    store: Memory,
    identities: Vec<Arc<Identity>>,
    /// `None` after a crash.
    engines: Vec<Option<Engine>>,
    cut_off_until: [Instant; NODES],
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
    /// Guards that have ended and are yet to hear the result, with what follows if they detached.
    releasing: BTreeMap<Id, Option<Origin>>,
}

impl World {
    fn new(seed: u64, run: Run) -> Self {
        let has_faults = run == Run::Faults;
        let lasting = Lifetimes { row: NEVER, heartbeat: NEVER };
        let (mut rng, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut world = Self {
            slots: [1, 1, 2, 5][rng.usize(..4)],
            mixing: rng.u32(..4),
            keeping: [0, 0, 2, 4][rng.usize(..4)],
            rng,
            run,
            has_faults,
            started: now,
            now,
            steps: BTreeMap::new(),
            steps_planned: 0,
            store: Memory::new(if run == Run::NoBeats { lasting } else { Lifetimes::REAL }),
            identities: (0..NODES).map(|node| Arc::new(Identity::new([node as u8; 12]))).collect(),
            engines: Vec::new(),
            cut_off_until: [now; NODES],
            requests_made: 0,
            requests: Requests::default(),
            cycles: Cycles::default(),
            floors: BTreeMap::new(),
            streams: BTreeMap::new(),
            releasing: BTreeMap::new(),
        };
        (0..NODES).for_each(|node| world.add_engine(node));
        let spread = if has_faults { 3000 * MS } else { 60 * MS };
        for index in (0..24).take_while(|_| run == Run::Streams) {
            world.plan_within(MS, Step::Start(index % NODES, Origin::Stream(index as u8 % 2)));
        }
        for index in (0..2 * world.keeping as usize).take_while(|_| run == Run::Streams) {
            world.plan_within(MS, Step::Start(index % NODES, Origin::Stream(HOT_KEY)));
        }
        for _ in 0..if matches!(run, Run::Streams | Run::Deadlocks) { 15 } else { 40 } {
            // Only one locker's cycles can be found.
            let node = world.rng.usize(..if run == Run::Deadlocks { 2 } else { NODES });
            world.plan_within(spread, Step::Start(node, Origin::Once));
        }
        if has_faults && world.rng.bool() {
            world.plan_within(spread, Step::Crash(0));
        }
        if has_faults && world.rng.bool() {
            world.plan_within(spread, Step::Outage(1));
        }
        world
    }

    fn add_engine(&mut self, node: usize) {
        let settings = Settings {
            identity: self.identities[node].clone(),
            prefix: String::new(),
            response_timeout: 500 * MS,
            window: [1, 3, 10, WINDOW][self.rng.usize(..4)],
            beat: if self.run == Run::NoBeats { NEVER } else { BEAT },
            least_stay: if self.run == Run::NoSteppingBack { NEVER } else { BEAT },
            backoff: if self.has_faults { Backoff::default() } else { Backoff::fixed(NEVER) },
            server_time: SERVER_EPOCH + self.rng.u32(..20) * MS,
            seed: self.rng.u64(..),
        };
        self.engines.push(Some(Engine::new(settings, self.now)));
        // Some clusters never give their map.
        let has_map = self.slots > 1 && self.rng.u8(..4) > 0;
        if has_map {
            self.tell(node, |engine| engine.handle_signal(Signal::Owners(two_owners())));
        }
        if has_map && self.has_faults {
            let moved = (0..16384).map(|slot| ServerId(slot / 4096 % 2 * 8192)).collect();
            self.plan_within(3000 * MS, Step::Signal(node, Signal::Owners(moved)));
        }
        for server in [0, 8192].into_iter().take(1 + usize::from(has_map)) {
            self.plan_within(
                20 * MS,
                Step::Signal(node, Signal::Listening(ServerId(server), true)),
            );
        }
    }

    fn plan_within(&mut self, span: Duration, step: Step) {
        self.steps_planned += 1;
        self.steps.insert((self.now + span.mul_f64(self.rng.f64()), self.steps_planned), step);
    }

    /// Gives an engine one input, and checks every invariant after it. `None` if it has crashed.
    fn tell<T>(&mut self, node: usize, input: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        let engine = self.engines[node].as_mut()?;
        engine.advance(self.now);
        let value = input(engine);
        engine.check();
        Some(value)
    }

    fn run(mut self) -> Tally {
        let limit = if self.run == Run::Streams { STREAMS_LIMIT } else { TIME_LIMIT };
        let have_ended =
            |world: &Self| world.requests.live.is_empty() && world.releasing.is_empty();
        loop {
            let deadlines = self.engines.iter().flatten().filter_map(Engine::deadline);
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
                self.tell(node, |_| ());
                self.collect_outputs();
                // As the driver does, so that work which is not announced hangs the run.
                while self.engines[node].as_ref().is_some_and(Engine::has_calls) {
                    let calls = self.tell(node, Engine::poll_calls).unwrap();
                    calls.into_iter().for_each(|sent| self.send(node, sent));
                }
            }
            self.check_holders_own_their_keys();
            if self.run == Run::Deadlocks {
                self.cycles.update(&self.requests, self.now);
            }
        }
        for engine in self.engines.iter_mut().flatten() {
            engine.close();
            assert!(engine.is_finished() && engine.poll_output().is_none());
        }
        assert!(have_ended(&self), "a caller never heard: {}", self.requests);
        // After a fault a stray acquire can leave a key, but only for one lease.
        let grace = if self.has_faults { workload::LEASE } else { Duration::ZERO };
        assert!(self.store.scan("", 1, self.server_time() + grace).is_empty(), "a key was left");
        self.requests.tally
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Start(node, origin) => self.start(node, origin),
            Step::Finish(id, part) => self.finish(id, part),
            Step::Cancel(id) => self.end(id, None),
            Step::Serve(node, sent) => self.serve(node, sent),
            Step::ServeCopy(node, call, route) => drop(self.run_call(node, &call, route)),
            Step::Reply(node, sent, reply) => {
                _ = self.tell(node, |it| it.handle_reply(sent, reply))
            }
            Step::Signal(node, signal) => _ = self.tell(node, |it| it.handle_signal(signal)),
            Step::Crash(node) => {
                self.engines[node] = None;
                self.requests.live.retain(|id, _| id.0 != node);
                self.releasing.retain(|id, _| id.0 != node);
            }
            Step::Outage(node) => self.cut_off_until[node] = self.now + 2000 * MS,
        }
    }

    fn server_time(&self) -> Duration {
        SERVER_EPOCH + (self.now - self.started)
    }
}

/// Runs so many seeds, and returns how often each thing happened in them.
fn simulate(run: Run, seeds: u64) -> Tally {
    let (mut total, mut runs) = (Tally::new(), 0);
    for seed in testkit::seeds(seeds) {
        let tally = World::new(seed.0, run).run();
        assert!(run == Run::Faults || !tally.contains_key("a failure"));
        tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
        runs += 1;
    }
    let company = ["a borrower", "a second reader here", "a reader elsewhere", "a second permit"];
    let workers = ["a pick", "a split key", "a resume", "a stale ticket"];
    let passing = (run == Run::Streams).then_some("a waiter passed");
    let kept = ["a kept key", "a kept read"].into_iter().chain(passing);
    let cycles =
        ["a deadlock warning", "a wait that ended in a cycle", "a wait that ended in none"];
    let own = if run == Run::Deadlocks { Vec::from(cycles) } else { kept.collect() };
    let missed =
        company.into_iter().chain(workers).chain(own).find(|what| !total.contains_key(what));
    assert!(runs < seeds || missed.is_none(), "no run had {missed:?}");
    total
}

#[test]
fn locks_are_safe_and_every_request_ends_under_faults() {
    let total = simulate(Run::Faults, 300);
    assert!(total.get("a grant") > total.get("a failure"), "{total:?} tests too little");
}

#[test]
fn without_faults_no_beat_or_poll_is_needed_to_grant_everything() {
    simulate(Run::NoBeats, 300);
}

#[test]
fn nested_requests_never_deadlock_with_a_batch_in_all_its_queues() {
    simulate(Run::NoSteppingBack, 100);
}

#[test]
fn only_a_wait_that_is_in_a_cycle_is_reported_as_a_deadlock() {
    println!("{:#?}", simulate(Run::Deadlocks, 200));
}

#[test]
fn nobody_starves_among_endless_readers_permit_holders_and_keepers() {
    simulate(Run::Streams, 60);
}
