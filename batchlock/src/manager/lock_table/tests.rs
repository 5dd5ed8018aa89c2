use std::time::{Duration, Instant};

use super::claiming::Lenders;
use super::conflicts::Blocker;
use super::queue::StandingRefusal;
use super::table::{Applicant, LockTable};
use crate::manager::priority::QueueOrder;
use crate::manager::request::{Goal, LockRequest};
use crate::protocol::{Keys, Priority, RequestId, RequestedMode, Result, Ticket, Token, Usage};
use crate::replication::Origin;
use crate::testing::{MS, key, keys, order, permit, request, wanting};
use crate::transport::Head;

fn nested(number: u64) -> QueueOrder {
    QueueOrder { priority: Priority(number as i64 - 1000), id: RequestId(number) }
}

impl LockTable {
    fn blocks(&self, letter: &str, order: QueueOrder, ancestors: &[u64]) -> Option<Blocker> {
        let request = &request(letter, ancestors);
        let applicant = Applicant { order, request, patience: None, needs_refusal_since: None };
        self.blocker(&key(letter), &applicant)
    }

    /// The request's number is also its token. It is inside all older requests that hold its keys.
    fn try_for(&mut self, number: u64, letters: &str) -> LockRequest {
        let request = request(letters, &Vec::from_iter(0..number));
        self.claim(RequestId(number), &request, Token(number), |_| false);
        request
    }

    /// Claims and grants. The request's number is also the fence of its fresh keys.
    fn hold(&mut self, number: u64, letters: &str) -> (Vec<u64>, Lenders) {
        let (request, mut fences) = (self.try_for(number, letters), vec![number; letters.len()]);
        let (_, lenders) = self.grant(RequestId(number), &request, &mut fences);
        self.check();
        (fences, lenders)
    }

    /// Drops claims, and returns the keys that are left unused under each token.
    fn end(&mut self, number: u64, letters: &str) -> Vec<(Token, Keys)> {
        let dropped = self.unclaim(RequestId(number), &keys(letters));
        dropped.into_iter().map(|it| (it.token, it.unused)).collect()
    }

    fn wait(&mut self, order: QueueOrder, letters: &str, ancestors: &[u64]) {
        let (request, patience) =
            (&request(letters, ancestors), ancestors.first().map(|_| 1000 * MS));
        let applicant = Applicant { order, request, patience, needs_refusal_since: None };
        self.enqueue(&applicant, &keys(letters));
        self.check();
    }

    /// The request `number` tries for "a", is refused until `retry_at`, and waits.
    fn be_refused(&mut self, number: u64, asked_at: Instant, retry_at: Instant) {
        let refusal = StandingRefusal {
            room_at: None,
            priority: order(number).priority,
            holder: None,
            origin: Origin::ANY,
            wanted: RequestedMode::Exclusive,
            usage: Usage::Exclusive,
            asked_at,
            outage: None,
        };
        self.refuse(&key("a"), refusal, Some(retry_at));
        self.unclaim(RequestId(number), &keys("a"));
        self.wait(order(number), "a", &[]);
    }

    fn all_ready(&mut self, now: Instant) -> Vec<u64> {
        std::iter::from_fn(|| self.pop_ready(now)).map(|id| id.0).collect()
    }
}

#[test]
fn a_claim_blocks_first_as_an_attempt_and_then_as_a_holder() {
    let mut table = LockTable::default();
    table.try_for(1, "a");
    assert_eq!(table.blocks("a", order(2), &[]), Some(Blocker::Attempt(RequestId(1))));
    table.grant(RequestId(1), &request("a", &[]), &mut [9]);
    assert_eq!(table.blocks("a", order(2), &[]), Some(Blocker::Holder(RequestId(1))));
    assert_eq!(table.blocks("b", order(2), &[]), None);
}

#[test]
fn a_key_is_lent_to_one_descendant_at_a_time_with_its_fence() {
    let mut table = LockTable::default();
    table.hold(1, "ab");
    assert_eq!(table.blocks("b", nested(2), &[1]), None);
    assert_eq!(table.hold(2, "bc"), (vec![1, 2], [(key("b"), RequestId(1))].into()));
    assert_eq!(table.blocks("b", nested(3), &[1]), Some(Blocker::Holder(RequestId(2))));
    assert_eq!(table.blocks("b", nested(3), &[1, 2]), None);
}

#[test]
fn a_key_is_unused_only_when_its_last_claim_goes() {
    let mut table = LockTable::default();
    table.hold(1, "ab");
    table.hold(2, "bc");
    assert_eq!(table.end(1, "ab")[..], [(Token(1), keys("a"))]);
    let rest = table.end(2, "bc");
    assert_eq!(rest[..], [(Token(1), keys("b")), (Token(2), keys("c"))]);
    assert!(table.is_empty());
}

#[test]
fn a_freed_key_goes_to_its_oldest_waiter() {
    let mut table = LockTable::default();
    table.hold(1, "a");
    [3, 2, 4].into_iter().for_each(|number| table.wait(order(number), "a", &[]));
    assert_eq!(table.all_ready(Instant::now()), []);
    table.end(1, "a");
    assert_eq!(table.all_ready(Instant::now()), [2]);
    assert_eq!(table.blocks("a", order(2), &[]), None);
    assert_eq!(table.blocks("a", order(3), &[]), Some(Blocker::Waiter(RequestId(2))));
}

#[test]
fn a_returned_key_goes_to_a_borrower_and_not_to_a_stranger() {
    let mut table = LockTable::default();
    table.hold(1, "a");
    table.hold(2, "a");
    table.wait(nested(3), "a", &[9]);
    table.wait(nested(4), "a", &[1]);
    table.end(2, "a");
    assert_eq!(table.all_ready(Instant::now()), [4]);
}

#[test]
fn a_lost_claim_keeps_nobody_out_and_still_owes_its_release() {
    let mut table = LockTable::default();
    table.hold(1, "a");
    table.retire_claims(Token(1), &keys("a"));
    assert_eq!(table.blocks("a", order(2), &[]), None);
    assert_eq!(table.hold(2, "a"), (vec![2], Lenders::new()));
    assert_eq!(table.end(1, "a")[..], [(Token(1), keys("a"))]);
    assert_eq!(table.lease_of(RequestId(2), &key("a")), Token(2));
}

#[test]
fn a_refusal_answers_for_younger_waiters_until_it_lapses() {
    let (mut table, now) = (LockTable::default(), Instant::now());
    table.try_for(2, "a");
    table.be_refused(2, now, now + 100 * MS);
    table.all_ready(now);
    assert_eq!(table.blocks("a", order(2), &[]), Some(Blocker::Store));
    assert_eq!(table.blocks("a", order(1), &[]), None, "an older request may fare better");
    let overdue = Applicant {
        order: order(2),
        request: &request("a", &[]),
        patience: None,
        needs_refusal_since: Some(now + MS),
    };
    assert_eq!(table.blocker(&key("a"), &overdue), None);

    assert_eq!(table.deadline(), Some(now + 100 * MS));
    assert_eq!(table.all_ready(now + 100 * MS), [2]);
    assert_eq!(table.blocks("a", order(2), &[]), None);
}

#[test]
fn a_wake_up_lifts_a_refusal_even_if_it_comes_first() {
    for is_early in [false, true] {
        let (mut table, now) = (LockTable::default(), Instant::now());
        table.try_for(1, "a");
        if is_early {
            table.wake(&key("a"), Origin::ANY);
        }
        table.be_refused(1, now, now + 100 * MS);
        if !is_early {
            table.wake(&key("a"), Origin::ANY);
        }
        assert_eq!(table.all_ready(now), [1]);
        assert_eq!(table.blocks("a", order(1), &[]), None);
    }
}

#[test]
fn a_watcher_is_ready_once_the_attempt_is_decided() {
    let mut table = LockTable::default();
    table.try_for(1, "a");
    [2, 3].into_iter().for_each(|number| table.wait(order(number), "a", &[]));
    table.watch(&key("a"), order(3));
    table.grant(RequestId(1), &request("a", &[]), &mut [1]);
    assert_eq!(table.all_ready(Instant::now()), [3]);
}

#[test]
fn each_new_head_is_reported_and_an_empty_queue_is_forgotten() {
    let mut table = LockTable::default();
    table.wait(order(5), "a", &[]);
    let head = Head {
        priority: Priority(5),
        wanted: RequestedMode::Exclusive,
        needs_row: true,
        is_provisional: false,
        is_refused: false,
        wants_usage: false,
    };
    assert_eq!(
        [table.pop_touched(false), table.pop_touched(false)],
        [Some((key("a"), Some(head))), None]
    );
    table.dequeue(order(5));
    table.all_ready(Instant::now());
    assert_eq!(table.pop_touched(false), Some((key("a"), None)));
    assert!(table.is_empty());
}

#[test]
fn a_waiter_whose_lender_ends_borrows_from_the_next_ancestor() {
    let mut table = LockTable::default();
    [1, 2, 3].into_iter().for_each(|number| drop(table.hold(number, "a")));
    table.wait(nested(4), "a", &[1, 2]);
    [2, 3].into_iter().for_each(|number| drop(table.end(number, "a")));
    assert_eq!(table.all_ready(Instant::now()), [4]);
}

#[test]
fn a_nested_waiter_is_held_back_only_while_nobody_has_its_key() {
    let (mut table, now) = (LockTable::default(), Instant::now());
    table.try_for(1, "a");
    table.be_refused(1, now, now + 9000 * MS);
    table.wait(order(2), "a", &[7]);
    let mut after = |is_free, ms: u32| {
        table.update_refusal(
            &key("a"),
            Origin::ANY,
            if is_free { Usage::Free } else { Usage::Exclusive },
            None,
        );
        table.all_ready(now + ms * MS);
        table.pop_held_back(now + ms * MS)
    };
    let looks = [(false, 0), (true, 2000), (false, 2999), (true, 3000), (true, 3999)];
    assert!(looks.into_iter().all(|(is_free, ms)| after(is_free, ms).is_none()));
    assert_eq!(after(true, 4000).unwrap(), [RequestId(2)]);
}

impl LockTable {
    /// Claims "a" unless it is blocked, and returns the token of its share, and whether that share
    /// already exists.
    fn ask(&mut self, number: u64, wanted: RequestedMode) -> Result<(Token, bool), Blocker> {
        let (order, request) = (order(number), &wanting(wanted));
        let applicant = Applicant { order, request, patience: None, needs_refusal_since: None };
        self.blocker(&key("a"), &applicant).map_or(Ok(()), Err)?;
        let plan = self.claim(order.id, request, Token(10 * number), |_| false);
        let share = plan.shares.pairs()[0].1;
        self.check();
        Ok((share.token, share.is_join))
    }
}

#[test]
fn readers_join_only_a_granted_row_and_the_last_frees_it() {
    let mut table = LockTable::default();
    let (row, is_join) = table.ask(1, RequestedMode::Shared).unwrap();
    assert!(!is_join);
    assert_eq!(table.ask(2, RequestedMode::Shared), Err(Blocker::Attempt(RequestId(1))));
    table.grant(RequestId(1), &wanting(RequestedMode::Shared), &mut [9]);
    assert_eq!([2, 3].map(|number| table.ask(number, RequestedMode::Shared)), [Ok((row, true)); 2]);
    for other in [RequestedMode::Exclusive, permit(5, 1)] {
        assert_eq!(table.ask(4, other), Err(Blocker::Holder(RequestId(1))));
    }
    let unused = [1, 3, 2].map(|number| table.end(number, "a").remove(0));
    assert_eq!(unused, [(row, keys("")), (row, keys("")), (row, keys("a"))]);
}

#[test]
fn no_permit_is_asked_for_behind_a_waiter_that_has_been_sent_and_only_the_store_counts_them() {
    let (mut table, wanted) = (LockTable::default(), permit(1, 1));
    let (first, _) = table.ask(1, wanted).unwrap();
    table.note_attempts_sent();
    assert_eq!(table.ask(2, wanted), Err(Blocker::Attempt(RequestId(1))));
    table.grant(RequestId(1), &wanting(wanted), &mut [9]);
    let (second, is_join) = table.ask(2, wanted).unwrap();
    assert!(second != first && !is_join);
    assert_eq!(table.end(1, "a"), [(first, keys("a"))]);
}

#[test]
fn a_writer_needs_a_row_behind_readers_but_not_behind_a_writer() {
    for (wanted, needs_row) in
        [(RequestedMode::Shared, true), (permit(2, 1), true), (RequestedMode::Exclusive, false)]
    {
        let mut table = LockTable::default();
        table.claim(RequestId(1), &wanting(wanted), Token(1), |_| false);
        table.grant(RequestId(1), &wanting(wanted), &mut [9]);
        table.wait(order(2), "a", &[]);
        assert_eq!(table.pop_touched(false).unwrap().1.unwrap().needs_row, needs_row, "{wanted:?}");
    }
}

#[test]
fn a_waiter_needs_a_row_behind_an_attempt_only_if_that_can_fail_on_a_free_key() {
    let resume = Goal::Resume(Ticket { owner: "stale".into(), issuer: Default::default() }.into());
    let cases = [("a", Goal::All, false), ("ab", Goal::All, true), ("a", resume, true)];
    for (letters, goal, needs_row) in cases {
        let (mut table, request) =
            (LockTable::default(), LockRequest { goal, ..request(letters, &[]) });
        table.claim(RequestId(1), &request, Token(1), |_| false);
        table.wait(order(2), "a", &[]);
        assert_eq!(table.pop_touched(false).unwrap().1.unwrap().needs_row, needs_row, "{letters}");
    }
}

#[test]
fn a_row_behind_an_attempt_that_one_call_decides_is_posted_only_by_that_call() {
    let mut table = LockTable::default();
    let mut head_behind = |attempt: Option<&str>, waiter| {
        table.wait(order(waiter), "a", &[]);
        attempt
            .map(|letters| table.claim(RequestId(1), &request(letters, &[]), Token(1), |_| false));
        let head = table.pop_touched(true).unwrap().1.unwrap();
        (head.needs_row, head.is_provisional)
    };
    assert_eq!(head_behind(Some("ab"), 3), (true, true));
    assert_eq!(head_behind(None, 2), (false, false), "the attempt has been sent");
}

#[test]
fn requests_that_never_wait_need_no_row() {
    let (mut table, mut try_a) = (LockTable::default(), request("a", &[]));
    table.try_for(1, "ab");
    try_a.options.wait = Duration::ZERO;
    let (request, order_of_try) = (&try_a, order(2));
    let applicant =
        Applicant { order: order_of_try, request, patience: None, needs_refusal_since: None };
    table.enqueue(&applicant, &keys("a"));
    assert!(!table.pop_touched(false).unwrap().1.unwrap().needs_row);
    table.wait(order(3), "a", &[]);
    assert!(table.pop_touched(false).unwrap().1.unwrap().needs_row);
}
