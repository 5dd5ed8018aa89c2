//! The scripts, one for each kind of call. Each gives its arguments and its reply at its top.

mod decode;
mod encode;
#[cfg(test)]
mod replay;

use std::sync::Arc;

use super::names::Names;
use crate::store::CallKind;
use crate::store::record::Identity;

pub(super) struct Scripts {
    pub(super) names: Names,
    pub(super) identity: Arc<Identity>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Hash,
    /// Unlike `SCRIPT LOAD`, this needs only the one server, and no further rights.
    Source,
}

impl Scripts {
    pub(super) fn new(prefix: &str, identity: Arc<Identity>) -> Self {
        Self { names: Names::new(prefix), identity }
    }
}

fn source(kind: CallKind) -> &'static str {
    macro_rules! joined {
        ($($file:literal),*) => { concat!($(include_str!($file)),*) };
    }
    match kind {
        CallKind::Lock => joined!("shares.lua", "queues.lua", "lock.lua"),
        CallKind::Renew => joined!("shares.lua", "renew.lua"),
        CallKind::Beat => joined!("shares.lua", "queues.lua", "beat.lua"),
        CallKind::Admin => joined!("shares.lua", "queues.lua", "admin.lua"),
    }
}
