use std::time::{Duration, Instant};

use super::{Dispatch, DispatchSettings};
use crate::protocol::{
    Action, Admin, Error, ErrorKind, Fault, HolderId, Mode, Op, Priority, Reply, RequestId, SetRow,
    Source, Take, Token, Verdict,
};
use crate::replication::answer::Failure;
use crate::replication::pending::ResendPolicy;
use crate::replication::quorum::{Members, Quorum};
use crate::testing::{LEASE, MS, acquire, key, keys, refused, renew, two_owners};
use crate::transport::{
    ARGUMENTS_PER_CALL, BacklogPlace, KEYS_PER_LOCK_CALL, STALL, SentCall, Sequence, WINDOW,
};

const TIMEOUT: Duration = Duration::from_secs(1);

/// Each operation's purpose is a number.
struct Rig {
    dispatch: Dispatch<u32>,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        Self {
            dispatch: Dispatch::new(DispatchSettings {
                quorum: Quorum::new(1),
                prefix: String::new(),
                window: WINDOW,
                response_timeout: TIMEOUT,
            }),
            now: Instant::now(),
        }
    }

    fn submit(&mut self, number: u32, op: Op) {
        self.dispatch.submit(number, [op.into()], ResendPolicy::Since(self.now), self.now);
    }

    fn on_two_servers() -> Self {
        let mut rig = Self::new();
        rig.dispatch.set_owners(two_owners(), rig.now);
        rig
    }

    fn await_room(&mut self, number: u32, letters: &str) -> BacklogPlace {
        let place = BacklogPlace(self.now, RequestId(number.into()));
        self.dispatch.await_room(place, keys(letters), self.now);
        place
    }

    /// Sends a window's worth of keys to the server of `letter`.
    fn fill(&mut self, letter: &str) -> SentCall {
        let keys = (0..WINDOW).map(|number| format!("{{{letter}}}{number}").into()).collect();
        self.submit(0, Op::release(keys, Token(1), Mode::Exclusive));
        self.dispatch.poll_calls(self.now).pop().unwrap()
    }

    /// Polls, and checks each call's keys in the order of running.
    #[track_caller]
    fn expect<const N: usize>(&mut self, expected: [&str; N]) -> [SentCall; N] {
        let calls = self.dispatch.poll_calls(self.now);
        self.dispatch.check();
        let letters = |sent: &SentCall| String::from_iter(sent.call().keys().map(|key| &**key));
        assert_eq!(Vec::from_iter(calls.iter().map(letters)), expected);
        calls.try_into().ok().unwrap()
    }

    /// Answers a call, and says of each operation whether it is a repeat.
    fn reply(&mut self, sent: SentCall) -> Vec<bool> {
        self.reply_with(sent, &Verdict::Done)
    }

    fn reply_with(&mut self, sent: SentCall, verdict: &Verdict) -> Vec<bool> {
        let verdicts = sent.call().clone().into_ops().map(|_| verdict.clone()).collect();
        let reply = Reply { fence: 1, lowest_fence: 1, ..Reply::new(verdicts) };
        let answers = Vec::from_iter(self.dispatch.handle_reply(sent, reply, self.now));
        let repeats = answers.iter().map(|(_, answer)| answer.is_repeat).collect();
        answers.into_iter().for_each(|(id, answer)| self.dispatch.record(id, answer, self.now));
        repeats
    }

    fn fail(&mut self, sent: SentCall, fault: fn(Error) -> Fault) {
        self.dispatch.handle_fault(sent, &fault(Error::unavailable("the test's fault")), self.now);
    }

    /// Each result that is ready, then each request that leaves a backlog, and whether it is a
    /// success.
    fn results(&mut self) -> Vec<(u32, bool)> {
        let results = std::iter::from_fn(|| self.dispatch.poll_result(self.now));
        let mut all = Vec::from_iter(results.map(|(number, result)| (number, result.is_ok())));
        let admitted = std::iter::from_fn(|| self.dispatch.poll_admitted(self.now));
        all.extend(admitted.map(|(id, result)| (id.0 as u32, result.is_ok())));
        all
    }
}

fn release(letters: &str) -> Op {
    Op::release(keys(letters), Token(1), Mode::Exclusive)
}

#[test]
fn operations_of_one_kind_share_a_call_with_releases_in_front() {
    let mut rig = Rig::new();
    rig.submit(1, acquire("ab", 1));
    rig.submit(2, renew("c", Token(2)));
    rig.submit(3, release("d"));
    let [_, lock] = rig.expect(["c", "dab"]);
    rig.reply(lock);
    assert_eq!(rig.results(), [(3, true), (1, true)]);
}

#[test]
fn a_call_is_closed_when_it_is_full() {
    for (op, most) in
        [(release("a"), KEYS_PER_LOCK_CALL), (renew("a", Token(1)), ARGUMENTS_PER_CALL / 4)]
    {
        let mut rig = Rig::new();
        (0..=most).for_each(|it| rig.submit(0, Op::on(key(&it.to_string()), op.action.clone())));
        let calls = rig.dispatch.poll_calls(rig.now);
        assert_eq!(Vec::from_iter(calls.iter().map(SentCall::key_count)), [most, 1]);
    }
}

#[test]
fn an_acquire_shares_a_call_with_the_release_before_it_but_not_the_one_after() {
    let mut rig = Rig::new();
    rig.submit(1, release("a"));
    rig.submit(2, acquire("ab", 2));
    rig.submit(3, release("bc"));
    rig.submit(4, acquire("c", 4));
    rig.submit(5, renew("b", Token(2)));
    let [_renewal, first] = rig.expect(["b", "aab"]);
    assert!(!rig.dispatch.has_calls());
    rig.reply(first);
    assert!(rig.dispatch.has_calls());
    rig.expect(["bcc"]);
}

#[test]
fn a_row_stays_until_the_call_of_an_acquire_that_follows_a_detach() {
    let (mut rig, source) = (Rig::new(), Source::of("old".into()));
    rig.submit(1, Op::hand_over(keys("ab"), Mode::Shared, source, (Token(1), LEASE), "".into()));
    rig.submit(2, acquire("b", 2));
    let withdrawal = Action::SetRow(SetRow::Withdraw { priority: Priority(2), is_last: false });
    rig.submit(3, Op::on(key("b"), withdrawal.clone()));
    rig.submit(4, Op::on(key("c"), withdrawal));
    let [detach] = rig.expect(["cab"]);
    rig.reply(detach);
    rig.expect(["bb"]);
}

#[test]
fn an_operation_across_slots_is_split_and_still_has_one_result() {
    let mut rig = Rig::new();
    rig.submit(1, acquire("ab", 1));
    let [whole] = rig.expect(["ab"]);
    rig.fail(whole, |_| Fault::CrossSlot);
    let [first, second] = rig.expect(["b", "a"]);
    assert_eq!(rig.reply(second), [false]);
    assert_eq!(rig.results(), []);
    rig.reply(first);
    assert_eq!(rig.results(), [(1, true)]);
    rig.submit(2, release("ab"));
    let [first, second] = rig.expect(["b", "a"]);
    [first, second].into_iter().for_each(|sent| rig.fail(sent, Fault::Rejected));
    assert_eq!(rig.results(), [(2, false)]);
}

#[test]
fn a_resend_keeps_its_turn_and_knows_whether_it_may_be_a_repeat() {
    let faults: [fn(Error) -> Fault; 2] = [Fault::NotRun, Fault::Unanswered];
    for (fault, is_repeat) in faults.into_iter().zip([false, true]) {
        let mut rig = Rig::new();
        rig.submit(1, acquire("a", 1));
        let [first] = rig.expect(["a"]);
        rig.submit(2, release("ab"));
        rig.expect([]);
        rig.fail(first, fault);
        let [second] = rig.expect(["a"]);
        rig.fail(second, Fault::NotRun);
        rig.expect([]);
        rig.now = rig.dispatch.deadline().unwrap();
        assert_eq!(rig.results(), []);
        let [third] = rig.expect(["a"]);
        assert_eq!(rig.reply(third), [is_repeat]);
        rig.expect(["ab"]);
    }
}

#[test]
fn one_rejected_operation_does_not_fail_those_that_shared_its_call() {
    let mut rig = Rig::new();
    rig.submit(1, acquire("a", 1));
    rig.submit(2, acquire("b", 2));
    let [shared] = rig.expect(["ab"]);
    rig.fail(shared, Fault::Rejected);
    let [bad, good] = rig.expect(["a", "b"]);
    rig.fail(bad, Fault::Rejected);
    rig.reply(good);
    assert_eq!(rig.results(), [(1, false), (2, true)]);
}

#[test]
fn a_forced_release_that_may_have_run_and_a_renewal_are_never_resent() {
    let mut rig = Rig::new();
    rig.submit(1, Op::on(key("a"), Action::Admin(Admin::Free(vec![HolderId::Foreign(None)]))));
    rig.dispatch.submit(2, [renew("b", Token(1)).into()], ResendPolicy::OneTry, rig.now);
    rig.expect(["b", "a"]).into_iter().for_each(|sent| rig.fail(sent, Fault::Unanswered));
    assert_eq!(rig.results(), [(2, false), (1, false)]);
    rig.expect([]);
}

#[test]
fn a_release_in_a_moving_slot_goes_key_by_key_without_helpers() {
    let mut rig = Rig::new();
    rig.submit(1, release("ab"));
    let [whole] = rig.expect(["ab"]);
    assert!(whole.route().has_helpers);
    rig.fail(whole, |_| Fault::Migrating);
    assert!(rig.expect(["a", "b"]).iter().all(|sent| !sent.route().has_helpers));
}

#[test]
fn a_timeout_is_the_only_result_and_names_the_latest_trouble() {
    let mut rig = Rig::new();
    rig.submit(1, acquire("a", 1));
    let [first] = rig.expect(["a"]);
    rig.fail(first, Fault::NotRun);
    let [second] = rig.expect(["a"]);
    assert!(rig.dispatch.poll_result(rig.now + TIMEOUT - MS).is_none());
    rig.now += TIMEOUT;
    let Failure { error, reached, .. } = rig.dispatch.poll_result(rig.now).unwrap().1.unwrap_err();
    assert!(!reached.is_empty() && error.kind() == ErrorKind::Unavailable);
    assert!(error.to_string().ends_with("the test's fault"));
    rig.reply(second);
    assert!(rig.results().is_empty() && rig.dispatch.is_idle());
}

#[test]
fn a_release_is_resent_after_its_timeout_and_an_acquire_is_not() {
    let mut rig = Rig::new();
    rig.submit(1, acquire("a", 1));
    rig.dispatch.submit(2, [release("b").into()], ResendPolicy::Persist(rig.now, LEASE), rig.now);
    let [both] = rig.expect(["ba"]);
    rig.now += TIMEOUT;
    assert_eq!(rig.results(), [(1, false), (2, false)]);
    rig.fail(both, Fault::Unanswered);
    let [again] = rig.expect(["b"]);
    rig.now += LEASE;
    rig.fail(again, Fault::Unanswered);
    rig.now += TIMEOUT;
    assert_eq!(rig.results(), []);
    rig.expect([]);
    assert_eq!(rig.dispatch.deadline(), None);
}

#[test]
fn only_a_window_of_keys_is_in_flight_and_renewals_pass_the_rest() {
    let mut rig = Rig::new();
    let full = rig.fill("a");
    rig.submit(1, release("b"));
    rig.submit(2, renew("c", Token(2)));
    rig.expect(["c"]);
    rig.reply(full);
    rig.expect(["b"]);
}

#[test]
fn the_response_timeout_runs_only_while_the_server_is_silent() {
    let mut rig = Rig::new();
    let mut full = rig.fill("a");
    rig.await_room(1, "a");
    for _ in 0..5 {
        rig.now += TIMEOUT - MS;
        rig.reply(full);
        full = rig.fill("a");
        assert_eq!(rig.results(), [(0, true)]);
    }
    rig.now += TIMEOUT;
    assert_eq!(rig.results(), [(0, false), (1, false)]);
}

#[test]
fn a_full_or_silent_server_holds_up_no_other() {
    let mut rig = Rig::on_two_servers();
    let _full = rig.fill("a");
    rig.await_room(1, "a");
    rig.await_room(2, "b");
    assert_eq!(rig.results(), [(2, true)]);
    rig.await_room(3, "ab");
    rig.await_room(4, "b");
    assert_eq!(rig.results(), [(4, true)]);
}

#[test]
fn a_batch_across_servers_has_room_kept_for_it_unless_one_stalls() {
    for stalls in [false, true] {
        let mut rig = Rig::on_two_servers();
        let full = rig.fill("a");
        rig.await_room(1, "ba");
        rig.await_room(2, "b");
        assert_eq!((rig.results(), rig.dispatch.deadline()), (vec![], Some(rig.now + STALL)));
        if stalls {
            rig.now += STALL;
            assert_eq!(rig.results(), [(2, true)]);
        } else {
            rig.reply(full);
            assert_eq!(rig.results(), [(0, true), (1, true), (2, true)]);
        }
    }
}

#[test]
fn each_caller_that_gives_up_at_the_front_lets_one_in_from_the_back() {
    let mut rig = Rig::new();
    let full = rig.fill("a");
    let places = [1, 2, 3, 4, 5].map(|number| rig.await_room(number, "a"));
    [2, 0].into_iter().for_each(|index| rig.dispatch.leave_backlog(places[index], true));
    rig.reply(full);
    assert_eq!(rig.results(), [(0, true), (5, true), (2, true), (4, true)]);
}

#[test]
fn a_server_that_is_down_gets_one_part_at_a_time_and_what_never_ran_says_so() {
    let mut rig = Rig::new();
    let (now, together) = (rig.now, |op| (op, Sequence::Together));
    let ids = ["a", "b"]
        .map(|it| rig.dispatch.submit_grant(1, together(acquire(it, 1)), Members::ALL, now, now));
    let [both] = rig.expect(["ab"]);
    rig.fail(both, Fault::NotRun);
    let [probe] = rig.expect(["a"]);
    rig.expect([]);
    assert_eq!(ids.map(|id| rig.dispatch.cancel(id).len()), [1, 0]);
    rig.reply(probe);
    rig.expect([]);
}

#[test]
fn a_slot_that_keeps_failing_times_out_though_its_server_answers() {
    let mut rig = Rig::on_two_servers();
    let give_up_at = rig.now + TIMEOUT;
    rig.submit(1, acquire("a", 1));
    while rig.results().is_empty() {
        let [moving] = rig.expect(["a"]);
        assert!(rig.now <= give_up_at);
        rig.fail(moving, |_| Fault::Migrating);
        rig.now = rig.dispatch.outboxes.deadline().unwrap();
    }
    assert!(rig.now >= give_up_at);
}

#[test]
fn a_renewal_tries_every_slot_before_it_fails() {
    let mut rig = Rig::on_two_servers();
    rig.dispatch.submit(1, [renew("bf", Token(1)).into()], ResendPolicy::OneTry, rig.now);
    let [first, second] = rig.expect(["f", "b"]);
    rig.fail(first, Fault::NotRun);
    assert_eq!(rig.results(), []);
    rig.reply(second);
    assert_eq!(rig.results(), [(1, false)]);
}

#[test]
fn a_later_stage_goes_only_if_the_last_was_granted() {
    let mut rig = Rig::on_two_servers();
    let now = rig.now;
    let start = |rig: &mut Rig, sequence| {
        rig.dispatch.submit_grant(1, (acquire("abf", 1), sequence), Members::ALL, now, now);
    };
    start(&mut rig, Sequence::StartingWith(key("a")));
    let [first] = rig.expect(["a"]);
    rig.reply(first);
    rig.expect(["f", "b"]).into_iter().for_each(|sent| drop(rig.reply(sent)));
    assert_eq!(rig.results(), [(1, true)]);

    start(&mut rig, Sequence::InSlotOrder);
    let [lowest] = rig.expect(["f"]);
    rig.reply(lowest);
    let [next] = rig.expect(["b"]);
    rig.reply_with(next, &refused(0));
    rig.expect([]);
    assert_eq!(rig.results(), [(1, true)]);
}

#[test]
fn candidates_are_asked_for_in_order_until_enough_are_picked() {
    let (mut rig, mut op) = (Rig::on_two_servers(), acquire("dbaf", 1));
    let Action::Acquire(acquire) = &mut op.action else { unreachable!() };
    acquire.take = Take::Any(1);
    rig.dispatch.submit_grant(1, (op, Sequence::Together), Members::ALL, rig.now, rig.now);
    for (candidate, picked) in [("d", vec![]), ("b", vec![0])] {
        let [sent] = rig.expect([candidate]);
        rig.reply_with(sent, &Verdict::Picked(picked));
    }
    rig.expect([]);
    assert_eq!(rig.results(), [(1, true)]);
}
