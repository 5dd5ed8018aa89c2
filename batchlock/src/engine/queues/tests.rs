use super::*;
use crate::engine::testing::{LEASE, MS, acquire, answer, key, one_server, refused, two_servers};
use crate::store::Usage;
use crate::store::{CallKind, Occupant};

struct Rig {
    queues: Queues,
    slots: Slots,
    now: Instant,
}

fn post(rank: i64) -> SetRow {
    SetRow::Post(Rank(rank))
}

fn withdraw(rank: i64, is_last: bool) -> SetRow {
    SetRow::Withdraw { rank: Rank(rank), is_last }
}

impl Rig {
    fn new() -> Self {
        Self { queues: Queues::new(BEAT), slots: one_server(), now: Instant::now() }
    }

    fn lead(&mut self, letter: &str, rank: i64, is_key_claimed: bool) {
        let head = Head {
            rank: Rank(rank),
            way: Way::Exclusive,
            needs_row: !is_key_claimed,
            is_refused: !is_key_claimed,
            wants_usage: false,
        };
        self.queues.set_head(&key(letter), Some(head));
    }

    fn leave(&mut self, letter: &str) {
        self.queues.set_head(&key(letter), None);
    }

    /// The store refuses "a" to the request 4, whose holder has this long left.
    fn be_refused(&mut self, ttl: Duration) {
        let occupant = Some(Occupant { value: None, ttl: Some(ttl) });
        let verdict = Verdict::Refused {
            index: 1,
            occupant,
            usage: Usage::Exclusive,
            owns_some: false,
            is_first: true,
        };
        self.queues.note(&answer(acquire("Xa", 4), verdict, self.now), &self.slots, self.now);
        self.lead("a", 4, false);
    }

    fn sent(&mut self) -> Vec<SetRow> {
        let ops = self.queues.poll_ops(&self.slots, self.now);
        self.queues.check();
        let change =
            |op: Op| if let Action::SetRow(it) = op.action { it } else { panic!("{op:?}") };
        ops.into_iter().map(change).collect()
    }

    /// Waits for the next beats, and ends each: with no answer, or with whether it `was_beating`.
    /// Returns the keys of each, and how many are timed.
    fn beat(&mut self, was_beating: Option<bool>) -> Vec<(String, usize)> {
        self.now = self.queues.deadline().unwrap();
        let mut asked = Vec::new();
        for (slot, mut ops) in self.queues.poll_beats(Duration::ZERO, self.now) {
            let op = ops.pop().unwrap();
            let Action::Beat(Beat { timed, .. }) = &op.action else { panic!("{op:?}") };
            asked.push((op.keys.concat(), timed.len()));
            let verdict =
                was_beating.map(|it| Verdict::Beaten { was_beating: it, sightings: vec![] });
            let answers = verdict.map(|verdict| [answer(op, verdict, self.now)]);
            self.queues.finish_beat(slot, answers.as_ref().map(|it| &it[..]), self.now);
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
    assert_eq!(rig.beat(None), []);
    assert!(rig.queues.rows.is_empty() && rig.queues.deadline().is_none());
}

#[test]
fn each_slot_has_one_beat_and_its_last_withdrawal_ends_it() {
    let mut rig = Rig { slots: two_servers(), ..Rig::new() };
    ["a", "{a}2", "b"].into_iter().for_each(|letter| rig.lead(letter, 1, false));
    rig.sent();
    assert_eq!(rig.beat(Some(true)).len(), 2);
    ["a", "b", "{a}2"].into_iter().for_each(|letter| rig.leave(letter));
    assert_eq!(rig.sent(), [withdraw(1, false), withdraw(1, true), withdraw(1, true)]);
}

#[test]
fn a_slot_whose_beat_is_in_flight_gets_no_second() {
    let mut rig = Rig::new();
    rig.lead("a", 1, false);
    rig.sent();
    assert_eq!(
        [1, 2].map(|beats| rig.queues.poll_beats(Duration::ZERO, rig.now + beats * BEAT).len()),
        [1, 0]
    );
}

#[test]
fn beats_fall_on_steps_of_the_servers_clock() {
    let mut rig = Rig::new();
    rig.lead("a", 1, false);
    rig.sent();
    rig.queues.poll_beats(7 * STEP + 30 * MS, rig.now + BEAT);
    assert_eq!(rig.queues.deadline(), Some(rig.now + 2 * BEAT - 30 * MS));
}

#[test]
fn waiting_behind_a_local_holder_costs_no_call() {
    let mut rig = Rig::new();
    rig.lead("a", 1, true);
    assert_eq!((rig.sent(), rig.queues.deadline()), (vec![], None));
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
        rig.beat(Some(true));
        assert!(rig.now < start + REPOST + BEAT);
    }
    assert!(rig.now >= start + REPOST);
}

#[test]
fn rows_that_may_have_been_dropped_are_posted_again_once_a_beat_is_answered() {
    let mishaps: [fn(&mut Rig); 3] = [
        |rig| drop(rig.beat(Some(false))),
        |rig| {
            rig.beat(None);
            assert_eq!(rig.sent(), []);
            rig.beat(Some(true));
        },
        |rig| {
            rig.queues.note_disconnected(None, &rig.slots, rig.now);
            rig.beat(Some(true));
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
fn a_beat_asks_for_a_ttl_only_when_the_holder_must_have_renewed() {
    let mut rig = Rig::new();
    rig.be_refused(BEAT + NEAR + MS);
    rig.sent();
    assert_eq!([(); 3].map(|()| rig.beat(Some(true))[0].1), [0, 1, 0]);
}

#[test]
fn a_refusal_that_comes_after_its_request_has_gone_is_withdrawn() {
    let mut rig = Rig::new();
    rig.queues.note(&answer(acquire("a", 4), refused(0), rig.now), &rig.slots, rig.now);
    assert_eq!(rig.sent(), [withdraw(4, true)]);
}

#[test]
fn a_row_that_an_unanswered_call_may_have_left_is_put_right_at_the_next_beat() {
    let (mut rig, mut call) = (Rig::new(), Call::empty(CallKind::Lock));
    call.add(acquire("ab", 4));
    rig.lead("a", 2, false);
    rig.sent();
    rig.queues.note_unanswered(&call, rig.now);
    assert_eq!(rig.sent(), []);
    rig.beat(Some(true));
    assert_eq!(rig.sent(), [post(2), withdraw(4, false)]);
}

#[test]
fn a_wake_up_that_shows_a_wrong_row_puts_it_right() {
    let mut rig = Rig::new();
    rig.queues.note_wake(&key("a"), Rank(9));
    assert_eq!(rig.sent(), [withdraw(9, true)]);
    rig.lead("a", 1, false);
    rig.sent();
    rig.queues.note_wake(&key("a"), Rank(1));
    assert_eq!(rig.sent(), []);
    rig.queues.note_wake(&key("a"), Rank(9));
    assert_eq!(rig.sent(), [post(1)]);
}
