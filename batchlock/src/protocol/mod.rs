//! The vocabulary that every layer shares: keys, modes, operations, holders, errors, and the
//! interface to a store. It depends on no other layer.

mod call;
mod diagnosis;
mod error;
mod holder;
mod identity;
pub(crate) mod keys;
mod mode;
mod op;
mod priority;
mod probe;
mod recovery;
mod signal;
mod slot;
mod store;
mod timing;
mod ttl;
mod verdict;

pub(crate) use self::call::{Call, CallKind, Fault, Reply, Route};
pub use self::diagnosis::Diagnosis;
pub use self::error::{Error, ErrorKind, Result};
pub use self::holder::Holder;
pub(crate) use self::holder::{HolderDetails, HolderId, LeaseSummary};
pub(crate) use self::identity::{Identity, Label, Owner, Process, RequestId, Token};
pub(crate) use self::keys::{Key, KeyMap, Keys};
pub use self::mode::Mode;
pub(crate) use self::mode::{Portion, RequestedMode, RequestedModes, Usage};
pub(crate) use self::op::{
    Acquire, Action, Admin, Heartbeat, IfRefused, Op, Release, Renew, SetRow, Share, Take,
};
pub(crate) use self::priority::Priority;
pub(crate) use self::probe::{ChainLink, Probe, SendProbe, Seniority, WantedKeys};
pub(crate) use self::recovery::{
    Generation, Incarnation, Issuer, LeaseFences, LeaseRecord, MoveKind, Provenance, Source,
    Ticket, VoterTrust,
};
pub(crate) use self::signal::Signal;
pub(crate) use self::slot::{SLOT_COUNT, ServerId, Slot, hash_tag, slot, slot_of};
pub(crate) use self::store::{Capabilities, Feature, SignalSender, Store, StoreId, since_1970};
pub(crate) use self::timing::{
    BID_TTL, HEARTBEAT_INTERVAL, HEARTBEAT_TTL, NEAR_EXPIRY, REPOST_INTERVAL, ROW_TTL,
};
pub(crate) use self::ttl::{Expiry, MAX_SPAN, safe_until, ttl_for};
pub(crate) use self::verdict::{Observation, QueueEntry, Verdict};
