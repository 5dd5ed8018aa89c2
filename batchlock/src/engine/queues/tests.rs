use super::*;
use crate::engine::testing::{MS, acquire, answer, key, refused};

impl Queues {
    fn lead(&mut self, rank: i64, is_key_claimed: bool) {
        self.set_head(&key("a"), Some(Head { rank: Rank(rank), is_key_claimed }));
    }

    /// The ranks that it sends at `now`. `None` withdraws a row.
    fn sent(&mut self, now: Instant) -> Vec<Option<i64>> {
        self.handle_timers(now);
        let ops = self.poll_ops(now);
        self.check(now);
        let rank = |op: Op| match op.action {
            Action::SetRow(row) => row.rank.map(|rank| rank.0),
            other => panic!("{other:?} is not a row"),
        };
        ops.into_iter().map(rank).collect()
    }
}

#[test]
fn a_row_follows_the_head_and_is_withdrawn_after_the_last() {
    let (mut queues, now) = (Queues::new(REFRESH), Instant::now());
    queues.lead(1, false);
    assert_eq!(queues.sent(now), [Some(1)]);
    queues.lead(1, false);
    assert_eq!(queues.sent(now), []);
    queues.lead(2, false);
    queues.lead(3, true);
    assert_eq!(queues.sent(now), [Some(3)]);
    queues.set_head(&key("a"), None);
    assert_eq!(queues.sent(now), [None]);
    assert!(queues.rows.is_empty() && queues.deadline().is_none());
}

#[test]
fn waiting_behind_a_local_holder_costs_no_call() {
    let (mut queues, now) = (Queues::new(REFRESH), Instant::now());
    queues.lead(1, true);
    assert_eq!(queues.sent(now), []);
    queues.set_head(&key("a"), None);
    assert_eq!(queues.sent(now), []);
}

#[test]
fn a_row_that_a_refusal_posted_is_sent_only_to_refresh_it() {
    let (mut queues, now) = (Queues::new(REFRESH), Instant::now());
    queues.note(&answer(acquire("Xa", 4), refused(1), now), now);
    queues.lead(4, false);
    assert_eq!(queues.sent(now + REFRESH - MS), []);
    assert_eq!(queues.sent(now + REFRESH), [Some(4)]);
    assert_eq!(queues.deadline(), Some(now + 2 * REFRESH));
}

#[test]
fn a_refusal_that_comes_after_its_request_has_gone_is_withdrawn() {
    let (mut queues, now) = (Queues::new(REFRESH), Instant::now());
    queues.note(&answer(acquire("a", 4), refused(0), now), now);
    assert_eq!(queues.sent(now), [None]);
}

#[test]
fn a_wake_up_that_shows_a_wrong_row_puts_it_right() {
    let (mut queues, now) = (Queues::new(REFRESH), Instant::now());
    queues.note_wake(&key("a"), Rank(9), now);
    assert_eq!(queues.sent(now), [None]);
    queues.lead(1, false);
    queues.sent(now);
    queues.note_wake(&key("a"), Rank(1), now);
    assert_eq!(queues.sent(now), []);
    queues.note_wake(&key("a"), Rank(9), now);
    assert_eq!(queues.sent(now), [Some(1)]);
}
