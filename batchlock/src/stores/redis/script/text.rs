//! Writes and reads the texts that scripts only pass on or match: a mode, and a probe.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::protocol::{
    ChainLink, Key, Mode, Portion, Priority, Probe, Process, RequestId, RequestedMode, Seniority,
    WantedKeys,
};

/// It comes before each field of a probe. It never occurs in UTF-8, so no key or label can forge a field,
/// and earlier releases ignore the message.
const SEPARATOR: u8 = 0xff;
const PROBE_VERSION: &str = "probe/1";

/// A mode as `shares.lua` reads it.
pub(super) struct Wanted(pub(super) RequestedMode);

impl Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.mode().name())?;
        if let Some(Portion { limit, weight }) = self.0.portion() {
            write!(f, ":{limit}:{weight}")?;
        }
        match self.0 {
            RequestedMode::Rate(_, window) => write!(f, ":{}", window.as_millis()),
            _ => Ok(()),
        }
    }
}

/// Reads a mode that a probe can have, which is any but a rate.
fn read_wanted(text: &str) -> Option<RequestedMode> {
    let mut fields = text.split(':');
    match Mode::from_name(fields.next()?)? {
        Mode::Exclusive => Some(RequestedMode::Exclusive),
        Mode::Shared => Some(RequestedMode::Shared),
        Mode::Permit => {
            let (limit, weight) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            (1..=limit)
                .contains(&weight)
                .then_some(RequestedMode::Permit(Portion { limit, weight }))
        }
        Mode::Rate => None,
    }
}

pub(super) fn write_probe(Probe { origin, round, hops, held, path }: &Probe) -> Vec<u8> {
    let mut text = Vec::new();
    let mut add = |fields: &[&dyn Display]| {
        fields
            .iter()
            .for_each(|it| text.extend([SEPARATOR].into_iter().chain(it.to_string().bytes())));
    };
    add(&[
        &PROBE_VERSION,
        &origin.priority.0,
        &origin.locker,
        &origin.id.0,
        round,
        hops,
        &held.len(),
    ]);
    held.iter().for_each(|key| add(&[key]));
    add(&[&path.len()]);
    for ChainLink { locker, process, key, hold, hold_label, waiter, waiter_label } in path {
        add(&[locker, process, key, &hold.0, hold_label, &waiter.0, waiter_label]);
    }
    text
}

/// Reads a message of `probe.lua`. `key_of` takes the prefix off a key's full name.
pub(super) fn read_probe(
    message: &[u8],
    key_of: impl Fn(&[u8]) -> Option<Key>,
) -> Option<(Probe, WantedKeys)> {
    let fields = &mut message.strip_prefix(&[SEPARATOR])?.split(|byte| *byte == SEPARATOR);
    (next::<String>(fields)? == PROBE_VERSION).then_some(())?;
    let (priority, locker) = (Priority(next(fields)?), next::<String>(fields)?.into());
    let origin = Seniority { priority, locker, id: RequestId(next(fields)?) };
    let (round, hops) = (next(fields)?, next(fields)?);
    let held = (0..next::<u32>(fields)?).map(|_| next::<String>(fields).map(Key::from));
    let held = held.collect::<Option<Vec<_>>>()?.into();
    let path = (0..next::<u32>(fields)?).map(|_| read_link(fields)).collect::<Option<_>>()?;
    let mut wants = Vec::new();
    while let Some(wanted) = next::<String>(fields) {
        wants.push((key_of(fields.next()?)?, read_wanted(&wanted)?));
    }
    Some((Probe { origin, round, hops, held, path }, wants))
}

fn read_link<'a>(fields: &mut impl Iterator<Item = &'a [u8]>) -> Option<ChainLink> {
    Some(ChainLink {
        locker: next::<String>(fields)?.into(),
        process: Process::parse(&next::<String>(fields)?)?,
        key: next::<String>(fields)?.into(),
        hold: RequestId(next(fields)?),
        hold_label: next(fields)?,
        waiter: RequestId(next(fields)?),
        waiter_label: next(fields)?,
    })
}

fn next<'a, T: FromStr>(fields: &mut impl Iterator<Item = &'a [u8]>) -> Option<T> {
    str::from_utf8(fields.next()?).ok()?.parse().ok()
}
