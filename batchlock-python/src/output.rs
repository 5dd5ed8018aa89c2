//! What calls return to Python. A struct becomes a `dict`, and a time becomes seconds.

#![expect(clippy::disallowed_macros, reason = "`intern_names` makes the derived names on import")]

use std::time::UNIX_EPOCH;

use batchlock::{Holder, Stats};
use pyo3::prelude::*;

#[derive(Clone, IntoPyObject)]
pub enum Output {
    Nothing(()),
    Flag(bool),
    Count(usize),
    Text(String),
    Holders(Vec<HolderFields>),
}

#[derive(Clone, Default, IntoPyObject)]
pub struct HolderFields {
    key: String,
    mode: String,
    weight: u32,
    value: Option<String>,
    ttl: Option<f64>,
    host: Option<String>,
    pid: Option<u32>,
    label: Option<String>,
    acquired_at: Option<f64>,
}

#[derive(Default, IntoPyObject)]
pub struct StatsFields {
    held: u64,
    waiting: u64,
    granted: u64,
    busy: u64,
    lost: u64,
    waited: f64,
}

/// Has pyo3 make the names of the fields now, and not on their first use.
pub fn intern_names(py: Python<'_>) -> PyResult<()> {
    (HolderFields::default(), StatsFields::default()).into_pyobject(py).map(drop)
}

impl From<&Holder> for HolderFields {
    fn from(holder: &Holder) -> Self {
        let since_1970 = holder.acquired_at().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        Self {
            key: holder.key().into(),
            mode: format!("{:?}", holder.mode()).to_lowercase(),
            weight: holder.weight(),
            value: holder.value().map(String::from),
            ttl: holder.ttl().map(|it| it.as_secs_f64()),
            host: holder.host().map(String::from),
            pid: holder.pid(),
            label: holder.label().map(String::from),
            acquired_at: since_1970.map(|it| it.as_secs_f64()),
        }
    }
}

impl From<Stats> for StatsFields {
    fn from(stats: Stats) -> Self {
        Self {
            held: stats.held(),
            waiting: stats.waiting(),
            granted: stats.granted(),
            busy: stats.busy(),
            lost: stats.lost(),
            waited: stats.waited().as_secs_f64(),
        }
    }
}
