//! Short ways to write the values that the parts' tests need.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::answer::Answer;
use super::leases::{Leases, Taken};
use super::request::{Ancestors, Caller, Goal, Nesting, Options, Request, RequestId};
use super::slots::Slots;
use super::ticket::Ticket;
use crate::Mode;
use crate::input::keys::{Key, Keys};
use crate::store::record::Identity;
use crate::store::{
    Acquire, Action, Member, Members, Op, Rank, Renew, ServerId, Take, Token, Usage, Verdict, Way,
    Ways,
};

pub(super) const MS: Duration = Duration::from_millis(1);
pub(super) const LEASE: Duration = Duration::from_secs(12);

/// One key for each letter.
pub(super) fn keys(letters: &str) -> Keys {
    letters.chars().map(|letter| letter.to_string().into()).collect()
}

pub(super) fn key(letter: &str) -> Key {
    letter.into()
}

/// The ticket of the request `number`. Lower numbers are older.
pub(super) fn ticket(number: u64) -> Ticket {
    Ticket { rank: Rank(number as i64), id: RequestId(number) }
}

pub(super) fn options() -> Options {
    Options {
        wait: Duration::from_secs(60),
        lease: LEASE,
        max_hold: None,
        keep: Duration::ZERO,
        label: "test".into(),
    }
}

pub(super) fn request(letters: &str, ancestors: &[u64]) -> Request {
    let ancestors = ancestors.iter().copied().map(RequestId).collect();
    let (keys, ways, goal) = (keys(letters), Ways::EMPTY, Goal::All);
    let nesting = Nesting { ancestors, ..Nesting::default() };
    Request {
        keys,
        ways,
        goal,
        options: options(),
        nesting,
        caller: Caller::Free,
        is_verbose: false,
    }
}

/// A request for "a" alone.
pub(super) fn wanting(way: Way) -> Request {
    let ways = Vec::from_iter((way != Way::Exclusive).then(|| (key("a"), way)));
    Request { ways: Ways::new(ways), ..request("a", &[]) }
}

pub(super) fn acquire(letters: &str, number: u64) -> Op {
    let (token, rank, take) = (Token(number), ticket(number).rank, Take::EXCLUSIVE);
    let acquire = Acquire {
        token,
        ttl: LEASE,
        label: "test".into(),
        rank,
        enqueue: true,
        take,
        members: Members::ALL,
    };
    Op { keys: keys(letters), action: Action::Acquire(acquire) }
}

pub(super) fn renew(letters: &str, token: Token) -> Op {
    Op {
        keys: keys(letters),
        action: Action::Renew(Renew { token, ttl: LEASE, is_share: false, fence: 0 }),
    }
}

pub(super) fn refused(index: usize) -> Verdict {
    Verdict::Refused { index, occupant: None, usage: Usage::Free, owns_some: false, is_first: true }
}

pub(super) fn answer(op: Op, verdict: Verdict, sent: Instant) -> Answer {
    Answer {
        op,
        verdict,
        is_repeat: false,
        replication: Ok(()),
        fence: 1,
        lowest_fence: 1,
        clock: None,
        sent,
        member: Member(0),
        life: None,
    }
}

pub(super) fn one_server() -> Slots {
    Slots::new(String::new())
}

/// The slots of "b", "f" and "j" are the first server's, and those of "a", "d" and "e" the second's.
pub(super) fn two_servers() -> Slots {
    let mut slots = one_server();
    slots.set_owners(two_owners());
    slots
}

pub(super) fn two_owners() -> Arc<[ServerId]> {
    (0..16384).map(|slot| ServerId(slot / 8192 * 8192)).collect()
}

pub(super) fn identity() -> Arc<Identity> {
    Arc::new(Identity::new([7; 12]))
}

/// Opens a lease that was taken at `now` by the request `taker`, which holds it until `cutoff`.
pub(super) fn open_lease(
    leases: &mut Leases,
    taker: u64,
    letters: &str,
    now: Instant,
    cutoff: Option<Instant>,
) -> Token {
    let token = leases.new_token(0);
    let taken = Taken {
        token,
        keys: keys(letters),
        mode: Mode::Exclusive,
        sent: now,
        ttl: LEASE,
        acquired_ms: 0,
        copies: None,
    };
    leases.open(RequestId(taker), taken, &options(), cutoff);
    token
}

impl FromIterator<RequestId> for Ancestors {
    fn from_iter<I: IntoIterator<Item = RequestId>>(outermost_first: I) -> Self {
        outermost_first.into_iter().fold(Self::default(), |outer, id| outer.with(id, None))
    }
}
