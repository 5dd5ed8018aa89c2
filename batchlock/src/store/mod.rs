//! Where locks are kept: in Redis, or in this process's memory.

mod call;
pub(crate) mod memory;
mod op;
mod quorum;
pub(crate) mod record;
pub(crate) mod redis;
mod slot;
mod way;

use std::time::{Duration, SystemTime};

pub(crate) use self::call::{Call, CallKind, Fault, Reply, Route, Signal};
pub(crate) use self::op::{
    Acquire, Action, Admin, Beat, Label, Occupant, Op, Rank, Release, Renew, SetRow, Share,
    Sighting, Take, Token, Verdict, Waiting,
};
pub(crate) use self::quorum::{Life, Lives, Member, Members, Quorum};
pub(crate) use self::slot::{ServerId, Slot, slot_of};
pub(crate) use self::way::{Usage, Way, Ways};

pub(crate) type Signals = tokio::sync::mpsc::UnboundedSender<(Member, Signal)>;

pub(crate) fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
