//! Who holds, who waits, and what to send next: a state machine with no I/O and no clock.
//!
//! Inputs come with the current time. [`Engine::poll_output`] gives what happened to requests,
//! [`Engine::poll_calls`] the calls to send, and [`Engine::deadline`] when time next matters.
//!
//! | Part | Owns |
//! |---|---|
//! | [`lock_table`] | each key's claims and local queue, the kept keys, and the rule for granting |
//! | [`waiter`] | the requests that wait, and their attempts |
//! | [`pickers`] | the order in which requests for any of their keys take turns |
//! | [`holds`] | the requests that were granted, and their loss |
//! | [`leases`] | tokens, the keys that bear them, and renewal |
//! | [`queues`] | this locker's rows in the store's queues |
//! | [`dispatch`] | the operations on their way to the store and back, and each server's load |
//! | [`deadlocks`] | which holds have nested waiters, and the search for a cycle among them |
//!
//! Only a part changes its own state. It returns what happened, and [`router`] passes that on. An
//! id from outside may be stale. A stale one inside is a bug, and panics.

mod answer;
mod deadlocks;
mod dispatch;
mod holds;
mod leases;
mod lock_table;
mod obstacle;
mod output;
mod pickers;
mod queues;
mod request;
mod router;
#[cfg(test)]
mod simulation;
mod slots;
#[cfg(test)]
mod structure;
#[cfg(test)]
mod testing;
mod ticket;
mod timers;
mod ttl;
mod waiter;

pub(crate) use self::answer::{Answer, Fences};
pub(crate) use self::dispatch::{SentCall, WINDOW};
pub(crate) use self::obstacle::Obstacle;
pub(crate) use self::output::{Output, Report};
pub(crate) use self::queues::BEAT;
pub(crate) use self::request::{
    Caller, Ending, Executor, Goal, Nesting, Options, Request, RequestId,
};
pub(crate) use self::router::{Engine, Settings};
pub(crate) use self::ttl::Expiry;
