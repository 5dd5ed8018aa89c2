//! Makes one answer of those that each member gave to a question.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::engine::Answer;
use crate::input::keys::Key;
use crate::store::{Action, Admin, Members, Occupant, Op, Quorum, Verdict, Waiting};

/// A key that is held.
pub(super) struct Occupied {
    pub(super) key: Key,
    /// Its TTL is how long a majority will have it.
    pub(super) occupant: Occupant,
}

impl Occupied {
    pub(super) fn eviction(self) -> Op {
        Op::on(self.key, Action::Admin(Admin::Evict(self.occupant.value)))
    }
}

/// The keys that one holder has on a majority, or may have, given those that are silent.
pub(super) fn occupied(answers: Vec<Answer>, quorum: Quorum) -> Vec<Occupied> {
    let silent = quorum.all() - Members::from_iter(answers.iter().map(|answer| answer.member));
    let mut found = BTreeMap::<Key, Vec<Occupant>>::new();
    for Answer { op, verdict, .. } in answers {
        let Verdict::Found(occupants) = verdict else { continue };
        for (key, occupant) in op.keys.iter().zip(occupants) {
            found.entry(key.clone()).or_default().extend(occupant);
        }
    }
    let held = |(key, mut all): (Key, Vec<Occupant>)| {
        all.sort_by(|a, b| a.stamp().cmp(&b.stamp()));
        let holders = all.chunk_by_mut(|a, b| a.stamp() == b.stamp());
        let copies = holders.max_by_key(|copies| copies.len())?;
        copies.sort_by_key(|copy| (copy.ttl.is_some(), Reverse(copy.ttl)));
        let occupant = copies[copies.len().min(quorum.majority()) - 1].clone();
        (copies.len() + silent.len() >= quorum.majority()).then_some(Occupied { key, occupant })
    };
    found.into_iter().filter_map(held).collect()
}

/// A waiter has one rank on every member, and each counts its wait by its own clock.
pub(super) fn queue(answers: Vec<Answer>) -> Vec<Waiting> {
    let mut all = Vec::<Waiting>::new();
    for Answer { verdict, .. } in answers {
        let (Verdict::Queued(rows), known) = (verdict, all.len()) else { continue };
        for row in rows {
            match all[..known].binary_search_by_key(&row.rank, |it| it.rank) {
                Ok(position) => {
                    let same = &mut all[position];
                    same.waited = same.waited.max(row.waited);
                    same.process = same.process.take().or(row.process);
                }
                Err(_) => all.push(row),
            }
        }
        all.sort_by_key(|waiting| waiting.rank);
    }
    all
}
