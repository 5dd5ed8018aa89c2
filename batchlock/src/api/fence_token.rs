//! Writes the text that `batchlock_fence` reads. `docs/stored-format.md` describes it.

use sha1_smol::Sha1;

use crate::protocol::Mode;

const HASH_DIGITS: usize = 32;

/// Each of `keys` comes with its mode and its fence. The entries are sorted by hash, which is the
/// order in which the database locks its rows.
pub(super) fn write<'a>(prefix: &str, keys: impl Iterator<Item = (&'a str, Mode, u64)>) -> String {
    let entry = |(key, mode, fence): (&str, Mode, u64)| {
        let letter = match mode {
            Mode::Exclusive => 'x',
            Mode::Shared => 's',
            Mode::Permit | Mode::Rate => return None,
        };
        let mut hash = Sha1::from(prefix);
        hash.update(key.as_bytes());
        Some(format!("{}{letter}{fence:016}:", &hash.digest().to_string()[..HASH_DIGITS]))
    };
    let mut entries = Vec::from_iter(keys.filter_map(entry));
    entries.sort_unstable();
    format!("batchlock1:{}end", entries.concat())
}
