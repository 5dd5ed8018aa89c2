//! What a user has asked for, before it is checked: the keys, the mode of each, and whether all are
//! needed.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use super::batch::Batch;
use super::{limits, ticket};
use crate::api::permit::Permit;
use crate::manager::Goal;
use crate::protocol::{
    Error, ErrorKind, Key, Keys, Portion, RequestedMode, RequestedModes, Result,
};

#[derive(Debug)]
pub(crate) struct Spec {
    exclusive: Batch,
    shared: Option<Box<Batch>>,
    permits: Vec<Permit>,
    at_most: Option<usize>,
    ticket: Option<String>,
}

impl Spec {
    pub(crate) fn all(exclusive: Batch) -> Self {
        Self { exclusive, shared: None, permits: Vec::new(), at_most: None, ticket: None }
    }

    pub(crate) fn any(candidates: Batch, at_most: usize) -> Self {
        Self { at_most: Some(at_most), ..Self::all(candidates) }
    }

    pub(crate) fn resume(&mut self, ticket: &str) {
        self.ticket = Some(ticket.to_owned());
    }

    /// The keys that are added from now on are shared.
    pub(crate) fn turn_to_shared(&mut self) {
        self.shared.get_or_insert_with(|| Batch::new(self.exclusive.max_keys()).into());
    }

    pub(crate) fn extend(&mut self, keys: impl IntoIterator<Item: Display>) {
        self.shared.as_deref_mut().unwrap_or(&mut self.exclusive).extend(keys);
    }

    pub(crate) fn add_permit(&mut self, permit: Permit) {
        self.permits.push(permit);
    }

    pub(crate) fn finish(self) -> Result<(Keys, RequestedModes, Goal)> {
        let Self { exclusive, shared, permits, at_most, ticket } = self;
        let (max_keys, keys) = (exclusive.max_keys(), exclusive.finish()?);
        let shared = shared.map(|batch| batch.finish()).transpose()?;
        match (at_most, ticket) {
            (None, None) => {
                mix(keys, shared, permits, max_keys).map(|(keys, modes)| (keys, modes, Goal::All))
            }
            (Some(at_most), None) if shared.is_none() && permits.is_empty() => {
                let mut sorted = if at_most == 0 { Vec::new() } else { keys.to_vec() };
                sorted.sort_unstable();
                Ok((sorted.into(), RequestedModes::EMPTY, Goal::Any { candidates: keys, at_most }))
            }
            (None, Some(ticket)) if permits.is_empty() => {
                let (keys, modes) = mix(keys, shared, permits, max_keys)?;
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

/// Merges the keys of every mode into one sorted batch. A key that is exclusive needs no other mode.
fn mix(
    exclusive: Keys,
    shared: Option<Keys>,
    permits: Vec<Permit>,
    max_keys: usize,
) -> Result<(Keys, RequestedModes)> {
    if shared.is_none() && permits.is_empty() {
        return Ok((exclusive, RequestedModes::EMPTY));
    }
    let (shared, mut modes) = (shared.unwrap_or_default(), add_up(permits)?);
    let is_exclusive = |key: &Key| exclusive.binary_search(key).is_ok();
    for (key, wanted) in &modes {
        let is_shared = shared.binary_search(key).is_ok();
        if wanted.is_rate() && (is_shared || is_exclusive(key)) {
            return Err(Error::clash(key, "in one batch"));
        } else if is_shared && !is_exclusive(key) {
            let fix = "is both shared and a permit in one batch; choose one";
            return Err(Error::on_key(ErrorKind::InvalidInput, key, fix));
        }
    }
    modes.extend(shared.iter().map(|key| (key.clone(), RequestedMode::Shared)));
    modes.retain(|(key, wanted)| wanted.weight() > 0 && !is_exclusive(key));
    modes.sort();
    limits::check_key_count(exclusive.len() + modes.len(), max_keys)?;
    let mut keys = Vec::from_iter(exclusive.iter().chain(modes.iter().map(|it| &it.0)).cloned());
    keys.sort();
    Ok((keys.into(), RequestedModes::new(modes)))
}

/// Checks the permits, and makes one of those that have the same key.
fn add_up(permits: Vec<Permit>) -> Result<Vec<(Key, RequestedMode)>> {
    let mut sums = BTreeMap::<Key, (u32, Option<Duration>, u64)>::new();
    for Permit { key, limit, weight, window } in permits {
        let key = key?;
        window.map_or(Ok(()), |window| limits::check_span("per", window))?;
        let (first_limit, first_window, sum) =
            sums.entry(key.clone()).or_insert((limit, window, 0));
        if first_window.is_some() != window.is_some() {
            return Err(Error::clash(&key, "in one batch"));
        } else if (*first_limit, *first_window) != (limit, window) {
            let fix = "has two different limits in one batch; give it one, or give each limit its own key";
            return Err(Error::on_key(ErrorKind::InvalidInput, &key, fix));
        }
        *sum += u64::from(weight);
        limits::check_permit(&key, limit, *sum)?;
    }
    let wanted = |(key, (limit, window, sum)): (Key, (_, Option<Duration>, _))| {
        let portion = Portion { limit, weight: sum as u32 };
        // Redis counts in milliseconds, and a window must not come out shorter.
        let window =
            window.map(|it| Duration::from_millis(it.as_nanos().div_ceil(1_000_000) as u64));
        (key, window.map_or(RequestedMode::Permit(portion), |it| RequestedMode::Rate(portion, it)))
    };
    Ok(sums.into_iter().map(wanted).collect())
}
