use std::time::{Duration, Instant};

use super::Waiters;
use super::deadline::Deadline;
use super::outage::OutageTolerance;
use super::queueing::MOVES_BEFORE_ALL_QUEUES;
use super::reports::LONG_WAIT;
use super::retry::Retry;
use super::state::{LocalWaiter, Phase};
use crate::manager::backoff::Backoff;
use crate::manager::output::Report;
use crate::protocol::{Acquire, Holder, KeyMap, NEAR_EXPIRY, Op, Token};
use crate::testing::{LEASE, MS, foreign_holder, key, keys, order, request};
use crate::transport::Sequence;

fn waiter(wait: Duration, now: Instant) -> Box<LocalWaiter> {
    let mut request = request("abc", &[]);
    (request.options.wait, request.is_verbose) = (wait, true);
    LocalWaiter::new(request, order(1), Token(1), now)
}

fn ask(waiter: &LocalWaiter, now: Instant) -> (Op<Acquire>, Sequence) {
    waiter.acquire(keys("abc"), KeyMap::EMPTY, now)
}

#[test]
#[should_panic(expected = "one attempt at a time")]
fn a_second_attempt_is_a_bug() {
    let mut waiter = waiter(LEASE, Instant::now());
    waiter.enter(Phase::RollingBack);
    ask(&waiter, Instant::now());
}

#[test]
fn a_batch_that_keeps_moving_joins_all_its_queues_for_a_while() {
    let (now, stay) = (Instant::now(), 600 * MS);
    let (mut waiter, mut waiters) = (waiter(LEASE, now), Waiters::default());
    let mut block = |letter| waiter.queueing.note_blocked(&key(letter), &keys("abc"), now + stay);
    for letter in ["a", "b"].into_iter().cycle().take(MOVES_BEFORE_ALL_QUEUES as usize) {
        assert_eq!([block(letter), block(letter)], [keys(letter), keys(letter)]);
    }
    assert_eq!([block("c"), block("c")], [keys("abc"), keys("abc")]);

    waiters.park(waiter, now);
    assert!(waiters.take_due(now + stay - MS).is_none());
    let mut waiter = waiters.take_due(now + stay).unwrap();
    assert!(waiter.queueing.step_back_if_due(now + stay));
    assert_eq!(waiter.queueing.note_blocked(&key("a"), &keys("abc"), now + stay), keys("a"));
    assert!(waiters.is_empty() && waiters.deadline().is_none());
}

#[test]
fn an_attempt_asks_for_a_row_only_while_there_is_time_to_wait() {
    let now = Instant::now();
    for (wait, wants_row) in [(Duration::ZERO, false), (MS, true), (Duration::MAX, true)] {
        assert_eq!(ask(&waiter(wait, now), now).0.action.enqueues(), wants_row);
    }
}

#[test]
fn a_refused_batch_starts_with_its_refuser_and_a_try_goes_once_more_in_order() {
    let now = Instant::now();
    let (mut patient, mut hasty) = (waiter(LEASE, now), waiter(Duration::ZERO, now));
    assert_eq!(ask(&patient, now).1, Sequence::Together);
    assert!(!patient.staging.note_refusal(true, false));
    patient.queueing.note_blocked(&key("b"), &keys("abc"), now);
    assert_eq!(ask(&patient, now).1, Sequence::StartingWith(key("b")));

    let goes_again =
        [false, true, true].map(|won_a_slot| hasty.staging.note_refusal(won_a_slot, true));
    assert_eq!((goes_again, ask(&hasty, now).1), ([false, true, false], Sequence::InSlotOrder));
}

#[test]
fn each_new_refusal_is_reported_and_a_long_wait_once() {
    let now = Instant::now();
    let mut waiter = waiter(LEASE, now);
    let mut reports = |is_new, at| Vec::from_iter(waiter.reports.note_blocked(is_new, at));
    assert_eq!(reports(true, now), [Report::Refused { attempt: 1 }]);
    assert_eq!(reports(false, now), []);
    assert_eq!(reports(false, now + LONG_WAIT), [Report::LongWait]);
    assert_eq!(reports(true, now + 2 * LONG_WAIT), [Report::Refused { attempt: 2 }]);
}

#[test]
fn a_waiter_polls_only_where_no_wake_up_will_come() {
    let mut retry = Retry::new(Backoff::fixed(20 * MS), 0);
    let mut pause = |is_listening, sends_wake_up, ttl, is_first| {
        retry.pause(
            Some(&Holder { sends_wake_up, ..foreign_holder(ttl) }),
            is_listening,
            is_first,
            0,
        )
    };
    assert_eq!(pause(true, true, LEASE, true), None);
    assert_eq!(pause(false, true, LEASE, true), Some(20 * MS));
    assert_eq!(pause(true, false, LEASE, false), Some(20 * MS));
    assert_eq!(pause(true, false, 5 * MS, false), Some(6 * MS));
    assert_eq!(
        [true, false].map(|is_first| pause(true, true, NEAR_EXPIRY, is_first)),
        [Some(NEAR_EXPIRY + MS), None]
    );
}

/// Otherwise it would time out and try again without end, at one instant.
#[test]
fn an_attempt_after_an_outage_has_time_left_even_in_overtime() {
    let (start, timeout) = (Instant::now(), 500 * MS);
    let (mut deadline, mut outage) = (Deadline::new(LEASE, start), OutageTolerance::new(start));
    outage.note_holder();
    let now = start + LEASE;
    deadline.note_refusal(false, now);
    assert!(outage.note_timeout(&deadline, timeout, now));
    assert!(now < outage.patient_since() + timeout);
}
