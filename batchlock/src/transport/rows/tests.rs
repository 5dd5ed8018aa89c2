use std::time::{Duration, Instant};

use super::{Head, Rows, STEP};
use crate::protocol::{
    Action, Call, CallKind, HEARTBEAT_INTERVAL, Heartbeat, NEAR_EXPIRY, Op, Priority,
    REPOST_INTERVAL, RequestedMode, SetRow, Usage, Verdict,
};
use crate::testing::{LEASE, MS, acquire, foreign_holder, key, one_server, refused, two_servers};
use crate::transport::slots::Slots;

struct Rig {
    rows: Rows,
    slots: Slots,
    now: Instant,
}

fn post(priority: i64) -> SetRow {
    SetRow::Post(Priority(priority))
}

fn withdraw(priority: i64, is_last: bool) -> SetRow {
    SetRow::Withdraw { priority: Priority(priority), is_last }
}

impl Rig {
    fn new() -> Self {
        Self { rows: Rows::new(HEARTBEAT_INTERVAL), slots: one_server(), now: Instant::now() }
    }

    fn lead(&mut self, letter: &str, priority: i64, is_key_claimed: bool) {
        let head = Head {
            priority: Priority(priority),
            wanted: RequestedMode::Exclusive,
            needs_row: !is_key_claimed,
            is_provisional: false,
            is_refused: !is_key_claimed,
            wants_usage: false,
        };
        self.rows.set_head(&key(letter), Some(head));
    }

    fn leave(&mut self, letter: &str) {
        self.rows.set_head(&key(letter), None);
    }

    /// The store refuses "a" to the request 4, whose holder has this long left.
    fn be_refused(&mut self, ttl: Duration) {
        let holder = Some(foreign_holder(ttl).into());
        let verdict = Verdict::Refused {
            has_row: true,
            index: 1,
            holder,
            usage: Usage::Exclusive,
            owns_some: false,
            is_first: true,
            has_bid: false,
        };
        self.rows.note(&acquire("Xa", 4), &verdict, &self.slots, self.now);
        self.lead("a", 4, false);
    }

    fn sent(&mut self) -> Vec<SetRow> {
        let ops = self.rows.poll_ops(&self.slots, self.now);
        self.rows.check();
        let change =
            |op: Op| if let Action::SetRow(it) = op.action { it } else { panic!("{op:?}") };
        ops.into_iter().map(change).collect()
    }

    /// Waits for the next heartbeats, and ends each with `was_alive`. Returns the keys of each, and
    /// how many of them are timed.
    fn heartbeat(&mut self, was_alive: Option<bool>) -> Vec<(String, usize)> {
        self.now = self.rows.deadline().unwrap();
        let mut asked = Vec::new();
        for (slot, mut ops) in self.rows.poll_heartbeats(Duration::ZERO, self.now) {
            let op = ops.pop().unwrap();
            let Action::Heartbeat(Heartbeat { timed, .. }) = &op.action else { panic!("{op:?}") };
            asked.push((op.keys.concat(), timed.len()));
            self.rows.finish_heartbeat(slot, was_alive, self.now);
        }
        asked
    }
}

#[test]
fn a_row_follows_the_head_and_is_withdrawn_after_the_last() {
    let mut rig = Rig::new();
    rig.lead("a", 1, false);
    assert_eq!(rig.sent(), [post(1)]);
    rig.lead("a", 1, false);
    assert_eq!(rig.sent(), []);
    rig.lead("a", 2, false);
    rig.lead("a", 3, true);
    assert_eq!(rig.sent(), [post(3)]);
    rig.leave("a");
    assert_eq!(rig.sent(), [withdraw(3, true)]);
    assert_eq!(rig.heartbeat(None), []);
    assert!(rig.rows.rows.is_empty() && rig.rows.deadline().is_none());
}

#[test]
fn each_slot_has_one_heartbeat_and_its_last_withdrawal_ends_it() {
    let mut rig = Rig { slots: two_servers(), ..Rig::new() };
    ["a", "{a}2", "b"].into_iter().for_each(|letter| rig.lead(letter, 1, false));
    rig.sent();
    assert_eq!(rig.heartbeat(Some(true)).len(), 2);
    ["a", "b", "{a}2"].into_iter().for_each(|letter| rig.leave(letter));
    assert_eq!(rig.sent(), [withdraw(1, false), withdraw(1, true), withdraw(1, true)]);
}

#[test]
fn a_slot_whose_heartbeat_is_in_flight_gets_no_second() {
    let mut rig = Rig::new();
    rig.lead("a", 1, false);
    rig.sent();
    assert_eq!(
        [1, 2].map(|heartbeats| rig
            .rows
            .poll_heartbeats(Duration::ZERO, rig.now + heartbeats * HEARTBEAT_INTERVAL)
            .len()),
        [1, 0]
    );
}

#[test]
fn heartbeats_fall_on_steps_of_the_servers_clock() {
    let mut rig = Rig::new();
    rig.lead("a", 1, false);
    rig.sent();
    rig.rows.poll_heartbeats(7 * STEP + 30 * MS, rig.now + HEARTBEAT_INTERVAL);
    assert_eq!(rig.rows.deadline(), Some(rig.now + 2 * HEARTBEAT_INTERVAL - 30 * MS));
}

#[test]
fn waiting_behind_a_local_holder_costs_no_call() {
    let mut rig = Rig::new();
    rig.lead("a", 1, true);
    assert_eq!((rig.sent(), rig.rows.deadline()), (vec![], None));
    rig.leave("a");
    assert_eq!(rig.sent(), []);
}

#[test]
fn a_row_is_posted_again_only_when_it_is_old_however_often_it_is_refused() {
    let mut rig = Rig::new();
    let start = rig.now;
    rig.be_refused(LEASE);
    while rig.sent().is_empty() {
        rig.be_refused(LEASE);
        rig.heartbeat(Some(true));
        assert!(rig.now < start + REPOST_INTERVAL + HEARTBEAT_INTERVAL);
    }
    assert!(rig.now >= start + REPOST_INTERVAL);
}

#[test]
fn rows_that_may_have_been_dropped_are_posted_again_once_a_heartbeat_is_answered() {
    let mishaps: [fn(&mut Rig); 3] = [
        |rig| drop(rig.heartbeat(Some(false))),
        |rig| {
            rig.heartbeat(None);
            assert_eq!(rig.sent(), []);
            rig.heartbeat(Some(true));
        },
        |rig| {
            rig.rows.note_disconnected(&rig.slots.partition(None), rig.now);
            rig.heartbeat(Some(true));
        },
    ];
    for mishap in mishaps {
        let mut rig = Rig::new();
        rig.be_refused(LEASE);
        assert_eq!(rig.sent(), []);
        mishap(&mut rig);
        assert_eq!(rig.sent(), [post(4)]);
    }
}

#[test]
fn a_heartbeat_asks_for_a_ttl_only_when_the_holder_must_have_renewed() {
    let mut rig = Rig::new();
    rig.be_refused(HEARTBEAT_INTERVAL + NEAR_EXPIRY + MS);
    rig.sent();
    assert_eq!([(); 3].map(|()| rig.heartbeat(Some(true))[0].1), [0, 1, 0]);
}

#[test]
fn a_refusal_that_comes_after_its_request_has_gone_is_withdrawn() {
    let mut rig = Rig::new();
    rig.rows.note(&acquire("a", 4), &refused(0), &rig.slots, rig.now);
    assert_eq!(rig.sent(), [withdraw(4, true)]);
}

#[test]
fn a_row_that_an_unanswered_call_may_have_left_is_put_right_at_the_next_heartbeat() {
    let (mut rig, mut call) = (Rig::new(), Call::empty(CallKind::Lock));
    call.add(acquire("ab", 4));
    rig.lead("a", 2, false);
    rig.sent();
    rig.rows.note_unanswered(&call, rig.now);
    assert_eq!(rig.sent(), []);
    rig.heartbeat(Some(true));
    assert_eq!(rig.sent(), [post(2), withdraw(4, false)]);
}

#[test]
fn a_wake_up_that_shows_a_wrong_row_puts_it_right() {
    let mut rig = Rig::new();
    rig.rows.note_wake(&key("a"), Priority(9));
    assert_eq!(rig.sent(), [withdraw(9, true)]);
    rig.lead("a", 1, false);
    rig.sent();
    rig.rows.note_wake(&key("a"), Priority(1));
    assert_eq!(rig.sent(), []);
    rig.rows.note_wake(&key("a"), Priority(9));
    assert_eq!(rig.sent(), [post(1)]);
}

#[test]
fn a_provisional_row_is_withdrawn_only_if_the_store_has_posted_it() {
    for (verdict, withdrawals) in
        [(Verdict::Done, vec![]), (Verdict::Posted, vec![withdraw(1, true)])]
    {
        let mut rig = Rig::new();
        rig.lead("a", 1, false);
        rig.rows.rows.get_mut(&key("a")).unwrap().head.as_mut().unwrap().is_provisional = true;
        let change = SetRow::PostUnlessTaken(Priority(1));
        assert_eq!(rig.sent(), [change]);
        rig.rows.note(&Op::on(key("a"), Action::SetRow(change)), &verdict, &rig.slots, rig.now);
        assert_eq!(rig.sent(), []);
        rig.leave("a");
        assert_eq!(rig.sent(), withdrawals);
    }
}
