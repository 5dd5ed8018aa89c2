use std::time::{Duration, Instant};

use super::{LeaseEvent, LeaseLoss, Leases, RenewalId};
use crate::protocol::{
    Action, Admin, Error, ErrorKind, Generation, HolderId, Identity, Keys, LeaseFences, Mode, Op,
    RequestId, Token, Verdict,
};
use crate::replication::{Answer, Copies, NewLease};
use crate::testing::{
    CONFIRMED, LEASE, MS, answer, apart, identity, key, keys, one_server, open_lease, options,
    renew, reports, together,
};

/// The request 1 holds "ab".
fn one_lease(max_hold: Option<Duration>) -> (Leases, Token, Instant) {
    let now = Instant::now();
    let mut leases = Leases::new(now);
    let token = open_lease(&mut leases, 1, "ab", now, max_hold.map(|span| now + span));
    (leases, token, now)
}

impl Leases {
    /// Ends a renewal, and returns the users whose leases it has extended.
    fn finish(&mut self, id: RenewalId, is_confirmed: bool, now: Instant) -> Vec<RequestId> {
        match self.finish_renewal(id, CONFIRMED.filter(|_| is_confirmed), now) {
            Some(LeaseEvent::Extension(users)) => users,
            None => Vec::new(),
            Some(_) => panic!("it was lost"),
        }
    }

    fn losses(&mut self, answer: &Answer) -> Vec<LeaseLoss> {
        let loss =
            |due| if let LeaseEvent::Loss(loss) = due { loss } else { panic!("it is no loss") };
        let note = |report| self.note(&report, answer.sent);
        reports(answer).into_iter().filter_map(note).map(loss).collect()
    }

    /// Waits for the next renewal, and returns when it was sent, its keys and its TTL.
    fn next_renewal(&mut self) -> (Instant, Keys, Duration) {
        let at = self.deadline().unwrap();
        match self.pop_due(together, at) {
            Some(LeaseEvent::Renewal(_, Op { keys, action: Action::Renew(renew) })) => {
                (at, keys, renew.ttl)
            }
            _ => panic!("no renewal is due"),
        }
    }

    /// Confirms every renewal at once, until the lease is lost.
    fn renew_until_lost(&mut self, token: Token, give_up_at: Instant) -> Instant {
        loop {
            let at = self.deadline().filter(|at| *at < give_up_at).expect("it is never lost");
            match self.pop_due(together, at) {
                Some(LeaseEvent::Loss(_)) => return at,
                _ => drop(self.finish_renewal(RenewalId(token, 0), CONFIRMED, at)),
            }
        }
    }
}

#[test]
fn a_renewal_counts_from_when_it_was_sent() {
    let (mut leases, token, start) = one_lease(None);
    let safe_for = leases.safe_until(token).at - start;
    assert_eq!(safe_for, LEASE - LEASE / 20 - 2 * MS);
    let (sent, ..) = leases.next_renewal();
    assert_eq!(sent, start + LEASE / 3);
    assert_eq!(leases.safe_until(token).at, start + safe_for);
    assert_eq!(leases.finish(RenewalId(token, 0), true, sent + 900 * MS), [RequestId(1)]);
    assert_eq!(leases.safe_until(token).at, sent + safe_for);
}

#[test]
fn only_leases_taken_close_together_are_renewed_together() {
    let (mut leases, _, start) = one_lease(None);
    open_lease(&mut leases, 2, "c", start + 200 * MS, None);
    open_lease(&mut leases, 3, "d", start + 300 * MS, None);
    let sent = [(); 3].map(|()| leases.next_renewal().0);
    assert_eq!([sent[1] - sent[0], sent[2] - sent[1]], [Duration::ZERO, 250 * MS]);
}

#[test]
fn a_failed_renewal_is_repeated_at_once_and_then_at_a_pace() {
    let (mut leases, token, _) = one_lease(None);
    let safe_until = leases.safe_until(token).at;
    let sent = [(); 3].map(|()| {
        let (sent, ..) = leases.next_renewal();
        assert_eq!(leases.finish(RenewalId(token, 0), false, sent), []);
        sent
    });
    assert_eq!([sent[1] - sent[0], sent[2] - sent[1]], [Duration::ZERO, 250 * MS]);
    leases.renew_all(&one_server().partition(None), sent[2]);
    assert_eq!(leases.deadline(), Some(sent[2] + 250 * MS));
    assert_eq!(leases.safe_until(token).at, safe_until);
}

#[test]
fn a_lease_that_runs_out_is_lost_once_and_a_late_answer_does_not_undo_that() {
    let (mut leases, token, _) = one_lease(None);
    leases.next_renewal();
    let end = leases.safe_until(token).at;
    assert!(leases.pop_due(together, end - MS).is_none());
    let Some(LeaseEvent::Loss(loss)) = leases.pop_due(together, end) else {
        panic!("it was not lost")
    };
    assert_eq!((loss.keys, loss.users), (keys("ab"), vec![RequestId(1)]));
    assert!(leases.pop_due(together, end).is_none());
    leases.finish_renewal(RenewalId(token, 0), CONFIRMED, end);
    assert_eq!(leases.loss(token).map(Error::kind), Some(ErrorKind::Lost));
}

#[test]
fn a_lease_outlives_its_taker_with_only_the_keys_in_use() {
    let (mut leases, token, _) = one_lease(None);
    leases.join(token, RequestId(2), 1);
    assert_eq!(leases.leave(token, RequestId(1), 2, keys("a")).unwrap().op.keys, keys("a"));
    let (sent, renewed, _) = leases.next_renewal();
    assert_eq!(renewed, keys("b"));
    assert_eq!(leases.leave(token, RequestId(2), 1, keys("b")).unwrap().op.keys, keys("b"));
    assert_eq!(leases.finish(RenewalId(token, 0), true, sent), []);
    assert_eq!(leases.deadline(), None);
}

#[test]
fn a_borrower_that_leaves_releases_nothing() {
    let (mut leases, token, _) = one_lease(None);
    leases.join(token, RequestId(2), 1);
    assert!(leases.leave(token, RequestId(2), 1, keys("")).is_none());
    assert_eq!(leases.next_renewal().1, keys("ab"));
}

#[test]
fn the_last_renewal_ends_soon_after_max_hold() {
    let (mut leases, token, start) = one_lease(Some(LEASE));
    let (sent, _, ttl) = leases.next_renewal();
    assert_eq!(sent + ttl, start + LEASE + 900 * MS);
    leases.finish_renewal(RenewalId(token, 0), CONFIRMED, sent);
    assert_eq!(leases.deadline(), Some(start + LEASE));
}

#[test]
fn each_servers_keys_are_renewed_by_themselves() {
    let (mut leases, token, start) = one_lease(None);
    let next = |leases: &mut Leases| {
        let at = leases.deadline().unwrap();
        match leases.pop_due(apart, at).unwrap() {
            LeaseEvent::Renewal(id, op) => Some((id, op.keys.concat(), at)),
            _ => None,
        }
    };
    let (safe_until, (healthy, keys, at)) =
        (leases.safe_until(token).at, next(&mut leases).unwrap());
    assert_eq!([keys, next(&mut leases).unwrap().1], ["b", "a"]);
    assert_eq!(leases.finish(healthy, true, at), []);
    assert_eq!(leases.safe_until(token).at, safe_until, "the silent server's keys bound it");
    let rounds = [(); 4].map(|()| {
        let (id, keys, at) = next(&mut leases)?;
        leases.finish_renewal(id, CONFIRMED, at);
        Some((keys, at - start))
    });
    let renewed = |thirds| Some(("b".to_owned(), thirds * LEASE / 3));
    assert_eq!(rounds, [renewed(2), None, renewed(3), renewed(4)], "a loss stops nothing");
}

#[test]
fn a_borrower_cannot_stretch_the_takers_max_hold() {
    let (mut leases, token, start) = one_lease(Some(2 * LEASE));
    leases.join(token, RequestId(2), 1);
    leases.leave(token, RequestId(1), 2, keys("a"));
    assert_eq!(leases.renew_until_lost(token, start + 9 * LEASE), start + 2 * LEASE);
}

#[test]
fn a_missing_key_is_a_loss_unless_it_was_released_meanwhile() {
    let (mut leases, token, now) = one_lease(None);
    leases.join(token, RequestId(2), 1);
    leases.leave(token, RequestId(1), 2, keys("a"));
    let missing = |position| answer(renew("ab", token), Verdict::Missing(vec![position]), now);
    assert!(leases.losses(&missing(0)).is_empty());
    assert_eq!(leases.losses(&missing(1))[0].keys, keys("b"));
}

#[test]
fn a_forced_release_loses_only_the_lease_whose_record_it_removed() {
    let (mut leases, token, now) = one_lease(None);
    let freed = |who: &Identity| {
        let free = Action::Admin(Admin::Free(vec![HolderId::Lease(who.owner(token).into())]));
        answer(Op::on(key("a"), free), Verdict::Done, now)
    };
    assert!(leases.losses(&freed(&Identity::new([8; 12]))).is_empty());
    assert_eq!(leases.losses(&freed(&identity()))[0].token, token);
}

#[test]
fn a_shared_lease_lasts_for_its_longest_reader_whatever_the_takers_max_hold() {
    let start = Instant::now();
    let mut leases = Leases::new(start);
    let (token, mode) = (leases.new_token(0), Mode::Shared);
    let taken = NewLease {
        weight: 1,
        token,
        keys: keys("a"),
        mode,
        sent: start,
        ttl: LEASE,
        acquired_ms: 0,
        fences: LeaseFences::Same(1),
        generation: Generation(0),
        copies: Copies::default(),
    };
    leases.open(RequestId(1), taken, &options(), Some(start + MS));
    let next_ttl = |leases: &mut Leases| {
        let (sent, _, ttl) = leases.next_renewal();
        leases.finish_renewal(RenewalId(token, 0), CONFIRMED, sent);
        ttl
    };
    leases.join(token, RequestId(2), 1);
    leases.admit(token, RequestId(2), 2 * LEASE, start);
    assert!(leases.deadline() < Some(start + LEASE / 3), "a longer lease takes effect at once");
    assert_eq!([next_ttl(&mut leases), next_ttl(&mut leases)], [2 * LEASE; 2]);
    assert!(leases.leave(token, RequestId(2), 1, keys("")).is_none());
    assert_eq!(next_ttl(&mut leases), LEASE);
}
