//! Holds the memory store to the scripts: the same random calls must get the same replies and send
//! the same wake-ups. The test sets the time for both, so keys, rows and heartbeats expire too.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use testkit::Server;

use super::scripts::{Form, RESTORE, Scripts, source};
use crate::protocol::{
    Acquire, Action, Admin, Call, CallKind, Heartbeat, HolderId, Identity, IfRefused, Issuer, Key,
    KeyMap, Keys, Mode, Op, Priority, Renew, RequestedMode, Route, SetRow, Share, Signal, Source,
    Take, Ticket, Token, Verdict,
};
use crate::stores::memory::{Lifetimes, Memory, Wake};
use crate::stores::recovery::{Restoration, Restore};

const HOUR: Duration = Duration::from_secs(3600);
const KEYS: [&str; 5] = ["a", "b", "c", "d d", "é"];
const LOCKERS: u8 = 5;
/// One label tries to forge a share. Repeated, it makes values that a renewal reads in pieces.
const LABELS: [&str; 3] = ["a b", "\n0-1 forged \\n\\ 9999999999999\n", "é"];

fn random_mode(rng: &mut Rng) -> RequestedMode {
    [
        RequestedMode::Exclusive,
        RequestedMode::Shared,
        RequestedMode::Shared,
        RequestedMode::Permit(rng.u32(1..4)),
    ][rng.usize(..4)]
}

/// As in the engine, no token is used for two modes.
fn random_token(rng: &mut Rng, mode: Mode) -> Token {
    Token(10 * mode as u64 + rng.u64(..if mode == Mode::Shared { 1 } else { 2 }))
}

fn random_take(rng: &mut Rng, keys: &[Key]) -> Take {
    match rng.u8(..8) {
        0 => Take::Any(rng.usize(1..3)),
        1 => {
            let locker = Identity::new([rng.u8(..LOCKERS); 12]);
            let mode = if rng.bool() { Mode::Exclusive } else { Mode::Shared };
            let owner = locker.owner(random_token(rng, mode)).into();
            let (wanted, token) = (RequestedMode::Shared, random_token(rng, Mode::Shared));
            let share = Share { wanted, token, is_join: false, extends: false };
            let shared = keys.iter().filter(|_| (mode == Mode::Shared) != (rng.u8(..8) == 0));
            let mut shares = Vec::from_iter(shared.map(|key| (key.clone(), share)));
            shares.sort_by(|a, b| a.0.cmp(&b.0));
            let shares = KeyMap::new(shares);
            match rng.bool() {
                true => Take::From(Ticket { owner, issuer: Issuer::default() }.into(), shares),
                false => Take::Move(
                    Source { keeps_shares: rng.bool(), ..Source::of(owner) }.into(),
                    shares,
                ),
            }
        }
        2 | 3 => Take::EXCLUSIVE,
        _ => {
            let mut share = |key: &Key| {
                // Each key has a usual mode, or few keys would ever have several shares.
                let usual = if **key < *"c" {
                    RequestedMode::Shared
                } else {
                    RequestedMode::Permit(rng.u32(2..4))
                };
                let wanted = if rng.u8(..3) == 0 { random_mode(rng) } else { usual };
                let token = random_token(rng, wanted.mode());
                let is_join = wanted == RequestedMode::Shared && rng.u8(..4) == 0;
                let share = Share { wanted, token, is_join, extends: is_join && rng.bool() };
                (wanted != RequestedMode::Exclusive).then(|| (key.clone(), share))
            };
            let mut shares = Vec::from_iter(keys.iter().filter_map(&mut share));
            shares.sort_by(|a, b| a.0.cmp(&b.0));
            Take::All(KeyMap::new(shares))
        }
    }
}

/// Enough that the choice among those which refuse a batch matters.
fn many_keys(rng: &mut Rng) -> Keys {
    (rng.u8(..3)..rng.u8(13..16)).map(|number| format!("many {number:02}").into()).collect()
}

/// `seen` has the holders that earlier inspections found.
fn random_op(rng: &mut Rng, seen: &[(Key, Vec<HolderId>)]) -> Op {
    let (mode, priority) =
        (random_mode(rng).mode(), Priority(rng.i64(-3..6) * 1_000_000_000_000_001));
    let (token, ttl) = (random_token(rng, mode), rng.u32(1..60) * Duration::from_millis(100));
    let pick = |rng: &mut Rng, most: usize| -> Keys {
        let count = rng.usize(1..=most);
        rng.choose_multiple(KEYS, count).into_iter().map(Into::into).collect()
    };
    let lease_size = if mode == Mode::Exclusive { 5 } else { 1 };
    let (action, most_keys) = match rng.u8(..32) {
        0..=8 => {
            let keys = if rng.u8(..6) == 0 { many_keys(rng) } else { pick(rng, 3) };
            let (take, token) = (random_take(rng, &keys), random_token(rng, Mode::Exclusive));
            let label = LABELS[rng.usize(..3)]
                .repeat([1, 1, 4096 / LABELS[1].len()][rng.usize(..3)])
                .into();
            let if_refused =
                [IfRefused::Enqueue, IfRefused::Leave, IfRefused::Leave][rng.usize(..3)];
            let acquire = Acquire { token, ttl, label, priority, if_refused, take };
            return Op { keys, action: Action::Acquire(acquire) };
        }
        9..=13 => return Op::release(pick(rng, lease_size), token, mode),
        14..=17 => {
            // Below the counter, or above it and the clock.
            let fence = [0, 0, 1, 1_800_000_000_000_000 + rng.u64(..40_000_000)][rng.usize(..4)];
            (Action::Renew(Renew { token, ttl, mode, fence, record: None }), lease_size)
        }
        18..=20 => {
            let withdraw = SetRow::Withdraw { priority, is_last: rng.u8(..4) == 0 };
            let changes =
                [SetRow::Post(priority), SetRow::PostUnlessTaken(priority), withdraw, withdraw];
            (Action::SetRow(changes[rng.usize(..4)]), 1)
        }
        21 | 22 => (Action::Admin(Admin::Inspect), 5),
        30 | 31 => (Action::Admin(Admin::ReadQueue), 1),
        23 | 24 => match seen.iter().rev().nth(rng.usize(..4)) {
            Some((key, holders)) => {
                return Op::on(key.clone(), Action::Admin(Admin::Evict(holders.clone())));
            }
            None => (Action::Admin(Admin::Evict(vec![HolderId::Foreign(None)])), 1),
        },
        25 => (Action::Admin(Admin::Mark { value: "mark".into(), ttl }), 1),
        _ => {
            let near = [Duration::ZERO, ttl, HOUR][rng.usize(..3)];
            let timed = (0..rng.u8(..4)).map(|_| random_mode(rng)).collect();
            (Action::Heartbeat(Heartbeat { timed, near }), 5)
        }
    };
    Op { keys: pick(rng, most_keys), action }
}

/// A call like those that the engine packs. Only operations on shares name a key twice.
fn random_call(rng: &mut Rng, seen: &[(Key, Vec<HolderId>)]) -> (Call, Route) {
    let is_on_shares = |op: &Op| match &op.action {
        Action::Release(release) => release.mode != Mode::Exclusive,
        Action::Acquire(acquire) => acquire.take.has_shares(),
        Action::Renew(renew) => renew.mode != Mode::Exclusive,
        _ => false,
    };
    let mut ops = vec![random_op(rng, seen)];
    let kind = CallKind::of(&ops[0].action);
    for op in (0..rng.u8(..6)).map(|_| random_op(rng, seen)) {
        let overlaps = |other: &Op| {
            discriminant(&other.action) == discriminant(&op.action)
                && other.keys.iter().any(|key| op.keys.contains(key))
                && !(is_on_shares(other) && is_on_shares(&op))
        };
        if CallKind::of(&op.action) == kind && !ops.iter().any(overlaps) {
            ops.push(op);
        }
    }
    let route =
        Route { has_helpers: ops.iter().any(|op| op.action.uses_helpers()), ..Route::default() };
    let mut call = Call::empty(kind);
    for op in ops {
        call.add(op);
    }
    (call, route)
}

/// The call with which a locker passes a hot key on: it releases the key, and its next waiter bids.
fn random_bidding_call(rng: &mut Rng, now: Duration) -> (Call, Route) {
    let (key, token, mut call) = (Key::from("hot key"), Token(0), Call::empty(CallKind::Lock));
    let priority = Priority(now.as_micros() as i64 - 1000 * rng.i64(0..4));
    let (label, ttl) = (LABELS[rng.usize(..3)].into(), rng.u32(1..4) * Duration::from_millis(100));
    let (if_refused, take) = (IfRefused::Bid, Take::EXCLUSIVE);
    let ops = [
        (6, Op::release([key.clone()].into(), token, Mode::Exclusive).action),
        (2, Action::SetRow(SetRow::PostUnlessTaken(priority))),
        (7, Action::Acquire(Acquire { token, ttl, label, priority, if_refused, take })),
    ];
    for (eighths, action) in ops {
        if rng.u8(..8) < eighths || eighths == 7 && call.keys().count() == 0 {
            call.add(Op::on(key.clone(), action));
        }
    }
    (call, Route { has_helpers: true, allows_bids: rng.u8(..8) > 0, slot: None })
}

/// Restores a random lease with the script whose hash is given and in the model, and returns how
/// many keys each has put back. The calls that follow show whether they left the same data.
fn restore_in_both(
    rng: &mut Rng,
    (script, hash, connection): (&Scripts, &str, &mut redis::Connection),
    memory: &mut Memory,
    now: Duration,
) -> (usize, usize) {
    let mode = random_mode(rng).mode();
    let count = if mode == Mode::Exclusive { rng.usize(1..4) } else { 1 };
    let keys = &rng.choose_multiple(KEYS, count).into_iter().map(Into::into).collect();
    let micros = now.as_micros() as u64;
    let (fence, acquired_ms) = (micros + 2_000_000 - rng.u64(..4_000_000), micros / 1000);
    let label = LABELS[rng.usize(..3)];
    let (token, ttl) = (random_token(rng, mode), rng.u32(1..60) * Duration::from_millis(100));
    let restoration = Restoration {
        leases: vec![Restore { keys, token, mode, ttl, fence, acquired_ms, label }],
        incarnation: micros / 3_000_000,
        own_fences_from: [1, micros, u64::MAX >> 11, u64::MAX >> 11][rng.usize(..4)],
        ledger_ttl: Duration::from_millis(2000),
    };
    let mut command = redis::cmd("EVALSHA").arg(hash).take();
    for argument in script.encode_restoration(&restoration, None, Form::Hash).args_iter().skip(2) {
        let redis::Arg::Simple(bytes) = argument else { unreachable!() };
        command.arg(bytes);
    }
    (command.query(connection).unwrap(), memory.restore(&script.identity, &restoration, None, now))
}

/// A new record has the client's time in it, which must be the test's too.
fn at_time(argument: &[u8], now: Duration) -> Option<String> {
    let text = String::from_utf8_lossy(argument);
    match text.splitn(4, ' ').collect::<Vec<_>>()[..] {
        ["batchlock/1", owner, _, rest] => {
            Some(format!("batchlock/1 {owner} {} {rest}", now.as_millis()))
        }
        _ => None,
    }
}

#[test]
fn the_memory_store_and_the_script_agree() {
    let server = Server::start();
    let connect = || redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    let (mut connection, mut listener) = (connect(), connect());
    let mut listener = listener.as_pubsub();
    listener.psubscribe("*").unwrap();
    let scripts = Vec::from_iter(
        (0..LOCKERS).map(|id| Scripts::new("p:", Arc::new(Identity::new([id; 12])))),
    );

    // Neither their hash's TTL nor their random sweep drops anything. Those only drop what is dead.
    let hashes: [String; 4] = CallKind::ALL.map(|kind| {
        let tamed = (include_str!("replay.lua").to_owned() + source(kind))
            .replace("'1300'", "'3600000'")
            .replace("hash, '8', 'WITHVALUES'", "hash, '0', 'WITHVALUES'");
        server.get(("SCRIPT", "LOAD", tamed))
    });

    let restore: String =
        server.get(("SCRIPT", "LOAD", include_str!("replay.lua").to_owned() + RESTORE));

    let (mut wakes_seen, mut most_holders, mut keys_restored, mut bids_won) = (0, 0, 0, 0);
    for seed in testkit::seeds(50) {
        server.run("FLUSHALL");
        let (mut rng, mut memory) = (Rng::with_seed(seed.0), Memory::new(Lifetimes::REAL));
        let (mut now, most_steps) = (Duration::from_secs(1_800_000_000), [1, 3, 8][rng.usize(..3)]);
        let mut seen = Vec::new();
        // A bid lasts for only a few of the shorter steps.
        let is_hot = seed.0 % 5 == 4;
        let (step, lockers) = if is_hot { (1, 3) } else { (100, scripts.len()) };
        for _ in 0..200 {
            now += rng.u32(..=most_steps) * Duration::from_millis(step);
            redis::cmd("SET").arg(("clock", now.as_micros() as u64)).exec(&mut connection).unwrap();
            let script = &scripts[rng.usize(..lockers)];
            while rng.u8(..5) == 0 {
                let (real, model) = restore_in_both(
                    &mut rng,
                    (script, &restore, &mut connection),
                    &mut memory,
                    now,
                );
                assert_eq!(real, model);
                keys_restored += real;
            }
            let (call, route) = match is_hot && rng.u8(..8) > 0 {
                true => random_bidding_call(&mut rng, now),
                false => random_call(&mut rng, &seen),
            };
            let mut command = redis::cmd("EVALSHA").arg(&hashes[call.kind() as usize]).take();
            for argument in script.encode(&call, route, Form::Hash).args_iter().skip(2) {
                let redis::Arg::Simple(bytes) = argument else { unreachable!() };
                let record = at_time(bytes, now).filter(|_| call.kind() == CallKind::Lock);
                command.arg(record.as_ref().map_or(bytes, String::as_bytes));
            }
            let real = script
                .decode(&call, &command.query(&mut connection).unwrap(), Ok(Duration::ZERO))
                .unwrap();
            let (model, wakes) = memory.run(&script.identity, &call, route, now);
            if let (Some(Verdict::Found(found)), Some(key)) =
                (real.verdicts.first(), call.keys().next())
            {
                let holders = Vec::from_iter(found[0].iter().map(|holder| holder.id.clone()));
                most_holders = most_holders.max(holders.len());
                seen.extend((!holders.is_empty()).then(|| (key.clone(), holders)));
            }
            assert_eq!(real.verdicts, model.verdicts, "{call:?}");
            assert_eq!(real.lowest_fence..=real.fence, model.lowest_fence..=model.fence);

            redis::cmd("PUBLISH").arg(("end", "")).exec(&mut connection).unwrap();
            let messages = std::iter::repeat_with(|| listener.get_message().unwrap());
            let read = |message: redis::Msg| {
                let locker = message.get_channel_name().strip_prefix("p:wake:")?.to_owned();
                let script = scripts.iter().find(|it| it.identity.id == locker).unwrap();
                let (_, signal) =
                    script.decode_message(&message.get_payload::<String>().unwrap()).unwrap();
                Some(format!("{:?}", Wake { locker, signal }))
            };
            let mut published = Vec::from_iter(messages.map_while(read));
            let mut expected = Vec::from_iter(wakes.iter().map(|wake| format!("{wake:?}")));
            published.sort();
            expected.sort();
            assert_eq!(published, expected, "{call:?}");
            wakes_seen += wakes.len();
            bids_won +=
                wakes.iter().filter(|it| matches!(it.signal, Signal::BidWon { .. })).count();
        }
    }
    assert!(wakes_seen > 0 && most_holders > 1 && keys_restored > 0 && bids_won > 0);
}
