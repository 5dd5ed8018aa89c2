//! Which slot, and which server, each key is on.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::protocol::{Key, Keys, ServerId, Slot, slot_of};

pub(crate) type Servers = SmallVec<[ServerId; 4]>;

#[derive(Clone)]
pub(crate) struct Slots {
    /// The prefix is hashed with each key, so it affects the key's slot.
    prefix: String,
    /// Set permanently once the store shows that a call must stay within one slot.
    is_split: bool,
    /// The owner of each slot. Until that is known, all slots count as one server's.
    owners: Option<Arc<[ServerId]>>,
}

/// Some keys that are stored together, so that one fault affects them all.
pub(crate) struct Partition {
    slots: Slots,
    /// `None` stands for every server.
    server: Option<ServerId>,
}

impl Partition {
    pub(crate) fn contains(&self, key: &str) -> bool {
        self.server.is_none_or(|server| self.slots.server(key) == server)
    }
}

impl Slots {
    pub(crate) fn new(prefix: String) -> Self {
        Self { prefix, is_split: false, owners: None }
    }

    pub(crate) fn split(&mut self) {
        self.is_split = true;
    }

    /// Returns whether the map has changed.
    pub(crate) fn set_owners(&mut self, owners: Arc<[ServerId]>) -> bool {
        self.split();
        self.owners.replace(owners) != self.owners
    }

    pub(crate) fn is_split(&self) -> bool {
        self.is_split
    }

    /// The key's slot, or `None` while slots do not matter.
    pub(crate) fn slot(&self, key: &str) -> Option<Slot> {
        self.is_split.then(|| slot_of(&self.prefix, key))
    }

    pub(crate) fn owner(&self, slot: Option<Slot>) -> ServerId {
        let owner = || self.owners.as_ref()?.get(usize::from(slot?)).copied();
        owner().unwrap_or_default()
    }

    /// The keys on one server, or with `None`, on all of them.
    pub(crate) fn partition(&self, server: Option<ServerId>) -> Partition {
        Partition { slots: self.clone(), server }
    }

    pub(crate) fn server(&self, key: &str) -> ServerId {
        self.owner(self.slot(key))
    }

    pub(crate) fn servers<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> Servers {
        let mut servers = Servers::new();
        let enough = if self.owners.is_some() { usize::MAX } else { 1 };
        for server in keys.into_iter().take(enough).map(|key| self.server(key)) {
            if !servers.contains(&server) {
                servers.push(server);
            }
        }
        servers
    }

    /// Groups keys by slot, lowest slot first.
    pub(crate) fn by_slot(&self, keys: &Keys) -> Vec<(Option<Slot>, Keys)> {
        group(keys, |key| self.slot(key))
    }

    pub(crate) fn by_server(&self, keys: &Keys) -> Vec<(ServerId, Keys)> {
        group(keys, |key| self.server(key))
    }
}

/// Groups `keys`. If they are all in one group, they are not copied.
fn group<G: Ord>(keys: &Keys, group_of: impl Fn(&Key) -> G) -> Vec<(G, Keys)> {
    let Some(first) = keys.first().map(&group_of) else { return Vec::new() };
    if keys[1..].iter().all(|key| group_of(key) == first) {
        return vec![(first, keys.clone())];
    }
    let mut groups = BTreeMap::<G, Vec<Key>>::new();
    keys.iter().for_each(|key| groups.entry(group_of(key)).or_default().push(key.clone()));
    groups.into_iter().map(|(group, keys)| (group, keys.into())).collect()
}
