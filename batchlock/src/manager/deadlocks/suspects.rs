//! The *suspects*: the nested waiters, which are the only ones that can be in a cycle.
//!
//! **Invariant.** Each suspect is listed inside each of its ancestors, and has one search due.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use crate::manager::request::Ancestors;
use crate::protocol::{ChainLink, Key, Priority, RequestId};

/// Names a body: its hold, and if that was split, the key of its guard.
pub(super) type BodyId = (RequestId, Option<Key>);

#[derive(Default)]
pub(super) struct Suspects {
    by_id: HashMap<RequestId, Suspect>,
    by_body: HashMap<BodyId, BTreeSet<RequestId>>,
    /// The youngest of those that are due together goes first, because only it can find their cycle.
    due: BTreeSet<(Instant, Reverse<RequestId>)>,
}

pub(super) struct Suspect {
    pub(super) ancestors: Ancestors,
    /// The priority that it began with.
    pub(super) priority: Priority,
    due_at: Instant,
    /// How many probes it has sent.
    pub(super) rounds: u32,
    /// The cycles that its probes have found, each with the number of rounds that had been sent by then.
    pub(super) sightings: Vec<(Vec<ChainLink>, u32)>,
    /// When another request of the same cycle gave up, and the description of that cycle.
    pub(super) broken: Option<(Instant, Arc<str>)>,
}

impl Suspects {
    pub(super) fn add(
        &mut self,
        id: RequestId,
        ancestors: &Ancestors,
        priority: Priority,
        due_at: Instant,
    ) {
        for body in bodies(ancestors) {
            self.by_body.entry(body).or_default().insert(id);
        }
        self.due.insert((due_at, Reverse(id)));
        let (ancestors, sightings) = (ancestors.clone(), Vec::new());
        self.by_id.insert(
            id,
            Suspect { ancestors, priority, due_at, rounds: 0, sightings, broken: None },
        );
    }

    pub(super) fn remove(&mut self, id: RequestId) {
        let Some(suspect) = self.by_id.remove(&id) else { return };
        self.due.remove(&(suspect.due_at, Reverse(id)));
        for body in bodies(&suspect.ancestors) {
            if let Entry::Occupied(mut inside) = self.by_body.entry(body)
                && inside.get_mut().remove(&id)
                && inside.get().is_empty()
            {
                inside.remove();
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn get(&self, id: RequestId) -> Option<&Suspect> {
        self.by_id.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: RequestId) -> Option<&mut Suspect> {
        self.by_id.get_mut(&id)
    }

    pub(super) fn inside(&self, body: &BodyId) -> Option<&BTreeSet<RequestId>> {
        self.by_body.get(body)
    }

    /// The suspect whose search is due first, and when.
    pub(super) fn next_due(&self) -> Option<(Instant, RequestId)> {
        self.due.first().map(|(at, Reverse(id))| (*at, *id))
    }

    /// The suspects whose searches are due after this time.
    pub(super) fn due_after(&self, at: Instant) -> Vec<RequestId> {
        self.due.iter().rev().take_while(|(due, _)| at < *due).map(|(_, Reverse(id))| *id).collect()
    }

    pub(super) fn set_due(&mut self, id: RequestId, at: Instant) {
        let suspect = self.by_id.get_mut(&id).expect("only a suspect has a search due");
        self.due.remove(&(std::mem::replace(&mut suspect.due_at, at), Reverse(id)));
        self.due.insert((at, Reverse(id)));
    }

    /// Checks the invariant. `ancestors_of` panics unless the request is waiting.
    #[cfg(test)]
    pub(super) fn check<'a>(&self, ancestors_of: impl Fn(RequestId) -> &'a Ancestors) {
        let expected =
            self.by_id.keys().flat_map(|id| bodies(ancestors_of(*id)).map(|body| (body, *id)));
        let listed = self.by_body.iter().flat_map(|(body, inside)| {
            assert!(!inside.is_empty());
            inside.iter().map(move |id| (body.clone(), *id))
        });
        assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(expected));
        assert_eq!(self.due, self.by_id.iter().map(|(id, it)| (it.due_at, Reverse(*id))).collect());
    }
}

pub(super) fn bodies(ancestors: &Ancestors) -> impl Iterator<Item = BodyId> {
    ancestors.iter().map(|(id, only)| (id, only.cloned()))
}
