//! What a store reports without being asked.

use std::sync::Arc;
use std::time::Duration;

use super::identity::Token;
use super::keys::Key;
use super::priority::Priority;
use super::probe::{Probe, WantedKeys};
use super::slot::ServerId;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Signal {
    /// The key may have room, and this locker heads its queue with this priority.
    Wake(Key, Priority),
    /// This locker's bid has been granted the key with this fence, and its row is gone.
    BidWon { key: Key, token: Token, fence: u64 },
    /// Another locker's waiter wants these keys, in these modes, and this locker holds them.
    Probed(Arc<Probe>, WantedKeys),
    /// Wake-ups have started or stopped arriving from a server.
    Listening(ServerId, bool),
    /// A server may have lost keys, as when a connection has ended or a grace has begun. It is
    /// `None` if any key may be affected, as when the server is no longer a primary.
    MayHaveForgotten(Option<ServerId>),
    /// The store is a cluster, and these are the owners of its slots.
    Owners(Arc<[ServerId]>),
    /// One of a cluster's primaries has just read its clock, which showed `micros` since 1970.
    Clock { server: ServerId, micros: u64, round_trip: Duration },
}
