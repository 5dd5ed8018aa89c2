//! The names of the keys and channels that are used in Redis.

use parking_lot::Mutex;

use crate::protocol::{Key, Slot, hash_tag, slot};

type SlotName = (Option<Slot>, Vec<u8>);

pub(super) struct Names {
    pub(super) prefix: String,
    fence: Helper,
    queues: Helper,
    ledger: Helper,
    /// The latest name of each node's marker, and its slot. A name takes milliseconds to find.
    markers: Mutex<foldhash::HashMap<u64, SlotName>>,
}

impl Names {
    pub(super) fn new(prefix: &str) -> Self {
        Self {
            prefix: prefix.to_owned(),
            fence: Helper::new(prefix, "fence"),
            queues: Helper::new(prefix, "lines"),
            ledger: Helper::new(prefix, "restored"),
            markers: Mutex::default(),
        }
    }

    /// The queues and the fence counter that serve `slot`, or the whole server.
    pub(super) fn helpers(&self, slot: Option<Slot>) -> [Vec<u8>; 2] {
        [self.queues.name(slot), self.fence.name(slot)]
    }

    /// The ledger of restored leases and the fence counter that serve `slot`, or the whole server.
    pub(super) fn restore_helpers(&self, slot: Option<Slot>) -> [Vec<u8>; 2] {
        [self.ledger.name(slot), self.fence.name(slot)]
    }

    /// The marker of a lone server, or of the cluster's `node` that owns `slot`. A slot that moves
    /// takes its marker along, and that must not pass for the marker of its new owner.
    pub(super) fn marker(&self, slot: Option<Slot>, node: Option<u64>) -> Vec<u8> {
        let Some(node) = node else { return Helper::new(&self.prefix, "marker").name(slot) };
        let find = || (slot, Helper::new(&self.prefix, &format!("marker:{node:x}")).name(slot));
        let mut markers = self.markers.lock();
        let known = markers.remove(&node).filter(|known| known.0 == slot);
        markers.entry(node).or_insert(known.unwrap_or_else(find)).1.clone()
    }

    /// A key that nobody else uses. Everything after the prefix is random, so it lands on a random
    /// shard under any sharding rule.
    pub(super) fn scratch(&self) -> Vec<u8> {
        let random = std::iter::repeat_with(|| fastrand::alphanumeric() as u8).take(20);
        self.prefix.bytes().chain([0xff]).chain(random).collect()
    }

    /// Where the scripts send a locker's wake-ups.
    pub(super) fn channel(&self, locker: &str) -> String {
        format!("{}wake:{locker}", self.prefix)
    }

    /// The user's key that `name` stands for, or `None` for a helper key.
    pub(super) fn key(&self, name: &[u8]) -> Option<Key> {
        let key = str::from_utf8(name).ok()?.strip_prefix(&self.prefix)?;
        (!key.is_empty()).then(|| key.into())
    }

    /// A `SCAN` pattern for the keys that start with `start`, taken literally.
    pub(super) fn pattern(&self, start: &str) -> String {
        let mut pattern = String::new();
        for character in self.prefix.chars().chain(start.chars()) {
            if matches!(character, '*' | '?' | '[' | ']' | '\\') {
                pattern.push('\\');
            }
            pattern.push(character);
        }
        pattern + "*"
    }
}

/// A helper key: `<prefix>\xff<role>`, followed by `{<n>}` for the least `n` that puts it in the
/// slot it serves. No text has the byte `\xff`, so no user's key can take its name.
struct Helper {
    stem: Vec<u8>,
    search: Mutex<TagSearch>,
}

/// The search for each slot's `n`, run only as far as it has been needed.
#[derive(Default)]
struct TagSearch {
    next: u32,
    found: foldhash::HashMap<Slot, u32>,
}

impl Helper {
    fn new(prefix: &str, role: &str) -> Self {
        let stem = [prefix.as_bytes(), b"\xff", role.as_bytes()].concat();
        Self { stem, search: Mutex::default() }
    }

    fn name(&self, wanted: Option<Slot>) -> Vec<u8> {
        // The room is for a tag, so that adding one does not allocate again.
        let mut name = Vec::with_capacity(self.stem.len() + 12);
        name.extend_from_slice(&self.stem);
        // A hash tag in the prefix already puts every key in one slot.
        let Some(wanted) = wanted.filter(|_| hash_tag(&self.stem).is_none()) else { return name };
        let TagSearch { next, found } = &mut *self.search.lock();
        loop {
            let known = found.get(&wanted).copied();
            name.truncate(self.stem.len());
            for part in ["{", itoa::Buffer::new().format(known.unwrap_or(*next)), "}"] {
                name.extend_from_slice(part.as_bytes());
            }
            if known.is_some() {
                return name;
            }
            found.entry(slot(&name)).or_insert(*next);
            *next += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::SLOT_COUNT;

    #[test]
    fn helpers_reach_every_slot_whatever_braces_the_prefix_has() {
        for prefix in ["", "lock:", "open{", "empty{}", "}"] {
            let names = Names::new(prefix);
            for wanted in 0..SLOT_COUNT as Slot {
                assert_eq!(names.helpers(Some(wanted)).map(|name| slot(&name)), [wanted; 2]);
            }
            // Every locker must get the same refusal from a server that minds slots, or they
            // would wait in different queues.
            let [queues, fence] = names.helpers(None);
            assert_ne!(slot(&fence), slot(&queues));
        }
    }

    #[test]
    fn stored_helper_names_never_change() {
        let names = Names::new("lock:");
        assert_eq!(names.helpers(None), [b"lock:\xfflines", b"lock:\xfffence"]);
        assert_eq!(names.helpers(Some(slot(b"7"))), [b"lock:\xfflines{7}", b"lock:\xfffence{7}"]);
        assert_eq!(Names::new("{a}").helpers(Some(slot(b"a")))[1], b"{a}\xfffence");
    }
}
