//! The scripts, one for each kind of call. Each gives its arguments and its reply at its top.

mod decode;
mod encode;
#[cfg(test)]
mod replay;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::names::Names;
use crate::store::CallKind;
use crate::store::record::Identity;

pub(super) struct Scripts {
    pub(super) names: Names,
    pub(super) identity: Arc<Identity>,
    /// Cleared by the first server that lacks the command, or denies it.
    use_msetex: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Hash,
    /// Unlike `SCRIPT LOAD`, this needs only the one server, and no further rights.
    Source,
}

impl Scripts {
    pub(super) fn new(prefix: &str, identity: Arc<Identity>) -> Self {
        Self { names: Names::new(prefix), identity, use_msetex: AtomicBool::new(true) }
    }
}

fn source(kind: CallKind) -> &'static str {
    match kind {
        CallKind::Lock => concat!(include_str!("queues.lua"), include_str!("lock.lua")),
        CallKind::Renew => include_str!("renew.lua"),
        CallKind::Beat => concat!(include_str!("queues.lua"), include_str!("beat.lua")),
        CallKind::Admin => concat!(include_str!("queues.lua"), include_str!("admin.lua")),
    }
}
