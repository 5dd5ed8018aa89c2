//! One process of the chaos run. It locks and records until it is killed, and makes load on order.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use batchlock::{ErrorKind, Guard, Locker, Permit, Request};
use fastrand::Rng;
use redis::{AsyncCommands, AsyncConnectionConfig, Script, aio::MultiplexedConnection};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use crate::LEASE;
use crate::history::{Grant, Key, Mode, Time, now};

const TASKS: u64 = 6;
/// The lease of the keys that only a burst or its bystander takes.
const LEASE_UNDER_LOAD: Duration = Duration::from_secs(2);
pub const KEYS: usize = 40;
/// Two offices, and a shared key and a permit that their holders take too.
pub const LEADERS_KEYS: [&str; 4] = ["leader:0", "leader:1", "council", "seats"];
pub const HOT_KEY: &str = "hot";
const RUSH_EVERY: Time = 100_000;
const CROWDED_KEYS: usize = 6;
const KEEP: Duration = Duration::from_millis(20);
/// The most by which a kept key's fence, as a time, is before the request that gets it.
const KEPT_AGE: Time = KEEP.as_micros() as Time + 1000;

/// Names in the ledger: a list that all workers draw on, and counts of what they did.
const TICKETS: &str = "tickets";
const PICKS: &str = "picks";
const SPLITS: &str = "splits";
const RESUMES: &str = "resumes";
const KEPT: &str = "kept";
const DOWNGRADES: &str = "downgrades";
/// The holds of the Python worker.
pub const PYTHON: &str = "python";
pub const COUNTS: [&str; 5] = [PICKS, SPLITS, RESUMES, KEPT, DOWNGRADES];

/// Marks a shared key in the list of tickets.
const SHARED: &str = "shared=";

/// A store that takes a write only if it has seen no higher fence for any of its keys.
pub const FENCED_WRITE: &str = "
    for index, key in ipairs(KEYS) do
        if tonumber(redis.call('GET', key) or 0) > tonumber(ARGV[index]) then return 0 end
    end
    for index, key in ipairs(KEYS) do redis.call('SET', key, ARGV[index]) end
    return 1";
static WRITE: LazyLock<Script> = LazyLock::new(|| Script::new(FENCED_WRITE));

#[tokio::main(flavor = "current_thread")]
pub async fn run(seed: u64, url: &str, ledger: &str, folder: &str) -> Result<()> {
    let patient =
        AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    let ledger =
        redis::Client::open(ledger)?.get_multiplexed_async_connection_with_config(&patient).await?;
    let history = Arc::new(File::create_new(Path::new(folder).join(seed.to_string()))?);
    let is_quorum = url.contains(' ');
    let locker = connect(url)?;
    let mut first = Task { locker, is_quorum, ledger, history, rng: Rng::with_seed(seed) };
    let mut tasks = JoinSet::from_iter((0..TASKS).map(|_| first.sibling().run()));
    tasks.spawn(first.sibling().lead());
    (0..2).for_each(|_| _ = tasks.spawn(first.sibling().rush()));
    tasks.spawn(first.sibling().join_rings());
    if !is_quorum {
        (0..3).for_each(|_| _ = tasks.spawn(first.sibling().try_the_rate()));
        tasks.spawn(first.sibling().wait_for_the_rate());
    }
    tasks.spawn(first.obey(url.to_owned()));
    tasks.join_next().await.transpose()?.unwrap_or(Ok(()))
}

/// A quorum's URLs are separated by spaces.
pub fn connect(url: &str) -> batchlock::Result<Locker> {
    let builder =
        Locker::builder().lease(LEASE).grace(LEASE).wait(3 * LEASE).response_timeout(2 * LEASE);
    match url.contains(' ') {
        true => builder.connect_quorum_lazy(url.split(' ')),
        false => builder.connect_lazy(url),
    }
}

/// What was chosen for a random request, apart from its keys.
#[derive(Default)]
struct Choices {
    /// The mode of each key that is not exclusive.
    modes: HashMap<String, Mode>,
    /// The count that its grant adds to.
    origin: Option<&'static str>,
}

fn random_mode(key: usize, dice: &mut Rng) -> Mode {
    let is_shared = key.is_multiple_of(2) != (dice.u8(..20) == 0);
    let limit = dice.u32(1..6);
    let weight = if dice.bool() { 1 } else { dice.u32(1..=limit) };
    if is_shared { Mode::Shared } else { Mode::Permit { limit, weight } }
}

fn add(request: Request, key: usize, mode: Mode) -> Request {
    match mode {
        Mode::Permit { limit, weight } => request.permits(Permit::new(key, limit).weight(weight)),
        _ => request.shared([key]),
    }
}

#[derive(Clone)]
pub struct Task {
    pub locker: Locker,
    is_quorum: bool,
    pub ledger: MultiplexedConnection,
    history: Arc<File>,
    pub rng: Rng,
}

impl Task {
    fn sibling(&mut self) -> Self {
        Self { rng: self.rng.fork(), ..self.clone() }
    }

    async fn run(mut self) -> Result<()> {
        loop {
            let (batch, keeps) = (self.rng.u64(..), self.rng.u8(..5) == 0 && !self.is_quorum);
            let mut last_fence = None;
            for _ in 0..if keeps { 6 } else { 1 } {
                let fence = self.take_turn(Rng::with_seed(batch), keeps).await?;
                let was_kept = last_fence.zip(fence).is_some_and(|(last, it)| it == last + 1);
                self.count(was_kept.then_some(KEPT)).await?;
                last_fence = fence;
            }
        }
    }

    /// Holds keys nearly all the time, so that every fault meets a long hold, and a rival for it.
    async fn lead(mut self) -> Result<()> {
        loop {
            let [offices @ .., council, seats] = LEADERS_KEYS;
            let (asked, office) = (now(), offices[self.rng.usize(..offices.len())]);
            let (mut request, mut modes) = (self.locker.lock([office]), HashMap::new());
            if !self.is_quorum {
                request = request.shared([council]).permit(seats, 2);
                modes.extend([
                    (council.into(), Mode::Shared),
                    (seats.into(), Mode::Permit { limit: 2, weight: 1 }),
                ]);
            }
            match request.await {
                Ok(guard) => {
                    self.hold(&guard, &modes, Grant { asked, ..Grant::default() }, 60).await?
                }
                Err(_) => tokio::time::sleep(LEASE / 12).await,
            }
        }
    }

    /// Takes one key a few times, at the moments when every other worker does. So the lockers hand it
    /// to each other in their releases.
    async fn rush(mut self) -> Result<()> {
        loop {
            tokio::time::sleep(Duration::from_micros(RUSH_EVERY - now() % RUSH_EVERY)).await;
            for _ in 0..4 {
                let asked = now();
                let Ok(guard) = self.locker.lock([HOT_KEY]).await else { break };
                self.hold(&guard, &HashMap::new(), Grant { asked, ..Grant::default() }, 0).await?;
            }
        }
    }

    /// Asks for the batch that `dice` choose, holds it, and returns its first fence.
    async fn take_turn(&mut self, dice: Rng, keeps: bool) -> Result<Option<u64>> {
        let (request, choices) = self.random_request(dice).await?;
        let request = request.keep(if keeps { KEEP } else { Duration::ZERO });
        let patience = if self.rng.u8(..20) == 0 { Duration::ZERO } else { Duration::MAX };
        // Now and then a hold is long enough to need renewing, and to be caught by a fault.
        let steps = if self.rng.u16(..400) == 0 { self.rng.u32(..20) } else { 0 };
        let asked = now() - if keeps { KEPT_AGE } else { 0 };
        let Ok(Ok(guard)) = tokio::time::timeout(patience, request).await else { return Ok(None) };
        let fence = guard.fences().next().map(|(_, fence)| fence);
        self.count(choices.origin).await?;
        let is_split = self.rng.u8(..8) == 0;
        self.count(is_split.then_some(SPLITS)).await?;
        let siblings = match keeps && steps > 0 {
            // Its keys may be under the lease of any earlier batch.
            true => Vec::from_iter((0..KEYS).map(|key| key.to_string())),
            false => guard.keys().filter(|_| is_split).map(String::from).collect(),
        };
        for guard in if is_split { guard.split() } else { vec![guard] } {
            let grant = Grant { asked, siblings: siblings.clone(), ..Grant::default() };
            self.hold(&guard, &choices.modes, grant, steps).await?;
            match self.rng.u8(..12) {
                0 if !self.is_quorum => self.downgrade(guard, &choices.modes, steps).await?,
                _ => self.end(guard, &choices.modes).await?,
            }
        }
        Ok(fence)
    }

    async fn random_request(&mut self, mut dice: Rng) -> Result<(Request, Choices)> {
        let (size, kind) = ([1, 1, 1, 2, 2, 3, 5][dice.usize(..7)], dice.u8(..10));
        if self.is_quorum {
            return Ok((self.locker.lock(dice.choose_multiple(0..KEYS, size)), Choices::default()));
        }
        let of = |origin| Choices { origin: Some(origin), ..Choices::default() };
        if kind == 0 {
            return Ok((self.locker.lock_any(dice.choose_multiple(0..KEYS, 9), size), of(PICKS)));
        }
        if kind == 1
            && let Some(line) = self.ledger.lpop::<_, Option<String>>(TICKETS, None).await?
            && let [ticket, keys @ ..] = &line.split(' ').collect::<Vec<_>>()[..]
        {
            let shared = keys.iter().filter_map(|key| key.strip_prefix(SHARED));
            let exclusive = keys.iter().filter(|key| !key.starts_with(SHARED));
            let modes = shared.clone().map(|key| (key.to_owned(), Mode::Shared)).collect();
            let request = self.locker.lock(exclusive).shared(shared).resume(ticket);
            return Ok((request, Choices { modes, ..of(RESUMES) }));
        }
        let keys = dice.choose_multiple(0..KEYS, size);
        let (others, exclusive): (Vec<_>, _) = keys.into_iter().partition(|_| dice.bool());
        let (mut request, mut choices) = (self.locker.lock(&exclusive), Choices::default());
        // The other half crowd onto a few keys, or they would seldom meet.
        for key in BTreeSet::from_iter(others.into_iter().map(|key| key % CROWDED_KEYS)) {
            let mode = random_mode(key, &mut dice);
            request = add(request, key, mode);
            choices.modes.extend((!exclusive.contains(&key)).then(|| (key.to_string(), mode)));
        }
        Ok((request, choices))
    }

    /// Ends a guard, and goes on reading its exclusive keys. The reader counts from before the guard's end.
    async fn downgrade(
        &mut self,
        guard: Guard,
        modes: &HashMap<String, Mode>,
        steps: u32,
    ) -> Result<()> {
        let keys =
            Vec::from_iter(guard.keys().filter(|key| !modes.contains_key(*key)).map(String::from));
        let Ok(reader) = guard.lend(self.locker.lock_shared(&keys)).await else { return Ok(()) };
        let asked = now();
        self.count((guard.release().await.is_ok() && !keys.is_empty()).then_some(DOWNGRADES))
            .await?;
        // Until then, its keys may have been under the lease of any earlier batch.
        let siblings = Vec::from_iter((0..KEYS).map(|key| key.to_string()));
        let modes = keys.into_iter().map(|key| (key, Mode::Downgraded)).collect();
        self.hold(
            &reader,
            &modes,
            Grant { asked, from: asked, siblings, ..Grant::default() },
            steps,
        )
        .await
    }

    /// A guard that cannot be detached is released.
    async fn end(&mut self, guard: Guard, modes: &HashMap<String, Mode>) -> Result<()> {
        let mark = |key| if matches!(modes.get(key), Some(Mode::Shared)) { SHARED } else { "" };
        let keys = Vec::from_iter(guard.keys().map(|key| format!("{}{key}", mark(key)))).join(" ");
        match self.rng.u8(..30) {
            0 if !keys.is_empty() => {
                if let Ok(ticket) = guard.detach(LEASE / 4).await {
                    // Twice, so that two tasks race for it.
                    let line = format!("{ticket} {keys}");
                    self.ledger.lpush::<_, _, ()>(TICKETS, [&line, &line].as_slice()).await?;
                }
            }
            ..15 => drop(guard.release().await),
            _ => {}
        }
        Ok(())
    }

    pub async fn count(&mut self, name: Option<&str>) -> Result<()> {
        let Some(name) = name else { return Ok(()) };
        Ok(self.ledger.incr(name, 1).await?)
    }

    /// Carries out each line of input.
    async fn obey(mut self, url: String) -> Result<()> {
        let mut orders = BufReader::new(tokio::io::stdin()).lines();
        while let Some(order) = orders.next_line().await? {
            match order.split(' ').collect::<Vec<_>>()[..] {
                ["line", key, mode] => self.join_line(key, mode).await?,
                _ => self.make_load(&order, &url).await?,
            }
            println!("done");
        }
        Ok(())
    }

    /// Makes bursts or crowds, for longer than a bystander's lease.
    async fn make_load(&mut self, kind: &str, url: &str) -> Result<()> {
        let (asked, name) = (now(), self.rng.u64(..));
        let request = self.locker.lock([format!("bystander:{name}")]).lease(LEASE_UNDER_LOAD);
        let (bystander, from, began) = (request.await, now(), Instant::now());
        let mut grant = Grant { asked, from, until: from, ..Grant::default() };
        while began.elapsed() < LEASE_UNDER_LOAD {
            let mut load = if kind == "burst" { self.burst(name) } else { self.crowd(url)? };
            while let Some(result) = load.join_next().await {
                result??;
                bystander.iter().for_each(|guard| note_if_valid(guard, &mut grant));
            }
        }
        self.record(name, &grant)
    }

    /// Wide batches that conflict with nothing, and are many times what may be in flight.
    fn burst(&mut self, name: u64) -> JoinSet<Result<()>> {
        let batch = |index| {
            let (mut task, keys) =
                (self.sibling(), (0..1000).map(move |key| format!("{{{name}:{index}}}{key}")));
            async move {
                let asked = now();
                let Ok(guard) = task.locker.lock(keys).lease(LEASE_UNDER_LOAD).await else {
                    return Ok(());
                };
                let mut grant = Grant { asked, from: now(), until: now(), ..Grant::default() };
                grant.was_lost =
                    guard.release().await.is_err_and(|it| it.kind() == ErrorKind::Lost);
                let id = task.rng.u64(..);
                task.record(id, &grant)
            }
        };
        (0..100).map(batch).collect()
    }

    /// Hundreds of waiters from ten more lockers, on three of the keys that all use.
    fn crowd(&mut self, url: &str) -> Result<JoinSet<Result<()>>> {
        let lockers = (0..10).map(|_| connect(url)).collect::<Result<Vec<_>, _>>()?;
        let waiter = |index: usize| {
            let mut task =
                Self { locker: lockers[index % lockers.len()].clone(), ..self.sibling() };
            async move {
                let (asked, key, mode) = (now(), index % 3, random_mode(index % 3, &mut task.rng));
                let (request, modes) = match task.rng.bool() {
                    true => (task.locker.lock([key]), HashMap::new()),
                    false => (
                        add(task.locker.lock([""; 0]), key, mode),
                        [(key.to_string(), mode)].into(),
                    ),
                };
                let Ok(guard) = request.await else { return Ok(()) };
                task.hold(&guard, &modes, Grant { asked, ..Grant::default() }, 0).await
            }
        };
        Ok((0..300).map(waiter).collect())
    }

    /// Records a hold, which began now unless its `grant` says when.
    async fn hold(
        &mut self,
        guard: &Guard,
        modes: &HashMap<String, Mode>,
        grant: Grant,
        steps: u32,
    ) -> Result<()> {
        let (id, until) = (self.rng.u64(..), now());
        let from = if grant.from == 0 { until } else { grant.from };
        if guard.is_lost() {
            return Ok(());
        }
        let key = |(name, fence): (&str, _)| Key {
            name: name.into(),
            fence,
            mode: modes.get(name).copied().unwrap_or(Mode::Exclusive),
        };
        let mut grant = Grant { from, until, keys: guard.fences().map(key).collect(), ..grant };
        self.record(id, &grant)?;
        for _ in 0..steps {
            tokio::time::sleep(LEASE / 12).await;
            note_if_valid(guard, &mut grant);
            self.record(id, &grant)?;
        }
        // It writes even when lost, as code that does not check would.
        let mut invocation = WRITE.prepare_invoke();
        for key in grant.keys.iter().filter(|key| key.mode == Mode::Exclusive) {
            invocation.key(&key.name).arg(key.fence);
        }
        grant.was_fenced_off = !invocation.invoke_async::<bool>(&mut self.ledger).await?;
        note_if_valid(guard, &mut grant);
        self.record(id, &grant)
    }

    pub fn record(&self, id: u64, grant: &Grant) -> Result<()> {
        Ok((&*self.history).write_all(grant.to_line(id).as_bytes())?)
    }
}

/// The time is read first, so a freeze in between can only shorten the recorded lease.
fn note_if_valid(guard: &Guard, grant: &mut Grant) {
    let time = now();
    grant.was_lost = guard.is_lost();
    if !grant.was_lost {
        grant.until = time;
    }
}
