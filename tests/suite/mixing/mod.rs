//! Random trees of calls that mix every feature, from two lockers. No two unrelated bodies may have a
//! key, no lock may be lost without a cause, and no key may be left.

mod judge;

use std::collections::BTreeMap;
use std::sync::Arc;

use batchlock::{Error, ErrorKind, Guard, Held, Locker, Mode, OnLost, Request, Result};
use fastrand::Rng;
use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use testkit::{Cluster, PATIENCE, Quorum, Server, soon};

use self::judge::{Judge, PERMITS, Path, is_evictable, unrelated};
use crate::support::*;

const ROOTS: u64 = 8;
const DEPTH: usize = 3;

const ANYWHERE: &[&str] = &[
    "a borrower",
    "a body",
    "a guard",
    "a split",
    "a blocking call",
    "a busy key",
    "a loss",
    "a cancellation",
    "an eviction",
];
const WITH_ONE_MEMBER: &[&str] = &["company", "a pick", "a resume", "a marker", "an upgrade"];

struct Game {
    judge: Arc<Judge>,
    lockers: [Locker; 2],
    is_quorum: bool,
}

/// One call, and where it stands in its tree.
struct Call<'a> {
    game: &'a Game,
    locker: &'a Locker,
    path: Path,
    /// It, or a body around it, has a `max_hold` or a key that may be evicted.
    may_be_lost: bool,
    modes: BTreeMap<String, Mode>,
}

impl Game {
    async fn play(&self, seed: u64) {
        let tree = async |root: u64| {
            let (locker, modes) = (&self.lockers[root as usize % 2], BTreeMap::new());
            let top = Call { game: self, locker, path: vec![], may_be_lost: false, modes };
            for round in 0..2 {
                top.child((seed * ROOTS + root) * 2 + round).await;
            }
        };
        tokio::join!(join_all((0..ROOTS).map(tree)), self.operate(Rng::with_seed(seed)));
    }

    async fn operate(&self, mut rng: Rng) {
        for _ in 0..6 {
            tokio::time::sleep(rng.u32(..4) * MS).await;
            let (locker, key) = (&self.lockers[rng.usize(..2)], format!("{}", rng.u8(..6)));
            locker.holders([&key]).await.and(locker.waiters(&key).await).unwrap();
            if locker.force_release(["evictable"]).await.unwrap() > 0 {
                self.judge.note("an eviction");
            }
            if !self.is_quorum && locker.try_set(key, "marker", 2 * MS).await.unwrap() {
                self.judge.note("a marker");
            }
        }
    }
}

impl Call<'_> {
    fn child(&self, seed: u64) -> LocalBoxFuture<'_, ()> {
        Box::pin(async move {
            let (mut rng, path) = (Rng::with_seed(seed), [&self.path[..], &[seed]].concat());
            let mut call = Call { path, modes: BTreeMap::new(), ..*self };
            let request = call.request(&mut rng);
            let style = rng.u8(..10);
            // A `detach` that is cancelled leaves its keys locked, as it should.
            let result = if style == 0 && self.path.is_empty() && !self.game.is_quorum {
                Ok(call.detach_and_resume(request, rng).await)
            } else {
                let patience = if rng.u8(..5) == 0 { rng.u32(..4) * MS } else { 2 * PATIENCE };
                tokio::time::timeout(patience, call.run(style, request, rng)).await
            };
            match result {
                Ok(Ok(())) => {}
                Ok(Err(error)) => call.judge_error(&error),
                Err(_) => self.game.judge.note("a cancellation"),
            }
        })
    }

    fn request(&mut self, rng: &mut Rng) -> Request {
        let (size, has_every_feature) = (rng.usize(1..4), !self.game.is_quorum);
        let mut keys = Vec::from_iter(rng.choose_multiple(0..6, size).iter().map(u8::to_string));
        keys.extend((0..30 * u8::from(rng.u8(..10) == 0)).map(|number| format!("wide:{number}")));
        keys.extend((rng.u8(..6) == 0).then(|| "evictable".into()));
        let is_picking = has_every_feature && rng.u8(..8) == 0;
        for key in &keys {
            let usual = if key.ends_with(['0', '2', '4']) { Mode::Shared } else { Mode::Permit };
            let is_plain = is_picking || !has_every_feature || rng.u8(..3) == 0;
            self.modes.insert(key.clone(), if is_plain { Mode::Exclusive } else { usual });
        }
        let modes = &self.modes;
        let wanted = |mode| keys.iter().filter(move |key| modes[*key] == mode);
        let mut request = if is_picking {
            self.game.judge.note("a pick");
            self.locker.lock_any(&keys, 2)
        } else {
            let request = self.locker.lock(wanted(Mode::Exclusive)).shared(wanted(Mode::Shared));
            wanted(Mode::Permit).fold(request, |request, key| request.permit(key, PERMITS))
        };
        self.may_be_lost |= keys.iter().any(|key| is_evictable(key));
        if rng.u8(..8) == 0 {
            (request, self.may_be_lost) = (request.max_hold(rng.u32(1..6) * MS), true);
        }
        // Keys that are kept together are lost together, so a call that may be lost keeps none.
        if has_every_feature && !self.may_be_lost && rng.u8(..3) == 0 {
            request = request.keep(5 * MS);
        }
        // Nested requests for further keys can deadlock, until a wait ends.
        let wait = rng.u32(..if self.path.len() == 1 { 60 } else { 8 }) * MS;
        let on_lost = [OnLost::Cancel, OnLost::Finish, OnLost::Fail][rng.usize(..3)];
        request.wait(wait).on_lost(on_lost).lease([2, 3][rng.usize(..2)] * PATIENCE)
    }

    async fn run(&self, style: u8, request: Request, mut rng: Rng) -> Result<()> {
        let judge = &self.game.judge;
        match style {
            1 => {
                let (judge, path, modes) =
                    (judge.clone(), unrelated(&self.path), self.modes.clone());
                let body = move |held: Held| {
                    let _inside = judge.enter(&path, &held, &modes);
                    std::thread::sleep(MS);
                    judge.note("a blocking call");
                };
                tokio::task::spawn_blocking(|| request.run_blocking(body)).await.unwrap()
            }
            2 | 3 => {
                let guard = request.await?;
                judge.note("a guard");
                self.use_guard(guard, &self.path, rng).await
            }
            4 | 5 => {
                let parts = request.await?.split().into_iter().take(4);
                judge.note("a split");
                let each = parts.map(|part| (part, rng.u64(..))).map(async |(part, seed)| {
                    let path = [&self.path[..], &[seed]].concat();
                    self.use_guard(part, &path, Rng::with_seed(seed)).await
                });
                join_all(each).await.into_iter().collect()
            }
            _ => {
                judge.note("a body");
                request.run(async |held| self.body(&held, &self.path, rng).await).await
            }
        }
    }

    async fn use_guard(&self, guard: Guard, path: &Path, mut rng: Rng) -> Result<()> {
        let is_dropped = rng.bool();
        guard.lend(self.body(&guard.held(), path, rng)).await;
        if is_dropped { Ok(()) } else { guard.release().await }
    }

    async fn detach_and_resume(&mut self, request: Request, rng: Rng) -> Result<()> {
        let guard = request.await?;
        let keys = Vec::from_iter(guard.keys().map(String::from));
        if keys.is_empty()
            || self.may_be_lost
            || keys.iter().any(|it| self.modes[it] == Mode::Permit)
        {
            return guard.release().await;
        }
        let ticket = guard.detach(PATIENCE).await?;
        self.locker = &self.game.lockers[rng.get_seed() as usize % 2];
        self.game.judge.note("a resume");
        let body = async |held| self.body(&held, &self.path, rng).await;
        let modes = &self.modes;
        let wanted = |mode| keys.iter().filter(move |key| modes[*key] == mode);
        self.locker
            .lock(wanted(Mode::Exclusive))
            .shared(wanted(Mode::Shared))
            .resume(ticket)
            .run(body)
            .await
            .map_err(|it| panic!("{it}"))
    }

    async fn body(&self, held: &Held, path: &Path, mut rng: Rng) {
        let _inside = self.game.judge.enter(path, held, &self.modes);
        let here = Call { path: path.clone(), modes: BTreeMap::new(), ..*self };
        let count = if path.len() < DEPTH { rng.usize(..4) } else { 0 };
        let children = Vec::from_iter((0..count).map(|_| here.child(rng.u64(..))));
        match rng.bool() {
            true => drop(join_all(children).await),
            false => FuturesUnordered::from_iter(children).collect().await,
        }
        tokio::time::sleep(rng.u32(..3) * MS).await;
        assert!(self.may_be_lost || !held.is_lost(), "{held:?} had no cause to be lost");
    }

    fn judge_error(&self, error: &Error) {
        self.game.judge.note(match error.kind() {
            ErrorKind::Busy if !error.to_string().contains("same thread") => "a busy key",
            ErrorKind::Lost if self.may_be_lost => "a loss",
            ErrorKind::InvalidInput if error.to_string().contains("cannot lend") => "an upgrade",
            _ => panic!("{:?} failed: {error}", self.modes),
        });
    }
}

async fn mix(is_quorum: bool, connect: impl AsyncFn() -> Locker, keys: impl Fn() -> Vec<String>) {
    let (judge, mut games) = (Arc::new(Judge::default()), 0);
    for seed in testkit::seeds(25) {
        let game =
            Game { judge: judge.clone(), lockers: [connect().await, connect().await], is_quorum };
        soon(game.play(seed.0)).await;
        soon(join_all(game.lockers.iter().map(Locker::close))).await;
        testkit::eventually("the markers expire, and no other key is left", || keys().is_empty())
            .await;
        games += 1;
    }
    let wanted = ANYWHERE.iter().chain(WITH_ONE_MEMBER.iter().filter(|_| !is_quorum));
    let missed = Vec::from_iter(wanted.filter(|what| !judge.seen().contains(**what)));
    assert!(games < 25 || missed.is_empty(), "no game had {missed:?}");
}

#[tokio::test]
async fn on_one_server() {
    let server = Server::start();
    mix(false, async || connect(server.url()).await, || server.keys()).await;
}

#[tokio::test]
async fn on_a_cluster() {
    let cluster = Cluster::start();
    mix(false, async || connect(cluster.url()).await, || cluster.keys()).await;
}

#[tokio::test]
async fn on_a_quorum() {
    let quorum = Quorum::start(3);
    mix(true, async || builder().connect_quorum(quorum.urls()).await.unwrap(), || quorum.keys())
        .await;
}
