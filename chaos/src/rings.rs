//! Deadlocks on purpose. Every few seconds the workers take a key each, and then three of them wait for each
//! other's in a ring. Any other waits for one of those, and is in no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use redis::AsyncCommands;
use testkit::Server;
use tokio::time::sleep;

use crate::LEASE;
use crate::history::{Time, now};
use crate::worker::Task;

const SIZE: u64 = 3;
const EVERY: Time = 2_000_000;
/// A list in the ledger, with a line "<round> <position> <event>" as each wait begins, and for each victim.
const EVENTS: &str = "rings";

impl Task {
    pub async fn join_rings(mut self) -> Result<()> {
        loop {
            let round = now() / EVERY + 1;
            sleep(Duration::from_micros((round * EVERY).saturating_sub(now()))).await;
            let position = self.ledger.incr::<_, _, u64>(format!("ring:{round}"), 1).await? - 1;
            let key = |position| [format!("ring:{round}:{position}")];
            let Ok(own) = self.locker.lock(key(position)).await else { continue };
            sleep(LEASE / 6).await;
            self.ledger.rpush::<_, _, ()>(EVENTS, format!("{round} {position} waits")).await?;
            let wanted =
                own.lend(self.locker.lock(key((position + 1) % SIZE)).wait(10 * LEASE)).await;
            if wanted.is_err_and(|error| error.is_deadlock()) {
                self.ledger.rpush::<_, _, ()>(EVENTS, format!("{round} {position} victim")).await?;
            }
        }
    }
}

/// Returns how many deadlocks were broken, and the victims that should not have been.
pub fn check(ledger: &Server) -> (usize, Vec<String>) {
    judge(&ledger.get::<Vec<String>>(("LRANGE", EVENTS, 0, -1)))
}

fn judge(events: &[String]) -> (usize, Vec<String>) {
    let (mut waiting, mut broken, mut violations) =
        (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new(), Vec::new());
    for event in events {
        let [round, position, what] = event.split(' ').collect::<Vec<_>>()[..] else { continue };
        let is_in_the_ring = position.parse().is_ok_and(|it: u64| it < SIZE);
        let members = waiting.entry(round).or_default();
        if what == "waits" {
            members.extend(is_in_the_ring.then_some(position));
        } else if !is_in_the_ring || members.len() < SIZE as usize {
            violations.push(format!("a wait in no cycle was failed: {event}"));
        } else if !broken.insert(round) {
            violations.push(format!("a cycle lost a second request: {event}"));
        }
    }
    (broken.len(), violations)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_ring_may_lose_one_of_its_own() {
        let found = |waiting: &[u8], victims: &[u8]| {
            let line = |what| move |position| format!("7 {position} {what}");
            let events =
                waiting.iter().map(line("waits")).chain(victims.iter().map(line("victim")));
            let (broken, violations) = judge(&Vec::from_iter(events));
            (broken, violations.len())
        };
        assert_eq!([found(&[0, 1, 2, 3], &[1]), found(&[0, 1, 2], &[1, 2])], [(1, 0), (1, 1)]);
        assert_eq!([found(&[0, 1, 2, 3], &[3]), found(&[0, 1, 3], &[1])], [(0, 1), (0, 1)]);
    }
}
