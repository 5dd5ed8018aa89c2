use std::time::Duration;

use super::waiter::{LONG_WAIT, MOVES_BEFORE_ALL_QUEUES};
use super::*;
use crate::Backoff;
use crate::engine::output::Report;
use crate::engine::queues::REFRESH;
use crate::engine::testing::{
    LEASE, MS, acquire, answer, identity, key, keys, refused, request, ticket,
};
use crate::store::{Action, Occupant, Op, Token, Verdict};

fn waiter(wait: Duration, now: Instant) -> Box<Waiter> {
    let mut request = request("abc", &[]);
    (request.options.wait, request.is_verbose) = (wait, true);
    Waiter::new(request, ticket(1), Token(1), now)
}

fn attempt(now: Instant) -> attempt::Attempt {
    attempt::Attempt::new(Token(1), keys("abc"), LEASE, now)
}

fn released(ops: Vec<Op>) -> Vec<String> {
    assert!(ops.iter().all(|op| matches!(&op.action, Action::Release(it) if it.token == Token(1))));
    ops.iter().map(|op| op.keys.concat()).collect()
}

#[test]
#[should_panic(expected = "one attempt at a time")]
fn a_second_attempt_is_a_bug() {
    let mut waiter = waiter(LEASE, Instant::now());
    waiter.begin_attempt(keys("abc"), Instant::now());
    waiter.begin_attempt(keys("abc"), Instant::now());
}

#[test]
fn a_batch_that_keeps_moving_joins_all_its_queues_for_a_while() {
    let now = Instant::now();
    let (mut waiter, mut waiters) = (waiter(LEASE, now), Waiters::default());
    for letter in ["a", "b"].into_iter().cycle().take(MOVES_BEFORE_ALL_QUEUES as usize) {
        waiter.wait_for(&key(letter), now);
        waiter.wait_for(&key(letter), now);
        assert_eq!(waiter.queues(), Some(&keys(letter)));
    }
    waiter.wait_for(&key("c"), now);
    waiter.begin_attempt(keys("abc"), now);
    assert_eq!(waiter.queues(), Some(&keys("abc")));

    waiters.park(waiter, now);
    waiters.check();
    assert!(waiters.take_due(now + REFRESH - MS).is_none());
    assert_eq!(waiters.take_due(now + REFRESH).unwrap().queues(), None);
    assert!(waiters.is_empty() && waiters.deadline().is_none());
}

#[test]
fn an_attempt_asks_for_a_row_only_while_there_is_time_to_wait() {
    let now = Instant::now();
    for (wait, wants_row) in [(Duration::ZERO, false), (MS, true), (Duration::MAX, true)] {
        let (op, _) = waiter(wait, now).begin_attempt(keys("abc"), now);
        assert!(matches!(op.action, Action::Acquire(acquire) if acquire.enqueue == wants_row));
    }
}

#[test]
fn the_response_timeout_runs_from_the_first_attempt_with_no_usable_answer() {
    let now = Instant::now();
    let mut waiter = waiter(LEASE, now);
    let since = |waiter: &mut Waiter, at| {
        waiter.take_attempt();
        waiter.begin_attempt(keys("abc"), at).1
    };
    assert_eq!([since(&mut waiter, now), since(&mut waiter, now + MS)], [now, now]);
    waiter.wait_for(&key("a"), now + 2 * MS);
    assert_eq!(since(&mut waiter, now + 3 * MS), now + 3 * MS);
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

#[test]
fn a_lease_counts_from_the_first_part_that_was_sent() {
    let now = Instant::now();
    let parts = [("a", now + 9 * MS), ("bc", now + 2 * MS)];
    let answers = parts.map(|(letters, sent)| answer(acquire(letters, 1), Verdict::Done, sent));
    let Conclusion::Granted(taken) = attempt(now).conclude(&answers, now + 10 * MS) else {
        panic!("it was not granted")
    };
    assert_eq!((taken.keys, taken.sent), (keys("abc"), now + 2 * MS));
}

#[test]
fn a_grant_that_is_late_or_not_replicated_is_not_trusted() {
    let now = Instant::now();
    let mut answers = [answer(acquire("abc", 1), Verdict::Done, now)];
    assert!(matches!(attempt(now).conclude(&answers, now + LEASE), Conclusion::Untrusted(_)));
    answers[0].is_replicated = false;
    assert!(matches!(attempt(now).conclude(&answers, now), Conclusion::Untrusted(_)));
    assert_eq!(released(attempt(now).rollback(&answers)), ["abc"]);
}

#[test]
fn a_refusal_rolls_back_only_the_parts_that_may_have_keys() {
    let now = Instant::now();
    let after_a_copy = Verdict::Refused { index: 0, occupant: None, owns_some: true };
    let parts = [("a", Verdict::Done), ("b", refused(0)), ("c", after_a_copy)];
    let answers = parts.map(|(letters, verdict)| answer(acquire(letters, 1), verdict, now));
    let conclusion = attempt(now).conclude(&answers, now);
    assert!(matches!(conclusion, Conclusion::Refused { key, .. } if **key == *"b"));
    assert_eq!(released(attempt(now).rollback(&answers)), ["a", "c"]);
    assert_eq!(released(attempt(now).abort()), ["abc"]);
}

#[test]
fn a_waiter_polls_only_where_no_wake_up_will_come() {
    let mut retry = Retry::new(REFRESH, Backoff::fixed(20 * MS), 0);
    let held = |value: Vec<u8>, ttl| Occupant { value: Some(value), ttl: Some(ttl) };
    let ours = identity().record(Token(1), 0, "");
    assert!(retry.pause(0, Some(&held(ours.clone(), LEASE))) <= 20 * MS);
    retry.set_listening(true);
    assert_eq!(retry.pause(0, Some(&held(ours.clone(), LEASE))), REFRESH);
    assert!(retry.pause(0, Some(&held(b"foreign".into(), LEASE))) <= 20 * MS);
    assert_eq!(retry.pause(0, Some(&held(ours, 50 * MS))), 51 * MS);
}
