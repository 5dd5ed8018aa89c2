//! Several real engines against the memory store, on a simulated network and clock.

mod network;
mod workload;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::workload::Requests;
use super::{Engine, Flight, Id, Input, REFRESH, Settings};
use crate::Backoff;
use crate::store::memory::{Memory, PLACE_TTL};
use crate::store::record::Identity;
use crate::store::{Call, Event};

const MS: Duration = Duration::from_millis(1);
/// Stands for a timer that is off. A run that needs one takes too long, and fails.
const NEVER: Duration = Duration::from_secs(1_000_000);
const TIME_LIMIT: Duration = Duration::from_secs(3600);
const SERVER_EPOCH: Duration = Duration::from_secs(1_800_000_000);
const NODES: usize = 3;

enum Step {
    Start {
        node: usize,
        parent: Option<Id>,
    },
    /// The body has done its own work.
    Finish(Id),
    Cancel(Id),
    /// A call reaches the server. A stray copy has no flight to land.
    Serve {
        node: usize,
        call: Call,
        flight: Option<Flight>,
    },
    Deliver(usize, Input),
    Crash(usize),
}

struct World {
    rng: fastrand::Rng,
    has_faults: bool,
    slots: u16,
    started: Instant,
    now: Instant,
    steps: BTreeMap<(Instant, u64), Step>,
    steps_planned: u64,
    store: Memory,
    identities: Vec<Arc<Identity>>,
    /// `None` after a crash.
    engines: Vec<Option<Engine>>,
    requests: Requests,
}

impl World {
    fn new(seed: u64, has_faults: bool) -> Self {
        let (mut rng, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut world = Self {
            slots: [1, 1, 2, 5][rng.usize(..4)],
            rng,
            has_faults,
            started: now,
            now,
            steps: BTreeMap::new(),
            steps_planned: 0,
            store: Memory::new(if has_faults { PLACE_TTL } else { NEVER }),
            identities: (0..NODES).map(|node| Arc::new(Identity::new([node as u8; 12]))).collect(),
            engines: Vec::new(),
            requests: Requests::default(),
        };
        (0..NODES).for_each(|node| world.add_engine(node));
        let spread = if has_faults { 3000 * MS } else { 60 * MS };
        for _ in 0..40 {
            let node = world.rng.usize(..NODES);
            world.plan_within(spread, Step::Start { node, parent: None });
        }
        if has_faults && world.rng.bool() {
            world.plan_within(spread, Step::Crash(0));
        }
        world
    }

    fn add_engine(&mut self, node: usize) {
        let settings = Settings {
            identity: self.identities[node].clone(),
            response_timeout: 500 * MS,
            refresh: if self.has_faults { REFRESH } else { NEVER },
            backoff: if self.has_faults { Backoff::default() } else { Backoff::fixed(NEVER) },
            stats: Arc::default(),
        };
        let slots = self.slots;
        let slot_of = Box::new(move |key: &str| u16::from(key.as_bytes()[0]) % slots);
        let own_clock = SERVER_EPOCH + self.rng.u32(..20) * MS;
        self.engines.push(Some(Engine::new(
            settings,
            slot_of,
            self.now,
            own_clock,
            self.rng.u64(..),
        )));
        self.plan_within(20 * MS, Step::Deliver(node, Input::Event(Event::Listening(true))));
    }

    fn plan_within(&mut self, span: Duration, step: Step) {
        self.steps_planned += 1;
        self.steps.insert((self.now + span.mul_f64(self.rng.f64()), self.steps_planned), step);
    }

    fn tell(&mut self, node: usize, input: Input) {
        if let Some(engine) = &mut self.engines[node] {
            engine.handle(self.now, input);
        }
    }

    fn run(mut self) -> Requests {
        loop {
            let deadlines = self.engines.iter().flatten().filter_map(Engine::deadline);
            let Some(next) = deadlines.chain(self.steps.keys().next().map(|(at, _)| *at)).min()
            else {
                break;
            };
            // Time always moves, or a timer that keeps firing would hang the test.
            self.now = next.max(self.now + Duration::from_micros(1));
            assert!(self.now - self.started < TIME_LIMIT, "a request never ended");
            while let Some(step) = self.steps.first_entry().filter(|step| step.key().0 <= self.now)
            {
                let step = step.remove();
                self.take(step);
            }
            for node in 0..NODES {
                let flights = self.engines[node].as_mut().map(|engine| engine.poll(self.now));
                flights.into_iter().flatten().for_each(|flight| self.send(node, flight));
            }
            self.collect_answers();
            self.check_holders_own_their_keys();
        }
        assert!(
            self.engines.iter().flatten().all(|engine| engine.is_idle() && engine.table.is_empty())
        );
        // After a fault a stray acquire can leave a key, but only for one lease.
        let grace = if self.has_faults { workload::LEASE } else { Duration::ZERO };
        assert!(self.store.scan("", 1, self.server_time() + grace).is_empty(), "a key was left");
        self.requests
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Start { node, parent } => self.start(node, parent),
            Step::Finish(id) => self.finish(id),
            Step::Cancel(id) => self.end(id),
            Step::Serve { node, call, flight } => self.serve(node, &call, flight),
            Step::Deliver(node, input) => self.tell(node, input),
            Step::Crash(node) => self.engines[node] = None,
        }
    }

    fn server_time(&self) -> Duration {
        SERVER_EPOCH + (self.now - self.started)
    }
}

#[test]
fn locks_are_safe_and_every_request_ends_under_faults() {
    let (mut granted, mut failed) = (0, 0);
    for seed in testkit::seeds(300) {
        let requests = World::new(seed.0, true).run();
        granted += requests.granted;
        failed += requests.failed;
    }
    assert!(granted > failed, "{granted} grants and {failed} failures test too little");
}

#[test]
fn without_faults_no_timer_is_needed_to_grant_everything() {
    for seed in testkit::seeds(300) {
        let requests = World::new(seed.0, false).run();
        assert!(requests.granted > 0 && requests.failed == 0);
    }
}
