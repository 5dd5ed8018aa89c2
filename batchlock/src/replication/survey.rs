//! Combines what each member answered to an administrative operation.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::answer::Answer;
use super::quorum::{Members, Quorum};
use crate::protocol::{Holder, Key, QueueEntry, Result, Verdict};

/// The answers to an administrative operation. The caller combines them, outside the engine's
/// mutex.
#[derive(Debug)]
pub(crate) struct Survey {
    pub(super) answers: Vec<Answer>,
    pub(super) quorum: Quorum,
    /// This locker's first waiter for the key whose queue was read. It may have no row in the
    /// store.
    pub(super) own_waiter: Option<QueueEntry>,
}

/// What came of setting a key if it is free.
pub(crate) enum TrySetResult {
    /// The key was set. The result says whether enough replicas confirmed that.
    Set(Result<()>),
    /// The key had this holder. If `is_repeat`, that may be an earlier copy of the same operation.
    Taken { holder: Option<Box<Holder>>, is_repeat: bool },
}

impl Survey {
    /// The holders of each inspected key that is held, in order of key.
    ///
    /// A key counts as held if a majority has the same holders, or could have, given the members
    /// that were silent. Its TTL is then the time for which a majority will have it.
    pub(crate) fn holders(self) -> Vec<Vec<Holder>> {
        let Self { answers, quorum, .. } = self;
        let silent = quorum.all() - Members::from_iter(answers.iter().map(|answer| answer.member));
        let mut found = BTreeMap::<Key, Vec<Vec<Holder>>>::new();
        for Answer { verdict, .. } in answers {
            let Verdict::Found(keys) = verdict else { continue };
            for holders in keys.into_iter().filter(|holders| !holders.is_empty()) {
                found.entry(holders[0].key.clone()).or_default().push(holders);
            }
        }
        let agreed = |mut views: Vec<Vec<Holder>>| {
            views.sort_by(|a, b| a[0].id.cmp(&b[0].id));
            let same =
                views.chunk_by_mut(|a, b| a[0].id == b[0].id).max_by_key(|same| same.len())?;
            same.sort_by_key(|view| (view[0].ttl.is_some(), Reverse(view[0].ttl)));
            let mut holders = std::mem::take(&mut same[same.len().min(quorum.majority()) - 1]);
            holders.sort_by_key(Holder::acquired_at);
            (same.len() + silent.len() >= quorum.majority()).then_some(holders)
        };
        found.into_values().filter_map(agreed).collect()
    }

    /// A key's queue. A waiter has the same priority on every member, which is how it is
    /// recognized.
    pub(crate) fn queue(self) -> Vec<QueueEntry> {
        let mut all = Vec::<QueueEntry>::new();
        for Answer { verdict, .. } in self.answers {
            let (Verdict::Queued(entries), known) = (verdict, all.len()) else { continue };
            for entry in entries {
                match all[..known].binary_search_by_key(&entry.priority, |it| it.priority) {
                    Ok(position) => {
                        let same = &mut all[position];
                        same.waited = same.waited.max(entry.waited);
                        same.process = same.process.take().or(entry.process);
                    }
                    Err(_) => all.push(entry),
                }
            }
            all.sort_by_key(|entry| entry.priority);
        }
        if let Some(own) = self.own_waiter {
            all.insert(all.partition_point(|other| other.priority < own.priority), own);
        }
        all
    }

    /// How many keys a forced release has freed.
    pub(crate) fn freed_count(&self) -> usize {
        let freed = self.answers.iter().filter(|answer| answer.verdict.is_done());
        BTreeSet::from_iter(freed.map(|answer| &answer.op.keys[0])).len()
    }

    pub(crate) fn try_set_result(mut self) -> TrySetResult {
        match self.answers.pop() {
            Some(Answer { verdict: Verdict::Done, confirmation, .. }) => {
                TrySetResult::Set(confirmation)
            }
            Some(Answer { verdict: Verdict::Refused { holder, .. }, is_repeat, .. }) => {
                TrySetResult::Taken { holder, is_repeat }
            }
            _ => TrySetResult::Taken { holder: None, is_repeat: false },
        }
    }
}
