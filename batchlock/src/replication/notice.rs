//! Translates the members' answers into news about keys and leases.

use std::collections::VecDeque;
use std::time::Duration;

use super::answer::Answer;
use super::copies::{LeaseReport, ReportKind};
use super::quorum::Quorum;
use super::refusal::Origin;
use crate::protocol::{
    Acquire, Action, Admin, Identity, Key, Keys, Mode, Observation, Renew, Token, Usage, Verdict,
};
use crate::transport::Partition;

/// Something that the layer above must know, though it is not the result of an operation.
pub(crate) enum Notice {
    /// The key may have room now, and this locker is first in its queue.
    WakeUp(Key, Origin),
    /// The store has granted the key to a bid, which may have been withdrawn meanwhile.
    BidWon {
        key: Key,
        token: Token,
        fence: u64,
    },
    /// Wake-ups for these keys may have been missed.
    WakeUpAll(Partition, Origin),
    /// A heartbeat has found that a key still has no room for this locker.
    StillBusy {
        key: Key,
        origin: Origin,
        usage: Usage,
        /// The time until its holder expires, if that is soon and this locker is next.
        expires_in: Option<Duration>,
    },
    /// The store may have lost these keys, so their leases should be checked.
    MayHaveForgotten(Partition),
    Lease(LeaseReport),
    /// A renewal may have restored these keys. It is not ordered with releases, so any of them that
    /// has been released meanwhile must be released again.
    Restored(Token, Mode, Keys),
}

/// Adds a notice for each key that a heartbeat asked about.
pub(super) fn note_observations(answer: &Answer, notices: &mut VecDeque<Notice>) {
    let Verdict::Observed { observations, .. } = &answer.verdict else { return };
    let (origin, mut observations) = (Origin(answer.member.into()), observations.iter().peekable());
    for (index, key) in answer.op.keys.iter().cloned().enumerate() {
        notices.push_back(match observations.next_if(|it| it.index == index) {
            Some(Observation { ttl: None, is_next: true, .. }) => Notice::WakeUp(key, origin),
            Some(&Observation { usage, ttl, is_next, .. }) => {
                Notice::StillBusy { key, origin, usage, expires_in: ttl.filter(|_| is_next) }
            }
            None => Notice::StillBusy { key, origin, usage: Usage::Exclusive, expires_in: None },
        });
    }
}

/// Adds a notice for each of this locker's leases that an answer says something new about. That a
/// lease still has its keys is news only on a quorum, where each member's copy is tracked.
pub(crate) fn note_leases(
    answer: &Answer,
    quorum: Quorum,
    locker: &Identity,
    notices: &mut VecDeque<Notice>,
) {
    if let (Action::Renew(renew), Some(incarnation)) = (&answer.op.action, answer.incarnation)
        && renew
            .record
            .as_ref()
            .is_some_and(|it| it.provenance.confirmed_in < incarnation.restores_before)
    {
        notices.push_back(Notice::Restored(renew.token, renew.mode, answer.op.keys.clone()));
    }
    let mut report = |token, kind, missing: Vec<Key>| {
        if quorum.has_several() || !missing.is_empty() {
            notices.push_back(Notice::Lease(LeaseReport::new(token, kind, answer, missing)));
        }
    };
    match (&answer.op.action, &answer.verdict) {
        (&Action::Renew(Renew { token, ttl, .. }), _) => {
            report(token, ReportKind::Renewal { ttl }, answer.missing_keys().cloned().collect())
        }
        (&Action::Acquire(Acquire { token, ttl, .. }), Verdict::Done) => {
            report(token, ReportKind::Acquire { ttl }, Vec::new())
        }
        (Action::Acquire(Acquire { take, ttl, .. }), _) => {
            for key in answer.missing_keys() {
                if let Some(joined) = take.share(key) {
                    report(joined.token, ReportKind::Acquire { ttl: *ttl }, vec![key.clone()]);
                }
            }
        }
        // A locker that evicts its own lease need not wait for a renewal to find that out.
        (Action::Admin(Admin::Evict(holders)), Verdict::Done) => {
            for token in holders.iter().filter_map(|holder| holder.token_of(locker)) {
                report(token, ReportKind::Eviction, answer.op.keys.to_vec());
            }
        }
        _ => {}
    }
}
