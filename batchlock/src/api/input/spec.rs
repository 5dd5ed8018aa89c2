//! What a user has asked for, before it is checked: the keys, the mode of each, and whether all are
//! needed.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::batch::Batch;
use super::{limits, ticket};
use crate::manager::Goal;
use crate::protocol::{Error, ErrorKind, Key, Keys, Mode, RequestedMode, RequestedModes, Result};

#[derive(Debug)]
pub(crate) struct Spec {
    exclusive: Batch,
    others: Vec<(RequestedMode, Batch)>,
    at_most: Option<usize>,
    ticket: Option<String>,
}

impl Spec {
    pub(crate) fn all(exclusive: Batch) -> Self {
        Self { exclusive, others: Vec::new(), at_most: None, ticket: None }
    }

    pub(crate) fn any(candidates: Batch, at_most: usize) -> Self {
        Self { at_most: Some(at_most), ..Self::all(candidates) }
    }

    pub(crate) fn resume(&mut self, ticket: &str) {
        self.ticket = Some(ticket.to_owned());
    }

    /// The keys that are added from now on are wanted in this mode.
    pub(crate) fn turn_to(&mut self, wanted: RequestedMode) {
        self.others.push((wanted, Batch::new(self.exclusive.max_keys())));
    }

    pub(crate) fn extend(&mut self, keys: impl IntoIterator<Item: Display>) {
        self.others.last_mut().map_or(&mut self.exclusive, |(_, batch)| batch).extend(keys);
    }

    pub(crate) fn finish(self) -> Result<(Keys, RequestedModes, Goal)> {
        let Self { exclusive, others, at_most, ticket } = self;
        let (max_keys, keys) = (exclusive.max_keys(), exclusive.finish()?);
        let has_permit = others.iter().any(|(wanted, _)| wanted.mode() == Mode::Permit);
        match (at_most, ticket) {
            (None, None) => {
                mix(keys, others, max_keys).map(|(keys, modes)| (keys, modes, Goal::All))
            }
            (Some(at_most), None) if others.is_empty() => {
                let mut sorted = if at_most == 0 { Vec::new() } else { keys.to_vec() };
                sorted.sort_unstable();
                Ok((sorted.into(), RequestedModes::EMPTY, Goal::Any { candidates: keys, at_most }))
            }
            (None, Some(ticket)) if !has_permit => {
                let (keys, modes) = mix(keys, others, max_keys)?;
                let ticket = ticket::read(&ticket, &keys, &modes)?;
                Ok((keys, modes, Goal::Resume(ticket.into())))
            }
            _ => Err(Error::invalid(
                "lock_any and resume do not combine with each other or with permit, nor lock_any \
                 with shared; make a request for each",
            )),
        }
    }
}

/// Merges the keys of every mode into one sorted batch.
fn mix(
    exclusive: Keys,
    others: Vec<(RequestedMode, Batch)>,
    max_keys: usize,
) -> Result<(Keys, RequestedModes)> {
    if others.is_empty() {
        return Ok((exclusive, RequestedModes::EMPTY));
    }
    let mut modes = BTreeMap::<Key, RequestedMode>::new();
    for (wanted, batch) in others {
        if let RequestedMode::Permit(limit) = wanted {
            limits::check_permits(limit)?;
        }
        for key in batch.finish()?.iter().filter(|key| exclusive.binary_search(key).is_err()) {
            match modes.insert(key.clone(), wanted) {
                Some(RequestedMode::Permit(other))
                    if wanted != RequestedMode::Permit(other)
                        && wanted != RequestedMode::Shared =>
                {
                    let fix = "has two different limits in one batch; give it one";
                    return Err(Error::on_key(ErrorKind::InvalidInput, key, fix));
                }
                Some(other) if other != wanted => {
                    let fix = "is both shared and a permit in one batch; choose one";
                    return Err(Error::on_key(ErrorKind::InvalidInput, key, fix));
                }
                _ => {}
            }
        }
        limits::check_key_count(exclusive.len() + modes.len(), max_keys)?;
    }
    let mut keys = Vec::from_iter(exclusive.iter().chain(modes.keys()).cloned());
    keys.sort();
    Ok((keys.into(), RequestedModes::new(modes.into_iter().collect())))
}
