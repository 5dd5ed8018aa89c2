//! The model of `probe.lua`.

use std::collections::{BTreeMap, BTreeSet};

use super::model::CallRun;
use super::queues::Wake;
use super::value::Value;
use crate::protocol::{Key, Mode, RequestedMode, SendProbe, Signal, Usage, Verdict};

/// The most holders of one key that get a probe.
const MOST_OWNERS: usize = 256;

impl CallRun<'_> {
    pub(super) fn probe(
        &mut self,
        keys: &[Key],
        SendProbe { probe, modes }: &SendProbe,
    ) -> Verdict {
        let mut messages = BTreeMap::<String, Vec<_>>::new();
        for key in keys {
            let owners = self.owners_in_the_way(key, modes.of(key));
            let lockers = BTreeSet::from_iter(owners.iter().filter_map(|it| it.split('-').next()));
            for locker in lockers.into_iter().filter(|locker| *locker != self.locker.id) {
                messages.entry(locker.into()).or_default().push((key.clone(), modes.of(key)));
            }
        }
        let wake = |(locker, wants)| Wake { locker, signal: Signal::Probed(probe.clone(), wants) };
        self.messages.extend(messages.into_iter().map(wake));
        Verdict::Done
    }

    fn owners_in_the_way(&self, key: &Key, wanted: RequestedMode) -> Vec<&str> {
        let Some(value) = self.get(key) else { return Vec::new() };
        let may_be_in_the_way = match value {
            Value::Plain { .. } => true,
            Value::Shares(shares) => {
                let heaviest = Usage::of(shares.mode, shares.most_weight_of_one(self.now));
                shares.mode != Mode::Rate && !wanted.is_compatible(heaviest)
            }
        };
        if may_be_in_the_way { value.owners(MOST_OWNERS, self.now) } else { Vec::new() }
    }
}
