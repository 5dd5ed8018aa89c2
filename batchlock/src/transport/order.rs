//! Keeps the operations on each key in the order in which they were submitted.
//!
//! Redirects, resends and script reloads can reorder calls. So two calls that name the same key are
//! never in flight together. Each fragment is a node that waits for the previous node on each of
//! its keys, and it is looked at again only when one of those finishes.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::fragment::{Fragment, OrderId};
use crate::protocol::{Key, Keys};

#[derive(Default)]
pub(crate) struct Order {
    latest: HashMap<Key, OrderId>,
    /// For each key, the latest node that changes this locker's row in the key's queue.
    latest_row: HashMap<Key, OrderId>,
    nodes: HashMap<OrderId, OrderNode>,
    issued: u64,
}

#[derive(Default)]
struct OrderNode {
    keys: Keys,
    /// How many unfinished fragments it has. That is one, unless the fragment was split on its way.
    fragments: usize,
    /// How many unfinished nodes it waits for.
    waits: usize,
    /// The number of a call, and how many of the nodes that it waits for are in that call.
    waits_in_call: (usize, usize),
    followers: SmallVec<[OrderId; 2]>,
    held_back: Vec<Fragment>,
}

impl Order {
    /// Adds a node for a fragment, behind every node that has any of its `keys`.
    pub(crate) fn enter(&mut self, keys: &Keys, is_row: bool) -> OrderId {
        self.issued += 1;
        let (id, mut waits) = (OrderId(self.issued), 0);
        if is_row {
            self.latest_row.insert(keys[0].clone(), id);
        }
        for earlier in keys.iter().filter_map(|key| self.latest.insert(key.clone(), id)) {
            let followers = &mut self.nodes.get_mut(&earlier).expect(UNFINISHED).followers;
            if followers.last() != Some(&id) {
                followers.push(id);
                waits += 1;
            }
        }
        self.nodes.insert(
            id,
            OrderNode { keys: keys.clone(), fragments: 1, waits, ..OrderNode::default() },
        );
        id
    }

    /// Whether the fragment changes a row that a later fragment will change again.
    pub(crate) fn is_superseded(&self, fragment: &Fragment) -> bool {
        fragment.is_row() && self.latest_row.get(&fragment.op.keys[0]) != fragment.tag.node.as_ref()
    }

    pub(crate) fn has(&self, key: &Key) -> bool {
        self.latest.contains_key(key)
    }

    pub(crate) fn has_row_change(&self, key: &Key) -> bool {
        self.latest_row.contains_key(key)
    }

    /// Holds a fragment until the nodes before it have finished. Returns it if they already have.
    pub(crate) fn hold_back(&mut self, fragment: Fragment) -> Option<Fragment> {
        match fragment.tag.node.map(|id| self.node(id)).filter(|node| node.waits > 0) {
            Some(node) => node.held_back.push(fragment),
            None => return Some(fragment),
        }
        None
    }

    /// One of the node's fragments has been split into `count`.
    pub(crate) fn split(&mut self, id: OrderId, count: usize) {
        self.node(id).fragments += count - 1;
    }

    /// The fragment of node `id` has joined the call `number`. Returns the followers that can now
    /// go in the same call: they wait for nothing outside it, and `can_join` accepts them. Their
    /// arguments are taken from the call's remaining `room`.
    pub(crate) fn take_followers(
        &mut self,
        id: OrderId,
        number: usize,
        room: &mut usize,
        can_join: impl Fn(&Fragment, &Self) -> bool,
    ) -> Vec<Fragment> {
        let (OrderNode { fragments, followers, .. }, mut taken) = (self.node(id), Vec::new());
        for follower in if *fragments == 1 { followers.clone() } else { SmallVec::new() } {
            let OrderNode { held_back, fragments, .. } = &self.nodes[&follower];
            let size: usize = held_back.iter().map(Fragment::argument_count).sum();
            if *fragments != 1
                || size > *room
                || !held_back.iter().all(|fragment| can_join(fragment, self))
            {
                continue;
            }
            let OrderNode { waits, waits_in_call, held_back, .. } = self.node(follower);
            let so_far = if waits_in_call.0 == number { waits_in_call.1 } else { 0 };
            *waits_in_call = (number, so_far + 1);
            if so_far + 1 == *waits {
                taken.append(held_back);
                *room -= size;
            }
        }
        taken
    }

    /// One of the node's fragments has finished. Returns the fragments that can now be sent.
    pub(crate) fn finish(&mut self, id: OrderId) -> Vec<Fragment> {
        let Entry::Occupied(mut node) = self.nodes.entry(id) else { panic!("{UNFINISHED}") };
        node.get_mut().fragments -= 1;
        let (mut next, 0) = (Vec::new(), node.get().fragments) else { return Vec::new() };
        let OrderNode { keys, followers, .. } = node.remove();
        if let Some(key) = keys.first().filter(|key| self.latest_row.get(*key) == Some(&id)) {
            self.latest_row.remove(key);
        }
        for key in keys.iter() {
            if let Some((key, later)) = self.latest.remove_entry(key).filter(|it| it.1 != id) {
                self.latest.insert(key, later);
            }
        }
        for follower in followers {
            // A follower that was in the same call may have finished just before this node.
            let Some(node) = self.nodes.get_mut(&follower) else { continue };
            node.waits -= 1;
            if node.waits == 0 {
                next.append(&mut node.held_back);
            }
        }
        next
    }

    fn node(&mut self, id: OrderId) -> &mut OrderNode {
        self.nodes.get_mut(&id).expect(UNFINISHED)
    }
}

#[cfg(test)]
impl Order {
    /// Checks that each wait will end, and returns the fragments that are held back.
    pub(crate) fn check(&self) -> impl Iterator<Item = &Fragment> {
        let mut waits = HashMap::<OrderId, usize>::default();
        let followers = self.nodes.values().flat_map(|node| &node.followers);
        followers.for_each(|id| *waits.entry(*id).or_default() += 1);
        for (id, node) in &self.nodes {
            assert_eq!(node.waits, waits.get(id).copied().unwrap_or(0));
            assert!(node.waits > 0 || node.held_back.is_empty());
        }
        let mut latest = self.latest.iter().chain(&self.latest_row);
        assert!(latest.all(|(key, id)| self.nodes[id].keys.contains(key)));
        self.nodes.values().flat_map(|node| &node.held_back)
    }
}

const UNFINISHED: &str = "a node lasts until its last fragment is finished";
