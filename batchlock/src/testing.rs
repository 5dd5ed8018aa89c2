//! Short ways to write the values that unit tests need.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::manager::{Ancestors, Caller, Goal, Leases, LockRequest, Nesting, Options, QueueOrder};
use crate::protocol::{
    Acquire, Action, Generation, Holder, HolderId, Identity, IfRefused, Key, Keys, LeaseFences,
    Mode, Op, Portion, Priority, Renew, RequestId, RequestedMode, RequestedModes, ServerId,
    StoreId, Take, Token, Usage, Verdict,
};
use crate::replication::{Answer, Copies, LeaseReport, NewLease, Notice, Quorum, note_leases};
use crate::transport::Slots;

pub(crate) const MS: Duration = Duration::from_millis(1);
/// The result of a renewal that has extended its keys.
pub(crate) const CONFIRMED: Option<Generation> = Some(Generation(0));
pub(crate) const LEASE: Duration = Duration::from_secs(12);

/// One key for each letter.
pub(crate) fn keys(letters: &str) -> Keys {
    letters.chars().map(|letter| letter.to_string().into()).collect()
}

pub(crate) fn key(letter: &str) -> Key {
    letter.into()
}

/// The queue order of the request `number`. Lower numbers are older.
pub(crate) fn order(number: u64) -> QueueOrder {
    QueueOrder { priority: Priority(number as i64), id: RequestId(number) }
}

pub(crate) fn options() -> Options {
    Options {
        wait: Duration::from_secs(60),
        lease: LEASE,
        max_hold: None,
        keep: Duration::ZERO,
        label: "test".into(),
    }
}

pub(crate) fn request(letters: &str, ancestors: &[u64]) -> LockRequest {
    let ancestors = ancestors.iter().copied().map(RequestId).collect();
    let (keys, modes, goal) = (keys(letters), RequestedModes::EMPTY, Goal::All);
    let nesting = Nesting { ancestors, ..Nesting::default() };
    LockRequest {
        keys,
        modes,
        goal,
        options: options(),
        nesting,
        caller: Caller::Free,
        is_verbose: false,
    }
}

/// A request for "a" alone.
pub(crate) fn wanting(wanted: RequestedMode) -> LockRequest {
    let modes = Vec::from_iter((wanted != RequestedMode::Exclusive).then(|| (key("a"), wanted)));
    LockRequest { modes: RequestedModes::new(modes), ..request("a", &[]) }
}

pub(crate) fn permit(limit: u32, weight: u32) -> RequestedMode {
    RequestedMode::Permit(Portion { limit, weight })
}

pub(crate) fn acquire(letters: &str, number: u64) -> Op {
    let (token, priority, take) = (Token(number), order(number).priority, Take::EXCLUSIVE);
    let acquire = Acquire {
        token,
        ttl: LEASE,
        label: "test".into(),
        priority,
        if_refused: IfRefused::Enqueue,
        take,
    };
    Op { keys: keys(letters), action: Action::Acquire(acquire) }
}

pub(crate) fn renew(letters: &str, token: Token) -> Op {
    Op {
        keys: keys(letters),
        action: Action::Renew(Renew {
            token,
            ttl: LEASE,
            mode: Mode::Exclusive,
            fence: 0,
            record: None,
        }),
    }
}

pub(crate) fn refused(index: usize) -> Verdict {
    Verdict::Refused {
        index,
        holder: None,
        usage: Usage::Free,
        owns_some: false,
        is_first: true,
        has_row: true,
        has_bid: false,
    }
}

pub(crate) fn answer(op: Op, verdict: Verdict, sent: Instant) -> Answer {
    Answer {
        op,
        verdict,
        is_repeat: false,
        confirmation: Ok(()),
        fence: 1,
        lowest_fence: 1,
        clock: None,
        sent,
        member: StoreId(0),
        incarnation: None,
    }
}

pub(crate) fn one_server() -> Slots {
    Slots::new(String::new())
}

/// The slots of "b", "f" and "j" are the first server's, and those of "a", "d" and "e" the
/// second's.
pub(crate) fn two_servers() -> Slots {
    let mut slots = one_server();
    slots.set_owners(two_owners());
    slots
}

pub(crate) fn two_owners() -> Arc<[ServerId]> {
    (0..16384).map(|slot| ServerId(slot / 8192 * 8192)).collect()
}

pub(crate) fn identity() -> Arc<Identity> {
    Arc::new(Identity::new([7; 12]))
}

/// Opens a lease that was taken at `now` by the request `taker`, which holds it until `cutoff`.
pub(crate) fn open_lease(
    leases: &mut Leases,
    taker: u64,
    letters: &str,
    now: Instant,
    cutoff: Option<Instant>,
) -> Token {
    let token = leases.new_token(0);
    let taken = NewLease {
        token,
        keys: keys(letters),
        mode: Mode::Exclusive,
        weight: 1,
        sent: now,
        ttl: LEASE,
        acquired_ms: 0,
        fences: LeaseFences::Same(1),
        generation: Generation(0),
        copies: Copies::default(),
    };
    leases.open(RequestId(taker), taken, &options(), cutoff);
    token
}

impl FromIterator<RequestId> for Ancestors {
    fn from_iter<I: IntoIterator<Item = RequestId>>(outermost_first: I) -> Self {
        outermost_first.into_iter().fold(Self::default(), |outer, id| outer.with(id, None))
    }
}

/// Leaves all keys in one partition.
pub(crate) fn together(keys: &Keys) -> Vec<Keys> {
    Vec::from_iter((!keys.is_empty()).then(|| keys.clone()))
}

/// Partitions keys as [`two_servers`] does.
pub(crate) fn apart(keys: &Keys) -> Vec<Keys> {
    two_servers().by_server(keys).into_iter().map(|(_, keys)| keys).collect()
}

/// What an answer from a single store shows about the leases of [`identity`].
pub(crate) fn reports(answer: &Answer) -> Vec<LeaseReport> {
    let mut notices = VecDeque::new();
    note_leases(answer, Quorum::new(1), &identity(), &mut notices);
    notices
        .into_iter()
        .map(|it| if let Notice::Lease(report) = it { report } else { panic!() })
        .collect()
}

pub(crate) fn foreign_holder(ttl: Duration) -> Holder {
    let (id, mode) = (HolderId::Foreign(None), Mode::Exclusive);
    Holder {
        key: key("a"),
        id,
        mode,
        weight: 1,
        value: None,
        ttl: Some(ttl),
        details: None,
        sends_wake_up: false,
    }
}
