//! The scripts: one for each kind of call, and two for recovery. Each describes its arguments and
//! its reply at its top.

use std::sync::Arc;

use once_cell::race::OnceBox;
use redis::Script;

use crate::protocol::{CallKind, Identity};
use crate::stores::redis::names::Names;

pub(crate) const RESTORE: &str = concat!(include_str!("shares.lua"), include_str!("restore.lua"));
pub(crate) const MARKER: &str = include_str!("marker.lua");

pub(crate) struct Scripts {
    pub(crate) names: Names,
    pub(crate) identity: Arc<Identity>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Hash,
    /// The script's source is sent with `EVAL`. Unlike `SCRIPT LOAD`, that needs only the one
    /// server and no further right.
    Source,
}

impl Scripts {
    pub(crate) fn new(prefix: &str, identity: Arc<Identity>) -> Self {
        Self { names: Names::new(prefix), identity }
    }
}

pub(crate) fn source(kind: CallKind) -> &'static str {
    macro_rules! joined {
        ($($file:literal),*) => { concat!($(include_str!($file)),*) };
    }
    match kind {
        CallKind::Lock => {
            joined!("micros.lua", "single.lua", "shares.lua", "queues.lua", "lock.lua")
        }
        CallKind::Renew => joined!("shares.lua", "renew.lua"),
        CallKind::Heartbeat => joined!("micros.lua", "shares.lua", "queues.lua", "heartbeat.lua"),
        CallKind::Probe => joined!("shares.lua", "probe.lua"),
        CallKind::Admin => joined!("micros.lua", "shares.lua", "queues.lua", "admin.lua"),
    }
}

pub(super) fn hash(kind: CallKind) -> &'static str {
    // A `OnceBox` takes no lock, so a `fork` cannot leave it locked.
    static HASHED: OnceBox<[Script; 5]> = OnceBox::new();
    let scripts = HASHED.get_or_init(|| CallKind::ALL.map(source).map(Script::new).into());
    scripts[kind as usize].get_hash()
}

pub(super) fn restore_hash() -> &'static str {
    static HASHED: OnceBox<Script> = OnceBox::new();
    HASHED.get_or_init(|| Script::new(RESTORE).into()).get_hash()
}
