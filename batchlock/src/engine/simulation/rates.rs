//! Holds what the store has spent and refunded of each rate against what the callers were granted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::checker::{Id, Requests, SLACK};
use super::workload::{Occasion, Wants};
use super::{MS, NODES, Step, World};
use crate::protocol::{Call, Key, Label, Mode, Op, Portion, RequestedMode, Token, Verdict};

const LIMIT: u32 = 8;
/// It is shorter than a grace, so a store that forgets a rate's history does not excuse passing it.
pub(super) const WINDOW: Duration = MS.saturating_mul(60);

/// What the store has spent and not been asked to refund, by node and token.
#[derive(Default)]
pub(super) struct Rates(BTreeMap<(usize, Token), Spending>);

#[derive(Debug)]
struct Spending {
    label: Label,
    key: Key,
    at: Instant,
    weight: u32,
    /// How much of it has been granted to callers.
    used: u32,
}

/// Tries that may be pooled have the same label. Every other request has its id for a label.
pub(super) const POOLED: &str = "a try";

impl World {
    pub(super) fn rate(&self, number: u8, weight: u32) -> (Key, RequestedMode) {
        (self.key(90 + number), RequestedMode::Rate(Portion { limit: LIMIT, weight }, WINDOW))
    }

    /// Many tries on one node want a rate at about the same time, so they are pooled.
    pub(super) fn plan_tries(&mut self, spread: Duration) {
        let (node, begins) = (self.rng.usize(..NODES), spread.mul_f64(self.rng.f64()));
        for _ in 0..14 {
            let delay = begins + self.rng.u32(..4000) * Duration::from_micros(1);
            self.plan_at(delay, Step::Start(node, Occasion::Try));
        }
    }

    pub(super) fn random_rates(&mut self) -> Wants {
        let mut rates = Wants::new();
        for number in 0..2 {
            let weight = [1, 1, 1, 2, 3, LIMIT][self.rng.usize(..6)];
            rates.extend(self.is_mixed(5).then(|| self.rate(number, weight)));
        }
        rates
    }
}

impl Requests {
    /// The store has run a call.
    pub(super) fn note_spending(
        &mut self,
        node: usize,
        call: &Call,
        verdicts: &[Verdict],
        now: Instant,
    ) {
        let Call::Lock { releases, acquires, .. } = call else { return };
        for Op { action, .. } in releases.iter().filter(|op| op.action.mode == Mode::Rate) {
            let refunded = self.rates.0.remove(&(node, action.token));
            assert!(refunded.is_none_or(|it| it.used == 0), "a grant was refunded");
            self.count("a refund");
        }
        let answered = acquires.iter().rev().zip(verdicts.iter().rev());
        for (Op { keys, action }, _) in answered.filter(|(_, verdict)| verdict.is_done()) {
            let shares = keys.iter().filter_map(|key| Some((key, action.take.share(key)?)));
            for (key, share) in shares.filter(|(_, share)| share.wanted.is_rate()) {
                let (label, key, weight) =
                    (action.label.clone(), key.clone(), share.wanted.weight());
                let new = Spending { label, key, at: now, weight, used: 0 };
                let spending = self.rates.0.entry((node, share.token)).or_insert(new);
                spending.at = if spending.used == 0 { now } else { spending.at };
            }
        }
    }

    /// A request has been granted. The store must have spent its weight, and no window may have more than
    /// the limit.
    pub(super) fn check_rates(&mut self, id: Id, has_faults: bool) {
        // After a fault, tries ask one by one, and their label no longer shows what was spent for which.
        let label = self.live[&id].label.clone();
        let rates =
            self.live[&id].rates.clone().into_iter().filter(|_| !(has_faults && label == POOLED));
        for (key, wanted) in rates {
            let mut own =
                self.rates.0.range_mut((id.0, Token(0))..(id.0 + 1, Token(0))).map(|(_, it)| it);
            let spending =
                own.rfind(|it| it.label == label && it.key == key).expect("it has spent nothing");
            let (at, is_pooled) = (spending.at, spending.used > 0);
            spending.used += wanted.weight();
            assert!(spending.used <= spending.weight, "{id:?} got more than was spent");
            let near = self.rates.0.values().filter(|it| it.key == key && it.at + WINDOW > at);
            for first in near.clone().filter(|it| it.at <= at) {
                let within =
                    near.clone().filter(|it| (first.at..first.at + WINDOW).contains(&it.at));
                assert!(
                    within.map(|it| it.used).sum::<u32>() <= LIMIT,
                    "{id:?} passed the rate of {key}"
                );
            }
            if !has_faults {
                self.check_nobody_is_passed(id, &key, wanted.weight());
            }
            self.count(match wanted.weight() {
                _ if is_pooled => "a pooled try",
                LIMIT => "a whole rate",
                _ => "a part of a rate",
            });
        }
    }

    /// With no faults, every attempt that was not granted has been rolled back by the end.
    pub(super) fn check_nothing_is_spent_in_vain(&self) {
        let in_vain = self.rates.0.values().find(|spending| spending.used == 0);
        assert!(in_vain.is_none(), "{in_vain:?} was never refunded");
    }

    /// No much older waiter for this rate alone is left, unless the two could have been granted together.
    fn check_nobody_is_passed(&self, id: Id, key: &Key, weight: u32) {
        let request = &self.live[&id];
        for (other, older) in self.live.iter().filter(|_| request.ancestors.is_empty()) {
            let is_alone = older.wants.len() + older.rates.len() == 1 && older.waits_for_ever;
            let is_rival = older.rates.get(key).is_some_and(|it| it.weight() + weight > LIMIT);
            let is_older = older.grant.is_none() && older.started + SLACK < request.started;
            assert!(!(is_alone && is_rival && is_older), "{id:?} passed {other:?} for {key}");
        }
    }
}
