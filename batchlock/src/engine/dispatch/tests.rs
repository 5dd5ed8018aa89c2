use super::outbox::{KEYS_PER_CALL, KEYS_PER_LOCK_CALL};
use super::*;
use crate::ErrorKind;
use crate::engine::testing::{LEASE, MS, acquire, key, keys, renew};
use crate::store::{Action, Admin, Token, Verdict};

const TIMEOUT: Duration = Duration::from_secs(1);

/// Each operation's purpose is a number.
struct Rig {
    dispatch: Dispatch<u32>,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        Self { dispatch: Dispatch::new(TIMEOUT, String::new()), now: Instant::now() }
    }

    fn submit(&mut self, number: u32, op: Op) {
        self.dispatch.submit(number, [op], Patience::Since(self.now));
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
        let verdicts = sent.call().clone().into_ops().map(|_| Verdict::Done).collect();
        let reply = Reply { verdicts, fence: 1, clock: None, is_replicated: true };
        let answers = Vec::from_iter(self.dispatch.handle_reply(sent, reply));
        let repeats = answers.iter().map(|(_, answer)| answer.is_repeat).collect();
        answers.into_iter().for_each(|(id, answer)| self.dispatch.record(id, answer));
        repeats
    }

    fn fail(&mut self, sent: SentCall, fault: fn(Error) -> Fault) {
        self.dispatch.handle_fault(sent, &fault(Error::unavailable("the test's fault")), self.now);
    }

    /// Each result that is ready, and whether it is a success.
    fn results(&mut self) -> Vec<(u32, bool)> {
        let results = std::iter::from_fn(|| self.dispatch.poll_result(self.now));
        results.map(|(number, result)| (number, result.is_ok())).collect()
    }
}

fn release(letters: &str) -> Op {
    Op::release(keys(letters), Token(1))
}

#[test]
fn operations_of_one_kind_share_a_call_with_releases_in_front() {
    let mut rig = Rig::new();
    rig.submit(1, acquire("ab", 1));
    rig.submit(2, renew("c", Token(2)));
    rig.submit(3, release("d"));
    let [lock, _] = rig.expect(["dab", "c"]);
    rig.reply(lock);
    assert_eq!(rig.results(), [(3, true), (1, true)]);
}

#[test]
fn a_call_is_closed_when_it_is_full() {
    for (op, most) in [(release("a"), KEYS_PER_LOCK_CALL), (renew("a", Token(1)), KEYS_PER_CALL)] {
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
    let [first, _renewal] = rig.expect(["aab", "b"]);
    assert!(!rig.dispatch.has_calls());
    rig.reply(first);
    assert!(rig.dispatch.has_calls());
    rig.expect(["bcc"]);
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
fn an_eviction_that_may_have_run_and_a_renewal_are_never_resent() {
    let mut rig = Rig::new();
    rig.submit(1, Op::on(key("a"), Action::Admin(Admin::Evict(None))));
    rig.dispatch.submit(2, [renew("b", Token(1))], Patience::OneCall);
    rig.expect(["a", "b"]).into_iter().for_each(|sent| rig.fail(sent, Fault::Unanswered));
    assert_eq!(rig.results(), [(1, false), (2, false)]);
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
    let Failure { error, is_timeout } = rig.dispatch.poll_result(rig.now).unwrap().1.unwrap_err();
    assert!(is_timeout && error.kind() == ErrorKind::Unavailable);
    assert!(error.to_string().ends_with("the test's fault"));
    rig.reply(second);
    assert!(rig.results().is_empty() && rig.dispatch.is_idle());
}

#[test]
fn a_release_is_resent_after_its_timeout_and_an_acquire_is_not() {
    let mut rig = Rig::new();
    rig.submit(1, acquire("a", 1));
    rig.dispatch.submit(2, [release("b")], Patience::Persist(rig.now, LEASE));
    let [both] = rig.expect(["ba"]);
    rig.now += TIMEOUT;
    assert_eq!(rig.results(), [(1, false), (2, false)]);
    rig.fail(both, Fault::Unanswered);
    let [again] = rig.expect(["b"]);
    rig.now += LEASE;
    rig.fail(again, Fault::Unanswered);
    rig.expect([]);
    assert_eq!(rig.dispatch.deadline(), None);
}
