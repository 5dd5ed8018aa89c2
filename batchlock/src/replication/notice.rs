//! Translates the members' answers into news about keys and leases.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::answer::Answer;
use super::copies::{LeaseReport, ReportKind};
use super::quorum::Quorum;
use super::refusal::Origin;
use crate::protocol::{
    Acquire, Action, Admin, Generation, Identity, Key, Keys, Mode, Observation, Probe, Renew,
    Token, Usage, Verdict, WantedKeys,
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
    /// Another locker's waiter wants these keys, which this locker holds.
    Probed(Arc<Probe>, WantedKeys),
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
    /// The store has turned an exclusive key into this share.
    Downgraded {
        key: Key,
        token: Token,
        /// It is `None` in a grace, when no fence can be taken.
        fence: Option<u64>,
        /// It is `None` if too few replicas confirmed the write.
        confirmed_in: Option<Generation>,
    },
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
    if let (Action::Acquire(Acquire { token, take, .. }), Verdict::Done) =
        (&answer.op.action, &answer.verdict)
        && take.is_downgrade()
    {
        let generation = answer.incarnation.map(|it| it.generation).unwrap_or_default();
        notices.push_back(Notice::Downgraded {
            key: answer.op.keys[0].clone(),
            token: *token,
            fence: Some(answer.fence).filter(|fence| *fence > 0),
            confirmed_in: answer.confirmation.is_ok().then_some(generation),
        });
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
        // A locker that frees its own lease by force need not wait for a renewal to find that out.
        (Action::Admin(Admin::Free(holders)), Verdict::Done) => {
            for token in holders.iter().filter_map(|holder| holder.token_of(locker)) {
                report(token, ReportKind::ForcedRelease, answer.op.keys.to_vec());
            }
        }
        _ => {}
    }
}
