//! Four processes make read-then-write transfers, while every kind of fault gives keys two holders.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::{Duration, Instant};

use batchlock::Locker;
use fastrand::Rng;
use testkit::{PATIENCE, Process, Server, eventually};

use crate::support::*;

on_both_databases! {
    with_the_fence_the_total_never_changes,
    without_the_fence_money_is_lost_or_created,
}

/// These two are as in `fixtures/teller.rs`.
const ACCOUNTS: u32 = 8;
const LEASE: Duration = Duration::from_millis(300);
const TOTAL: i64 = 100_000 * ACCOUNTS as i64;

struct Bank {
    tellers: Vec<Process>,
    operator: Locker,
    redis: Server,
    sql: Fenced,
    /// How many transfers have ended in each way.
    endings: BTreeMap<String, usize>,
    rng: Rng,
}

impl Bank {
    async fn open(sql: Fenced, fencing: &str, seed: u64) -> Self {
        sql.run("CREATE TABLE accounts (id INT PRIMARY KEY, balance BIGINT NOT NULL)").await;
        for id in 0..ACCOUNTS {
            sql.run(&format!("INSERT INTO accounts VALUES ({id}, 100000)")).await;
        }
        let (redis, mut rng) = (Server::start(), Rng::with_seed(seed));
        let operator = Locker::builder().grace(LEASE).connect(redis.url()).await.unwrap();
        let teller = |_| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_teller"));
            command.args([&redis.url(), &sql.database.url(), fencing, &rng.u64(..).to_string()]);
            Process::spawn(&mut command)
        };
        let tellers = Vec::from_iter((0..4).map(teller));
        Self { tellers, operator, redis, sql, endings: BTreeMap::new(), rng }
    }

    /// Causes each fault once, and returns the total after each. The tellers cancel their own calls.
    async fn round(&mut self) -> [i64; 3] {
        self.let_every_teller_transfer().await;
        let frozen = &self.tellers[self.rng.usize(..self.tellers.len())];
        frozen.freeze();
        tokio::time::sleep(2 * LEASE).await;
        frozen.thaw();
        let after_freezing = self.let_every_teller_transfer().await;

        let accounts = Vec::from_iter((0..ACCOUNTS).map(|id| format!("account:{id}")));
        for _ in 0..10 {
            self.operator.force_release(&accounts).await.unwrap();
            tokio::time::sleep(Duration::from_millis(self.rng.u64(..20))).await;
        }
        let after_releasing = self.let_every_teller_transfer().await;

        self.redis.restart();
        [after_freezing, after_releasing, self.let_every_teller_transfer().await]
    }

    /// Returns the total after that.
    async fn let_every_teller_transfer(&mut self) -> i64 {
        for teller in &self.tellers {
            let mut has_made_another = || {
                let lines = teller.lines_so_far();
                lines.iter().for_each(|line| *self.endings.entry(line.clone()).or_default() += 1);
                lines.iter().any(|line| line == "done")
            };
            // What it has printed before now does not count.
            has_made_another();
            eventually("the teller makes a transfer", has_made_another).await;
        }
        self.sql.database.script("SELECT SUM(balance) FROM accounts").parse().unwrap()
    }

    fn has_seen(&self, ending: &str, least: usize) -> bool {
        self.endings.get(ending).is_some_and(|count| *count >= least)
    }
}

/// `ROUNDS` makes it longer.
async fn with_the_fence_the_total_never_changes(sql: Fenced) {
    let seed = testkit::seeds(1).next().unwrap();
    let mut bank = Bank::open(sql, "fenced", seed.0).await;
    for _ in 0..std::env::var("ROUNDS").map_or(5, |rounds| rounds.parse().unwrap()) {
        assert_eq!(bank.round().await, [TOTAL; 3], "{:?}", bank.endings);
    }
    let started = Instant::now();
    while !["refused", "lost", "cancelled"].iter().all(|ending| bank.has_seen(ending, 3)) {
        assert!(started.elapsed() < PATIENCE, "a fault never struck: {:?}", bank.endings);
        assert_eq!(bank.round().await, [TOTAL; 3], "{:?}", bank.endings);
    }
    println!("{:?}", bank.endings);
    let expected = ["done", "refused", "lost", "cancelled", "unavailable"];
    assert!(bank.endings.keys().all(|it| expected.contains(&&**it)), "{:?}", bank.endings);
}

async fn without_the_fence_money_is_lost_or_created(sql: Fenced) {
    let seed = testkit::seeds(1).next().unwrap();
    let (mut bank, started) = (Bank::open(sql, "unfenced", seed.0).await, Instant::now());
    while bank.round().await == [TOTAL; 3] {
        assert!(started.elapsed() < PATIENCE, "the total never changed: {:?}", bank.endings);
    }
    assert!(!bank.has_seen("refused", 1));
}
