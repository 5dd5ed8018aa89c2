use std::time::Duration;

use super::state::{LONG_WAIT, MOVES_BEFORE_ALL_QUEUES};
use super::*;
use crate::Backoff;
use crate::engine::answer::{Answer, Outcome};
use crate::engine::dispatch::Sequence;
use crate::engine::lock_table::Asked;
use crate::engine::output::Report;
use crate::engine::queues::{BEAT, NEAR};
use crate::engine::testing::{
    LEASE, MS, acquire, answer, identity, key, keys, refused, request, ticket,
};
use crate::input::keys::KeyMap;
use crate::store::{
    Action, Member, Members, Occupant, Op, Quorum, ServerId, Token, Usage, Verdict,
};

fn waiter(wait: Duration, now: Instant) -> Box<Waiter> {
    let mut request = request("abc", &[]);
    (request.options.wait, request.is_verbose) = (wait, true);
    Waiter::new(request, ticket(1), Token(1), now)
}

fn attempt(now: Instant) -> Attempt {
    waiter(LEASE, now).plan_attempt(asked(), false, now).0
}

fn asked() -> Asked {
    Asked {
        keys: keys("abc"),
        shares: KeyMap::EMPTY,
        leases: Default::default(),
        kept: Default::default(),
    }
}

fn released(ops: Vec<Op>) -> Vec<String> {
    assert!(ops.iter().all(|op| matches!(&op.action, Action::Release(it) if it.token == Token(1))));
    ops.iter().map(|op| op.keys.concat()).collect()
}

#[test]
#[should_panic(expected = "one attempt at a time")]
fn a_second_attempt_is_a_bug() {
    let mut waiter = waiter(LEASE, Instant::now());
    waiter.enter(Phase::RollingBack);
    waiter.plan_attempt(asked(), false, Instant::now());
}

#[test]
fn a_batch_that_keeps_moving_joins_all_its_queues_for_a_while() {
    let now = Instant::now();
    let (mut waiter, mut waiters) = (waiter(LEASE, now), Waiters::default());
    for letter in ["a", "b"].into_iter().cycle().take(MOVES_BEFORE_ALL_QUEUES as usize) {
        waiter.wait_for(&key(letter), BEAT, now);
        waiter.wait_for(&key(letter), BEAT, now);
        assert_eq!(waiter.queues(), Some(&keys(letter)));
    }
    waiter.wait_for(&key("c"), BEAT, now);
    waiter.plan_attempt(asked(), false, now);
    assert_eq!(waiter.queues(), Some(&keys("abc")));

    waiters.park(waiter, now);
    waiters.check();
    assert!(waiters.take_due(now + BEAT - MS).is_none());
    assert_eq!(waiters.take_due(now + BEAT).unwrap().queues(), None);
    assert!(waiters.is_empty() && waiters.deadline().is_none());
}

#[test]
fn an_attempt_asks_for_a_row_only_while_there_is_time_to_wait() {
    let now = Instant::now();
    for (wait, wants_row) in [(Duration::ZERO, false), (MS, true), (Duration::MAX, true)] {
        let (_, (op, _)) = waiter(wait, now).plan_attempt(asked(), false, now);
        assert!(matches!(op.action, Action::Acquire(acquire) if acquire.enqueue == wants_row));
    }
}

#[test]
fn an_attempt_uses_up_its_turn_in_a_queue_and_a_poll_does_not() {
    let now = Instant::now();
    for (is_poll, queues) in [(false, None), (true, Some(keys("b")))] {
        let mut waiter = waiter(LEASE, now);
        waiter.wait_for(&key("b"), BEAT, now);
        waiter.plan_attempt(asked(), is_poll, now);
        assert_eq!(waiter.queues(), queues.as_ref());
    }
}

#[test]
fn a_refused_batch_starts_with_its_refuser_and_a_try_goes_once_more_in_order() {
    let now = Instant::now();
    let sequence = |waiter: &mut Waiter| waiter.plan_attempt(asked(), false, now).1.1;
    let (mut patient, mut hasty) = (waiter(LEASE, now), waiter(Duration::ZERO, now));
    assert_eq!(sequence(&mut patient), Sequence::Together);
    assert!(!patient.note_store_refusal(true, now));
    patient.wait_for(&key("b"), BEAT, now);
    assert_eq!(sequence(&mut patient), Sequence::StartingWith(key("b")));

    let goes_again =
        [false, true, true].map(|won_a_slot| hasty.note_store_refusal(won_a_slot, now));
    assert_eq!((goes_again, sequence(&mut hasty)), ([false, true, false], Sequence::InSlotOrder));
}

#[test]
fn each_new_refusal_is_reported_and_a_long_wait_once() {
    let now = Instant::now();
    let mut waiter = waiter(LEASE, now);
    let mut reports = |is_new, at| Vec::from_iter(waiter.note_refusal(is_new, at));
    assert_eq!(reports(true, now), [Report::Refused { attempt: 1 }]);
    assert_eq!(reports(false, now), []);
    assert_eq!(reports(false, now + LONG_WAIT), [Report::LongWait]);
    assert_eq!(reports(true, now + 2 * LONG_WAIT), [Report::Refused { attempt: 2 }]);
}

/// On one server.
fn outcome<const N: usize>(answers: [Answer; N]) -> Outcome {
    let is_carried = !answers.iter().any(Answer::is_no);
    Outcome { answers: answers.into_iter().collect(), is_carried, reached: Member(0).into() }
}

#[test]
fn a_lease_counts_from_the_first_part_that_was_sent() {
    let now = Instant::now();
    let parts = [("a", now + 9 * MS), ("bc", now + 2 * MS)];
    let ended =
        outcome(parts.map(|(letters, sent)| answer(acquire(letters, 1), Verdict::Done, sent)));
    let tried = attempt(now);
    let Conclusion::Granted(taken) = tried.conclude(&ended, Quorum::ONE, now + 10 * MS) else {
        panic!("it was not granted")
    };
    assert_eq!((taken[0].keys.clone(), taken[0].sent), (keys("abc"), now + 2 * MS));
}

#[test]
fn a_grant_that_is_late_or_not_replicated_is_not_trusted() {
    let now = Instant::now();
    let mut ended = outcome([answer(acquire("abc", 1), Verdict::Done, now)]);
    assert!(matches!(
        attempt(now).conclude(&ended, Quorum::ONE, now + LEASE),
        Conclusion::TooLate(_)
    ));
    ended.answers[0].replication = Err(crate::Error::unreplicated());
    assert!(matches!(attempt(now).conclude(&ended, Quorum::ONE, now), Conclusion::Unconfirmed(..)));
    assert_eq!(released(attempt(now).rollback(&ended, &[])), ["abc"]);
}

#[test]
fn a_refusal_rolls_back_only_the_parts_that_may_have_keys() {
    let now = Instant::now();
    let after_a_copy = Verdict::Refused {
        index: 0,
        occupant: None,
        usage: Usage::Free,
        owns_some: true,
        is_first: true,
    };
    let parts = [("a", Verdict::Done), ("b", refused(0)), ("c", after_a_copy)];
    let ended = outcome(parts.map(|(letters, verdict)| answer(acquire(letters, 1), verdict, now)));
    let tried = attempt(now);
    let conclusion = tried.conclude(&ended, Quorum::ONE, now);
    assert!(matches!(conclusion, Conclusion::Refused(Objection { key, .. }, _) if **key == *"c"));
    assert_eq!(released(attempt(now).rollback(&ended, &[])), ["a", "c"]);
    assert_eq!(released(attempt(now).abort(Members::ALL)), ["abc"]);
    assert!(attempt(now).abort(Members::NONE).is_empty());
}

#[test]
fn a_waiter_polls_only_where_no_wake_up_will_come() {
    let mut retry = Retry::new(Backoff::fixed(20 * MS), 0);
    retry.set_listening(Member(0), ServerId(0), true);
    let ours = &identity().record(Token(1), 0, "")[..];
    let mut pause = |server, value: &[u8], ttl, is_first| {
        let occupant = Occupant { value: Some(value.to_vec()), ttl: Some(ttl) };
        retry.pause((Members::ALL, ServerId(server)), 0, Some(&occupant), is_first)
    };
    assert_eq!(pause(0, ours, LEASE, true), None);
    assert_eq!(pause(1, ours, LEASE, true), Some(20 * MS));
    assert_eq!(pause(0, b"foreign", LEASE, false), Some(20 * MS));
    assert_eq!(pause(0, b"foreign", 5 * MS, false), Some(6 * MS));
    assert_eq!(
        [true, false].map(|is_first| pause(0, ours, NEAR, is_first)),
        [Some(NEAR + MS), None]
    );
}

/// Or it would time out and try again without end, at one instant.
#[test]
fn an_attempt_after_an_outage_has_time_left_even_in_overtime() {
    let (start, timeout) = (Instant::now(), 500 * MS);
    let mut waiter = Waiter::new(request("a", &[]), ticket(1), Token(1), start);
    waiter.wait_for(&key("a"), MS, start);
    waiter.note_holder();
    let now = start + waiter.request().options.wait;
    waiter.note_firmness(false, now);
    assert_eq!(waiter.note_outage(timeout, now), Some(key("a")));
    assert!(now < waiter.patient_since() + timeout);
}
