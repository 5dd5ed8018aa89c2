//! What a request names: its keys, the way that it wants each, and whether it wants all of them.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::keys::{Batch, Key, Keys};
use super::{limits, voucher};
use crate::engine::Goal;
use crate::store::{Way, Ways};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct Wish {
    exclusive: Batch,
    others: Vec<(Way, Batch)>,
    at_most: Option<usize>,
    voucher: Option<String>,
}

impl Wish {
    pub(crate) fn all(exclusive: Batch) -> Self {
        Self { exclusive, others: Vec::new(), at_most: None, voucher: None }
    }

    pub(crate) fn any(candidates: Batch, at_most: usize) -> Self {
        Self { at_most: Some(at_most), ..Self::all(candidates) }
    }

    pub(crate) fn resume(&mut self, voucher: &str) {
        self.voucher = Some(voucher.to_owned());
    }

    /// The keys that are added from now on are wanted this way.
    pub(crate) fn turn_to(&mut self, way: Way) {
        self.others.push((way, Batch::new(self.exclusive.max_keys())));
    }

    pub(crate) fn extend(&mut self, keys: impl IntoIterator<Item: Display>) {
        self.others.last_mut().map_or(&mut self.exclusive, |(_, batch)| batch).extend(keys);
    }

    pub(crate) fn finish(self) -> Result<(Keys, Ways, Goal)> {
        let Self { exclusive, others, at_most, voucher } = self;
        let (max_keys, keys) = (exclusive.max_keys(), exclusive.finish()?);
        match (at_most, voucher, others.is_empty()) {
            (None, None, true) => Ok((keys, Ways::EMPTY, Goal::All)),
            (None, None, false) => mix(keys, others, max_keys),
            (Some(at_most), None, true) => {
                let mut sorted = if at_most == 0 { Vec::new() } else { keys.to_vec() };
                sorted.sort_unstable();
                Ok((sorted.into(), Ways::EMPTY, Goal::Any { order: keys, at_most }))
            }
            (None, Some(voucher), true) => {
                let owner = voucher::read(&voucher, &keys)?;
                Ok((keys, Ways::EMPTY, Goal::Resume(owner)))
            }
            _ => Err(Error::invalid(
                "lock_any and resume do not combine with each other, shared or permit; \
                 make a request for each",
            )),
        }
    }
}

fn mix(exclusive: Keys, others: Vec<(Way, Batch)>, max_keys: usize) -> Result<(Keys, Ways, Goal)> {
    let mut ways = BTreeMap::<Key, Way>::new();
    for (way, batch) in others {
        if let Way::Permit(limit) = way {
            limits::check_permits(limit)?;
        }
        for key in batch.finish()?.iter().filter(|key| exclusive.binary_search(key).is_err()) {
            match ways.insert(key.clone(), way) {
                Some(Way::Permit(other)) if way != Way::Permit(other) && way != Way::Shared => {
                    let fix = "has two different limits in one batch; give it one";
                    return Err(Error::on_key(ErrorKind::InvalidInput, key, fix));
                }
                Some(other) if other != way => {
                    let fix = "is both shared and a permit in one batch; choose one";
                    return Err(Error::on_key(ErrorKind::InvalidInput, key, fix));
                }
                _ => {}
            }
        }
        limits::check_key_count(exclusive.len() + ways.len(), max_keys)?;
    }
    let mut keys = Vec::from_iter(exclusive.iter().chain(ways.keys()).cloned());
    keys.sort();
    Ok((keys.into(), Ways::new(ways.into_iter().collect()), Goal::All))
}
