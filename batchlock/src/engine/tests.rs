//! One engine on the memory store, with a clock that the test controls.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Engine, Settings};
use crate::manager::{
    AdminRequest, Ancestors, Disposal, Ending, LockRequest, Nesting, Options, Output,
};
use crate::protocol::{
    Acquire, Action, Admin, Call, CallKind, HEARTBEAT_INTERVAL, Heartbeat, Identity, IfRefused,
    Keys, Op, Priority, RequestId, RequestedMode, Route, ServerId, SetRow, Signal, StoreId, Take,
    Token, Verdict,
};
use crate::replication::Quorum;
use crate::steps::STEPS;
use crate::stores::{Lifetimes, Lookout, Memory, RecoverySettings, ServerFacts, Session};
use crate::testing::{LEASE, MS, acquire, identity, key, options, request, wanting};
use crate::transport::{SentCall, WINDOW};

fn numbered(keys: impl IntoIterator<Item = usize>) -> LockRequest {
    let keys: Keys = keys.into_iter().map(|key| format!("{key:09}").into()).collect();
    LockRequest { keys, ..request("", &[]) }
}

fn settings(quorum: Quorum) -> Settings {
    Settings::new(identity(), quorum, HEARTBEAT_INTERVAL, Duration::ZERO)
}

/// Runs an operation of another locker on the key 0.
fn run_elsewhere(store: &mut Memory, locker: u8, action: Action, time: Duration) {
    let mut call = Call::empty(CallKind::of(&action));
    call.add(Op::on(format!("{:09}", 0).into(), action));
    let route = Route { has_helpers: true, ..Route::default() };
    store.run(&Identity::new([locker; 12]), &call, route, time);
}

struct Rig {
    engine: Engine,
    store: Memory,
    started: Instant,
    made: u64,
    granted: usize,
}

impl Rig {
    fn new() -> Self {
        let (started, store) = (Instant::now(), Memory::new(Lifetimes::REAL));
        let mut engine = Engine::new(settings(Quorum::new(1)), started);
        engine.handle_signal(StoreId(0), Signal::Listening(ServerId::default(), true));
        Self { engine, store, started, made: 0, granted: 0 }
    }

    fn lock(&mut self, keys: impl IntoIterator<Item = usize>, ancestors: &Ancestors) -> RequestId {
        self.made += 1;
        let nesting = Nesting { ancestors: ancestors.clone(), ..Nesting::default() };
        let request = LockRequest { nesting, ..numbered(keys) };
        self.engine.manager.request(RequestId(self.made), request);
        self.serve();
        RequestId(self.made)
    }

    /// Takes the keys `0..count`, and returns their hold and the ancestors of what is inside it.
    fn lender(&mut self, count: usize) -> (RequestId, Ancestors) {
        let id = self.lock(0..count, &Ancestors::default());
        (id, Ancestors::default().with(id, None))
    }

    fn end_all(&mut self, ids: impl IntoIterator<Item = RequestId>) {
        for id in ids {
            self.engine.manager.end(id, Ending::default());
            self.serve();
        }
    }

    fn time(&self) -> Duration {
        self.engine.manager.now() - self.started
    }

    fn elsewhere(&mut self, locker: u8, action: Action) {
        let time = self.time();
        run_elsewhere(&mut self.store, locker, action, time);
    }

    /// Lets time pass until `time` or a grant, with no wake-up delivered.
    fn wait_until(&mut self, time: Duration) {
        while self.granted == 0 && self.time() < time {
            let end = self.started + time;
            self.engine
                .manager
                .advance(self.engine.manager.deadline().map_or(end, |next| next.min(end)));
            self.serve();
        }
    }

    fn serve(&mut self) {
        while self.engine.has_calls() {
            for sent in self.engine.poll_calls() {
                let time = self.time();
                let (reply, _) = self.store.run(&identity(), sent.call(), sent.route(), time);
                self.engine.handle_reply(sent, Ok(reply));
            }
        }
        while let Some((_, output)) = self.engine.manager.poll_output() {
            self.granted += usize::from(matches!(output, Output::Granted { .. }));
        }
    }
}

/// Ten times the size costs a little over ten times the steps, because of the ordered collections.
/// Anything quadratic would cost a hundred times.
#[track_caller]
fn assert_linear(family: impl Fn(&mut Rig, usize)) {
    let [small, large] = [300, 3000].map(|size| {
        let (mut rig, before) = (Rig::new(), STEPS.get());
        family(&mut rig, size);
        assert!(rig.granted >= size && rig.engine.manager.components().1.is_empty());
        STEPS.get() - before
    });
    assert!(0 < small && large < 16 * small, "{small} steps, and then {large}");
}

#[test]
fn nested_waiters_on_one_key() {
    assert_linear(|rig, size| {
        let (lender, inside) = rig.lender(1);
        let waiters = Vec::from_iter((0..size).map(|_| rig.lock([0], &inside)));
        rig.end_all(waiters.into_iter().chain([lender]));
    });
}

#[test]
fn nested_waiters_from_many_bodies_on_one_key() {
    assert_linear(|rig, size| {
        let outer = Vec::from_iter((1..=size).map(|key| rig.lock([key], &Ancestors::default())));
        let inner = Vec::from_iter(
            outer.iter().map(|id| rig.lock([0], &Ancestors::default().with(*id, None))),
        );
        rig.end_all(inner.into_iter().chain(outer));
    });
}

#[test]
fn slow_nested_waiters_whose_holder_has_as_many_of_its_own() {
    assert_linear(|rig, size| {
        let mut ids = vec![rig.lender(1).0];
        for key in [1, 2] {
            let body = rig.lock([key], &Ancestors::default());
            let inside = Ancestors::default().with(body, None);
            ids.extend((0..size).map(|_| rig.lock([key - 1], &inside)).chain([body]));
        }
        rig.engine.manager.advance(rig.started + 1000 * MS);
        rig.end_all(ids);
    });
}

#[test]
fn joined_borrowers_that_end_before_or_after_their_lender() {
    for lender_ends_at in [0, usize::MAX] {
        assert_linear(|rig, size| {
            let (lender, inside) = rig.lender(size);
            let mut ids = Vec::from_iter((0..size).map(|key| rig.lock([key], &inside)));
            ids.insert(lender_ends_at.min(size), lender);
            rig.end_all(ids);
        });
    }
}

#[test]
fn a_recursion_that_ends_from_the_inside_or_the_outside() {
    for is_from_inside in [true, false] {
        assert_linear(|rig, depth| {
            let (mut ids, mut inside) = (Vec::new(), Ancestors::default());
            for _ in 0..depth {
                ids.push(rig.lock([0], &inside));
                inside = inside.with(RequestId(rig.made), None);
            }
            if is_from_inside {
                ids.reverse();
            }
            rig.end_all(ids);
        });
    }
}

#[test]
fn whoever_is_first_by_then_notices_an_expiry_at_once() {
    for ttl in [100, 650, 750, 3100, 20_000].map(|ms| ms * MS) {
        let mut rig = Rig::new();
        let (token, priority) = (Token(1), Priority(-1));
        rig.elsewhere(
            1,
            Action::Acquire(Acquire {
                token,
                ttl,
                label: "".into(),
                priority,
                if_refused: IfRefused::Leave,
                take: Take::EXCLUSIVE,
            }),
        );
        if ttl > 3000 * MS {
            rig.elsewhere(2, Action::SetRow(SetRow::Post(priority)));
        }
        rig.lender(1);
        rig.wait_until(2 * ttl);
        assert_eq!((rig.granted, rig.time()), (1, ttl + MS));
    }
}

#[test]
fn dead_waiters_hold_a_free_key_for_under_two_seconds() {
    for died_at in (0..20).map(|step| step * 130 * MS) {
        let mut rig = Rig::new();
        (1..100)
            .for_each(|dead| rig.elsewhere(100 + dead, Action::SetRow(SetRow::Post(Priority(-1)))));
        rig.lender(1);
        for time in [died_at / 3, died_at * 2 / 3, died_at] {
            rig.wait_until(time);
            (1..100).for_each(|dead| {
                rig.elsewhere(100 + dead, Action::Heartbeat(Heartbeat { timed: vec![], near: MS }))
            });
        }
        assert_eq!(rig.granted, 0, "they were passed while alive");
        rig.wait_until(died_at + 2000 * MS);
        assert_eq!(rig.granted, 1);
    }
}

#[test]
fn a_reader_whose_company_is_lost_while_it_joins_takes_a_row_of_its_own() {
    let mut rig = Rig::new();
    let reader = |lease| LockRequest {
        options: Options { lease, ..options() },
        ..wanting(RequestedMode::Shared)
    };
    rig.engine.manager.request(RequestId(1), reader(100 * MS));
    rig.serve();
    rig.engine.manager.request(RequestId(2), reader(LEASE));
    let join = rig.engine.poll_calls().remove(0);
    let (reply, _) = rig.store.run(&identity(), join.call(), join.route(), rig.time());
    rig.engine.manager.advance(rig.started + 100 * MS);
    rig.engine.handle_reply(join, Ok(reply));
    rig.serve();
    let [first, second] =
        [1, 2].map(|id| rig.engine.manager.components().0.lease_of(RequestId(id), &key("a")));
    assert!(
        rig.engine.manager.components().2.loss(first).is_some()
            && rig.engine.manager.components().2.loss(second).is_none()
    );
    assert_eq!(rig.granted, 2);
}

#[test]
fn a_batch_whose_kept_key_is_lost_while_it_asks_for_the_rest_takes_all_anew() {
    let mut rig = Rig::new();
    let options = || Options { lease: 300 * MS, keep: 100 * MS, ..options() };
    let keeping = |letters| LockRequest { options: options(), ..request(letters, &[]) };
    // The first grant starts the counter, so that the second has spare fences.
    for (id, letter) in [(1, "c"), (2, "a")] {
        rig.engine.manager.request(RequestId(id), keeping(letter));
        rig.serve();
        rig.end_all([RequestId(id)]);
        rig.engine.manager.advance(rig.engine.manager.now() + 45 * MS);
    }
    rig.engine.manager.request(RequestId(3), keeping("ab"));
    let rest = rig.engine.poll_calls().remove(0);
    assert_eq!(Vec::from_iter(rest.call().keys()), [&key("b")]);
    let (reply, _) = rig.store.run(&identity(), rest.call(), rest.route(), rig.time());
    rig.engine.manager.advance(rig.started + 346 * MS);
    rig.engine.handle_reply(rest, Ok(reply));
    rig.serve();
    let [a, b] = ["a", "b"]
        .map(|letter| rig.engine.manager.components().0.lease_of(RequestId(3), &key(letter)));
    assert!(a == b && rig.engine.manager.components().2.loss(a).is_none());
    assert_eq!(rig.granted, 3);
}

#[test]
fn a_waiter_with_no_room_keeps_its_row_when_a_wake_up_overtakes_its_refusal() {
    let mut rig = Rig::new();
    rig.elsewhere(2, Action::SetRow(SetRow::Post(Priority(-1))));
    rig.engine.manager.request(RequestId(1), numbered(0..1));
    let refused = rig.engine.poll_calls().remove(0);
    let (reply, _) = rig.store.run(&identity(), refused.call(), refused.route(), rig.time());
    let Call::Lock { acquires, .. } = refused.call() else { panic!() };
    let priority = acquires[0].action.priority;
    rig.engine.handle_signal(StoreId(0), Signal::Wake(acquires[0].keys[0].clone(), priority));
    assert!(rig.engine.poll_calls().is_empty());

    // On the fast path, it would take up no room until it was sent.
    let options = Options { max_hold: Some(LEASE), ..options() };
    rig.engine.manager.request(RequestId(2), LockRequest { options, ..numbered(1..1 + WINDOW) });
    rig.engine.handle_reply(refused, Ok(reply));
    let next = rig.engine.poll_calls().remove(0);
    let Call::Lock { rows, acquires, .. } = next.call() else { panic!() };
    assert!(acquires.is_empty());
    assert_eq!(rows.last().unwrap().action, SetRow::Post(priority));
}

#[test]
fn looking_at_a_key_does_not_cost_its_waiter_its_place() {
    let (mut rig, LockRequest { keys, .. }, later) =
        (Rig::new(), numbered(0..1), acquire("", 1000).action);
    rig.elsewhere(1, acquire("", 1).action);
    rig.lender(1);
    rig.elsewhere(2, later.clone());
    rig.elsewhere(1, Op::release(keys.clone(), Token(1), crate::Mode::Exclusive).action);

    let look = Op { keys: keys.clone(), action: Action::Admin(Admin::Inspect) };
    rig.engine.manager.admin(RequestId(2), AdminRequest { ops: vec![look], is_from_a_body: false });
    let priority = rig.engine.manager.components().0.first_priority(&keys[0]).unwrap();
    rig.engine.handle_signal(StoreId(0), Signal::Wake(keys[0].clone(), priority));
    for sent in rig.engine.poll_calls() {
        let (reply, _) = rig.store.run(&identity(), sent.call(), sent.route(), rig.time());
        rig.engine.handle_reply(sent, Ok(reply));
    }
    rig.elsewhere(2, later);
    rig.serve();
    assert_eq!(rig.granted, 1);
}

#[test]
fn a_quorums_waiter_keeps_its_row_however_replies_and_wake_ups_interleave() {
    for seed in testkit::seeds(2000) {
        let (mut rng, size) = (fastrand::Rng::with_seed(seed.0), [3, 5][seed.0 as usize % 2]);
        let mut engine = Engine::new(settings(Quorum::new(size)), Instant::now());
        let mut members =
            Vec::from_iter((0..size).map(|_| (Memory::new(Lifetimes::REAL), VecDeque::new())));
        for (store, _) in &mut members {
            run_elsewhere(store, 1, acquire("", 0).action, Duration::ZERO);
        }
        let request = numbered(0..1);
        let key = request.keys[0].clone();
        engine.manager.request(RequestId(1), request);

        for _ in 0..100 {
            for sent in engine.poll_calls() {
                let withdraws = matches!(sent.call(), Call::Lock { rows, .. }
                    if rows.iter().any(|row| matches!(row.action, SetRow::Withdraw { .. })));
                assert!(!withdraws, "a later waiter could pass it");
                members[sent.store().index()].1.push_back(sent);
            }
            let member = rng.usize(..size);
            let (store, in_flight) = &mut members[member];
            if rng.u8(..5) == 0 {
                let listening = Signal::Listening(ServerId::default(), rng.bool());
                engine.handle_signal(StoreId(member as _), listening);
            } else if let Some(sent) = in_flight.pop_front() {
                let (reply, _) = store.run(&identity(), sent.call(), sent.route(), Duration::ZERO);
                engine.handle_reply(sent, Ok(reply));
            }
        }
        assert!(
            engine.manager.components().0.first_priority(&key).is_some(),
            "it was never queued"
        );
    }
}

/// The renewal is held up, the release or the detach overtakes it, and the server restarts before
/// or after that.
#[test]
fn a_renewal_that_runs_late_does_not_restore_what_was_given_up() {
    let detach = Disposal::Detach(Token(u64::MAX), LEASE);
    for (disposal, restarts_first, left) in [
        (Disposal::Release, false, ""),
        (Disposal::Release, true, ""),
        (detach, true, "18446744073709551615"),
    ] {
        let (now, time) = (Instant::now(), Duration::from_secs(1000));
        let mut engine = Engine::new(settings(Quorum::new(1)), now);
        let mut session =
            Session::new(Lookout::new(RecoverySettings::new(LEASE), Default::default()));
        let mut servers = [(1, Duration::ZERO), (2, time)].map(|(run, started)| {
            (Memory::new(Lifetimes::REAL), ServerFacts { run, started, ..ServerFacts::default() })
        });
        let mut serve = |engine: &mut Engine, run: usize, held_up: Option<SentCall>| {
            let mut calls = Vec::from_iter(held_up);
            while let Some(sent) = calls.pop().or_else(|| engine.poll_calls().pop()) {
                let (memory, facts) = &mut servers[run];
                let (call, news) = ((sent.call(), sent.route()), &mut Default::default());
                let (reply, _) =
                    session.serve((memory, *facts), &identity(), call, (time, now), news);
                engine.handle_reply(sent, Ok(reply));
            }
        };
        engine.manager.request(RequestId(1), request("a", &[]));
        serve(&mut engine, 0, None);
        engine.handle_signal(StoreId(0), Signal::MayHaveForgotten(None));
        let renewal =
            engine.poll_calls().pop().filter(|sent| sent.call().kind() == CallKind::Renew);
        engine.manager.end(RequestId(1), Ending { disposal, ..Ending::default() });
        serve(&mut engine, restarts_first.into(), None);
        serve(&mut engine, 1, Some(renewal.unwrap()));

        let inspect = Call::Admin(vec![Op { keys: [key("a")].into(), action: Admin::Inspect }]);
        let found = servers[1].0.run(&identity(), &inspect, Route::default(), time).0.verdicts;
        let [Verdict::Found(holders)] = &found[..] else { panic!("{found:?}") };
        let tokens = holders[0].iter().filter_map(|holder| holder.id.token_of(&identity()));
        assert_eq!(String::from_iter(tokens.map(|token| token.0.to_string())), left);
    }
}
