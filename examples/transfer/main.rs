//! Concurrent transfers between accounts, first without a lock and then with one.
//!
//! With `REDIS_URL` set to one server, the accounts are kept there and four processes share them.

mod bank;
#[path = "../support/mod.rs"]
mod support;

use anyhow::{Result, ensure};
use batchlock::{Locker, locked};
use tokio::process::Command;
use tokio::task::JoinSet;

use crate::bank::Bank;

const ACCOUNTS: u64 = 10;
const OPENING_BALANCE: i64 = 1000;
const PROCESSES: usize = 4;
const TASKS: usize = 8;
const TRANSFERS: usize = 20;

#[locked(keys = ["account:{from}", "account:{to}"])]
async fn transfer(bank: &Bank, from: u64, to: u64, cents: i64) -> Result<()> {
    unguarded_transfer(bank, from, to, cents).await
}

/// Two of these at once can read the same balance, and then one's write undoes the other's.
async fn unguarded_transfer(bank: &Bank, from: u64, to: u64, cents: i64) -> Result<()> {
    bank.set(from, bank.get(from).await? - cents).await?;
    bank.set(to, bank.get(to).await? + cents).await
}

#[tokio::main]
async fn main() -> Result<()> {
    if let ([_, name, mode], Some(url)) =
        (&std::env::args().collect::<Vec<_>>()[..], support::redis_url())
    {
        batchlock::init(Locker::builder().prefix(name).connect(url).await?)?;
        return make_transfers(&Bank::open(name).await?, mode == "locked").await;
    }
    let name = format!("batchlock-example:{:x}:", fastrand::u64(..));
    batchlock::init(support::connect(&name).await?)?;
    let bank = Bank::open(&name).await?;
    let result = compare(&bank, &name).await;
    batchlock::global()?.close().await;
    bank.close().await.and(result)
}

async fn compare(bank: &Bank, name: &str) -> Result<()> {
    let expected = ACCOUNTS as i64 * OPENING_BALANCE;
    println!("{ACCOUNTS} accounts hold {expected} cents in all.");
    let total = run(bank, name, "unlocked").await?;
    println!("Without the lock: {total} cents, off by {}.", total - expected);
    let total = run(bank, name, "locked").await?;
    println!("With the lock: {total} cents, off by {}.", total - expected);
    ensure!(total == expected, "the lock did not hold");
    Ok(())
}

/// Returns the total after one round of transfers.
async fn run(bank: &Bank, name: &str, mode: &str) -> Result<i64> {
    for account in 0..ACCOUNTS {
        bank.set(account, OPENING_BALANCE).await?;
    }
    if support::redis_url().is_some() {
        let program = std::env::current_exe()?;
        let start = |_| Command::new(&program).args([name, mode]).kill_on_drop(true).spawn();
        for mut process in (0..PROCESSES).map(start).collect::<Result<Vec<_>, _>>()? {
            ensure!(process.wait().await?.success(), "a process failed");
        }
    } else {
        make_transfers(bank, mode == "locked").await?;
    }
    let mut total = 0;
    for account in 0..ACCOUNTS {
        total += bank.get(account).await?;
    }
    Ok(total)
}

async fn make_transfers(bank: &Bank, is_locked: bool) -> Result<()> {
    let customers: JoinSet<_> = (0..TASKS).map(|_| customer(bank.clone(), is_locked)).collect();
    customers.join_all().await.into_iter().collect()
}

/// Everyone pays account 0, so the updates that get lost are mostly its credits.
async fn customer(bank: Bank, is_locked: bool) -> Result<()> {
    for _ in 0..TRANSFERS {
        let (from, cents) = (fastrand::u64(1..ACCOUNTS), fastrand::i64(1..10));
        if is_locked {
            transfer(&bank, from, 0, cents).await?;
        } else {
            unguarded_transfer(&bank, from, 0, cents).await?;
        }
    }
    Ok(())
}
