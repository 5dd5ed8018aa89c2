//! Holds what the store has spent and refunded of each rate against what the callers were granted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::checker::{Id, Requests, SLACK};
use super::workload::Wants;
use super::{MS, World};
use crate::protocol::{Call, Key, Mode, Op, Portion, RequestId, RequestedMode, Token, Verdict};

const LIMIT: u32 = 8;
/// It is shorter than a grace, so a store that forgets a rate's history does not excuse passing it.
pub(super) const WINDOW: Duration = MS.saturating_mul(60);

#[derive(Default)]
pub(super) struct Rates {
    /// What the store has spent for attempts that were neither granted nor rolled back yet.
    open: BTreeMap<(Id, Key), (Token, Instant)>,
    /// What the callers were granted: by node and token, the key, when the store spent it, and its weight.
    granted: BTreeMap<(usize, Token), (Key, Instant, u32)>,
}

impl World {
    pub(super) fn rate(&self, number: u8, weight: u32) -> (Key, RequestedMode) {
        (self.key(90 + number), RequestedMode::Rate(Portion { limit: LIMIT, weight }, WINDOW))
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
    /// The store has run a call. An acquire's label is the id of its request.
    pub(super) fn note_spending(
        &mut self,
        node: usize,
        call: &Call,
        verdicts: &[Verdict],
        now: Instant,
    ) {
        let Call::Lock { releases, acquires, .. } = call else { return };
        for Op { action, .. } in releases.iter().filter(|op| op.action.mode == Mode::Rate) {
            assert!(
                !self.rates.granted.contains_key(&(node, action.token)),
                "a grant was refunded"
            );
            self.rates.open.retain(|(id, _), (token, _)| (id.0, *token) != (node, action.token));
            self.count("a refund");
        }
        let answered = acquires.iter().rev().zip(verdicts.iter().rev());
        for (Op { keys, action }, _) in answered.filter(|(_, verdict)| verdict.is_done()) {
            let shares = keys.iter().filter_map(|key| Some((key, action.take.share(key)?)));
            for (key, share) in shares.filter(|(_, share)| share.wanted.is_rate()) {
                let id = (node, RequestId(action.label.parse().unwrap()));
                let spent = self.rates.open.entry((id, key.clone())).or_insert((share.token, now));
                *spent = (share.token, now).max(*spent);
            }
        }
    }

    /// A request has been granted. No window may have more than the limit.
    pub(super) fn check_rates(&mut self, id: Id, checks_order: bool) {
        for (key, wanted) in self.live[&id].rates.clone() {
            let (token, at) =
                self.rates.open.remove(&(id, key.clone())).expect("it has spent nothing");
            self.rates.granted.insert((id.0, token), (key.clone(), at, wanted.weight()));
            let near = self.rates.granted.values().filter(|it| it.0 == key && it.1 + WINDOW > at);
            for (_, start, _) in near.clone().filter(|it| it.1 <= at) {
                let within = near.clone().filter(|it| (*start..*start + WINDOW).contains(&it.1));
                assert!(
                    within.map(|it| it.2).sum::<u32>() <= LIMIT,
                    "{id:?} passed the rate of {key}"
                );
            }
            let request = &self.live[&id];
            for (other, older) in
                self.live.iter().filter(|_| checks_order && request.ancestors.is_empty())
            {
                let is_alone = older.wants.len() + older.rates.len() == 1 && older.waits_for_ever;
                let is_rival =
                    older.rates.get(&key).is_some_and(|it| it.weight() + wanted.weight() > LIMIT);
                let is_older = older.grant.is_none() && older.started + SLACK < request.started;
                assert!(!(is_alone && is_rival && is_older), "{id:?} passed {other:?} for {key}");
            }
            self.count(if wanted.weight() == LIMIT { "a whole rate" } else { "a part of a rate" });
        }
    }

    /// With no faults, every attempt that was not granted has been rolled back by the end.
    pub(super) fn check_nothing_is_spent_in_vain(&self) {
        assert!(self.rates.open.is_empty(), "{:?} was never refunded", self.rates.open);
    }
}
