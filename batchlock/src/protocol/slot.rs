//! Redis Cluster's hash slots.

pub(crate) type Slot = u16;

/// Names one of a cluster's primaries by the lowest slot that it owns, so a failover changes no
/// name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ServerId(pub(crate) Slot);

pub(crate) const SLOT_COUNT: usize = 16384;

pub(crate) fn slot_of(prefix: &str, key: &str) -> Slot {
    slot([prefix, key].concat().as_bytes())
}

pub(crate) fn slot(name: &[u8]) -> Slot {
    crc16::State::<crc16::XMODEM>::calculate(hash_tag(name).unwrap_or(name)) % SLOT_COUNT as Slot
}

pub(crate) fn hash_tag(name: &[u8]) -> Option<&[u8]> {
    let rest = &name[name.iter().position(|byte| *byte == b'{')? + 1..];
    Some(&rest[..rest.iter().position(|byte| *byte == b'}')?]).filter(|tag| !tag.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_match_the_cluster_specification() {
        assert_eq!(slot(b"123456789"), 0x31C3);
        assert_eq!(slot(b"{user1000}.following"), slot(b"user1000"));
        assert_eq!(slot(b"foo{{bar}}zap"), slot(b"{bar"));
        assert_ne!(slot(b"foo{}{bar}"), slot(b"bar"));
    }
}
