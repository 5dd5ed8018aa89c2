//! Holds the memory store to the scripts: the same random calls must get the same replies and send
//! the same wake-ups. The test sets the time for both, so keys, rows and heartbeats expire too.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use testkit::Server;

use super::scripts::{Form, RESTORE, Scripts, source};
use crate::protocol::{
    Acquire, Action, Admin, Call, CallKind, ChainLink, Heartbeat, Holder, HolderId, Identity,
    IfRefused, Issuer, Key, KeyMap, Keys, Label, Mode, MoveKind, Op, Portion, Priority, Probe,
    Process, Renew, RequestId, RequestedMode, Route, SendProbe, Seniority, SetRow, Share, Signal,
    Source, Take, Ticket, Token, Verdict,
};
use crate::stores::memory::{Lifetimes, MERGING, Memory, Merging, Wake};
use crate::stores::recovery::{Restoration, Restore};

const HOUR: Duration = Duration::from_secs(3600);
const KEYS: [&str; 5] = ["a", "b", "c", "d d", "é"];
const LOCKERS: u8 = 5;
/// One label tries to forge a share. Repeated, it is too long for a rate, and is cut within a letter.
const LABELS: [&str; 3] = ["a b", "\n0-1 forged \\n\\ 9999999999999\n", "é"];
const MODES: [Mode; 5] = [Mode::Exclusive, Mode::Shared, Mode::Shared, Mode::Permit, Mode::Rate];

fn random_mode(rng: &mut Rng) -> RequestedMode {
    let mode = MODES[rng.usize(..MODES.len())];
    random_terms(rng, mode)
}

/// Some weights are too large for a C long on a 32-bit server.
fn random_terms(rng: &mut Rng, mode: Mode) -> RequestedMode {
    let (limit, scale) = (rng.u32(1..5), [1, 1, 1, u32::MAX / 4][rng.usize(..4)]);
    let portion =
        Portion { limit: limit * scale, weight: rng.u32(1..=limit).min(rng.u32(1..4)) * scale };
    match mode {
        Mode::Exclusive => RequestedMode::Exclusive,
        Mode::Shared => RequestedMode::Shared,
        Mode::Permit => RequestedMode::Permit(portion),
        Mode::Rate => RequestedMode::Rate(portion, rng.u32(1..60) * Duration::from_millis(100)),
    }
}

/// As in the engine, no token is used for two modes, and a rate's token is used with one set of terms.
fn random_token(rng: &mut Rng, mode: Mode) -> Token {
    let count = match mode {
        Mode::Shared => 1,
        Mode::Rate => 12,
        _ => 2,
    };
    Token(10 * mode as u64 + rng.u64(..count))
}

/// A rate's share. Its token decides its terms, so that a repeat is the same request.
fn random_rate(rng: &mut Rng) -> Share {
    let token = random_token(rng, Mode::Rate);
    let portion =
        Portion { limit: [4, 12, 120][token.0 as usize % 3], weight: 1 + token.0 as u32 % 4 };
    let wanted =
        RequestedMode::Rate(portion, (1 + token.0 as u32 % 5) * Duration::from_millis(900));
    Share { wanted, token, is_join: false, extends: false }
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
            let shared = keys.iter().filter(|_| (mode == Mode::Shared) != (rng.u8(..3) == 0));
            let mut shares = Vec::from_iter(shared.map(|key| (key.clone(), share)));
            shares.sort_by(|a, b| a.0.cmp(&b.0));
            let shares = KeyMap::new(shares);
            match rng.bool() {
                true => Take::From(Ticket { owner, issuer: Issuer::default() }.into(), shares),
                false => {
                    let kind =
                        [MoveKind::Plain, MoveKind::Copy, MoveKind::Downgrade][rng.usize(..3)];
                    Take::Move(Source { kind, ..Source::of(owner) }.into(), shares)
                }
            }
        }
        2 | 3 => Take::EXCLUSIVE,
        _ => {
            let mut share = |key: &Key| {
                // Each key has a usual mode, or few keys would ever have several shares.
                let usual = match &**key {
                    "a" | "b" => Mode::Shared,
                    "é" => Mode::Rate,
                    _ => Mode::Permit,
                };
                let wanted =
                    if rng.u8(..3) == 0 { random_mode(rng) } else { random_terms(rng, usual) };
                if wanted.is_rate() {
                    return Some((key.clone(), random_rate(rng)));
                }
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

fn random_probe(rng: &mut Rng) -> SendProbe {
    let link = |label: &str| ChainLink {
        locker: "a locker".into(),
        process: Process { pid: 7, host: "höst".into() },
        key: label.into(),
        hold: RequestId(1),
        hold_label: label.into(),
        waiter: RequestId(u64::MAX),
        waiter_label: String::new(),
    };
    let origin = Seniority { priority: Priority(-7), locker: "b".into(), id: RequestId(3) };
    let held = KEYS[..rng.usize(..5)].iter().map(|key| Key::from(*key)).collect();
    let path = LABELS[..rng.usize(..=3)].iter().copied().map(link).collect();
    let modes = Vec::from_iter(KEYS.map(|key| (key.into(), random_mode(rng))));
    let modes = KeyMap::new(modes.into_iter().filter(|(_, wanted)| !wanted.is_rate()).collect());
    SendProbe { probe: Probe { origin, round: 2, hops: 1, held, path }.into(), modes }
}

/// Every acquire that has a rate has one label, as a repeat would.
fn label_for(take: &Take, rng: &mut Rng) -> Label {
    match take.shares().any(|share| share.wanted.is_rate()) {
        true => LABELS[2].repeat(100).into(),
        false => {
            LABELS[rng.usize(..3)].repeat([1, 1, 4096 / LABELS[1].len()][rng.usize(..3)]).into()
        }
    }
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
    let (action, most_keys) = match rng.u8(..35) {
        0..=8 => {
            let keys = if rng.u8(..6) == 0 { many_keys(rng) } else { pick(rng, 3) };
            let (take, token) = (random_take(rng, &keys), random_token(rng, Mode::Exclusive));
            let label = label_for(&take, rng);
            let if_refused =
                [IfRefused::Enqueue, IfRefused::Leave, IfRefused::Leave][rng.usize(..3)];
            let acquire = Acquire { token, ttl, label, priority, if_refused, take };
            return Op { keys, action: Action::Acquire(acquire) };
        }
        9..=13 => return Op::release(pick(rng, lease_size), token, mode),
        14..=17 if mode != Mode::Rate => {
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
                return Op::on(key.clone(), Action::Admin(Admin::Free(holders.clone())));
            }
            None => (Action::Admin(Admin::Free(vec![HolderId::Foreign(None)])), 1),
        },
        32..=34 => (Action::Probe(random_probe(rng)), 5),
        25 => (Action::Admin(Admin::TrySet { value: "mark".into(), ttl }), 1),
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
        (5, Action::SetRow(SetRow::PostUnlessTaken(priority))),
        (7, Action::Acquire(Acquire { token, ttl, label, priority, if_refused, take })),
    ];
    for (eighths, action) in ops {
        if rng.u8(..8) < eighths || eighths == 7 && call.keys().count() == 0 {
            call.add(Op::on(key.clone(), action));
        }
    }
    (call, Route { has_helpers: true, allows_bids: rng.u8(..8) > 0, slot: None })
}

/// A call on one busy rate: some refunds, and several acquires that wait in order.
fn random_rate_call(rng: &mut Rng) -> (Call, Route) {
    let (key, mut call) = (Key::from("é"), Call::empty(CallKind::Lock));
    for _ in 0..rng.u8(..2) {
        call.add(Op::release([key.clone()].into(), random_token(rng, Mode::Rate), Mode::Rate));
    }
    for _ in 0..rng.u8(1..5) {
        let take = Take::All(KeyMap::new(vec![(key.clone(), random_rate(rng))]));
        let (token, ttl, label, priority) =
            (Token(0), HOUR, label_for(&take, rng), Priority(rng.i64(..9).max(0)));
        let if_refused = if rng.u8(..6) == 0 { IfRefused::Enqueue } else { IfRefused::Leave };
        let acquire = Acquire { token, ttl, label, priority, if_refused, take };
        call.add(Op::on(key.clone(), Action::Acquire(acquire)));
    }
    (call, Route { has_helpers: true, ..Route::default() })
}

/// A call that downgrades one of the keys that are held exclusively, if there is one.
fn random_downgrade(rng: &mut Rng, memory: &Memory, now: Duration) -> Option<(Call, Route)> {
    let (keys, route) =
        (KEYS.map(Key::from).into(), Route { has_helpers: true, ..Route::default() });
    let inspect = Call::Admin(vec![Op { keys, action: Admin::Inspect }]);
    let (reply, _) = memory.clone().run(&Identity::new([0; 12]), &inspect, route, now);
    let Verdict::Found(found) = &reply.verdicts[0] else { unreachable!() };
    let exclusive = found.iter().flatten().filter(|holder| holder.mode == Mode::Exclusive);
    let Holder { key, id: HolderId::Lease(owner), .. } =
        rng.choice(Vec::from_iter(exclusive))?.clone()
    else {
        return None;
    };
    let source = Source {
        kind: [MoveKind::Downgrade, MoveKind::Plain][rng.usize(..2)],
        ..Source::of(owner)
    };
    let (share, mut call) =
        ((random_token(rng, Mode::Shared), Duration::from_secs(2)), Call::empty(CallKind::Lock));
    call.add(Op::hand_over([key].into(), Mode::Shared, source, share, "a reader".into()));
    Some((call, route))
}

/// Restores a random lease with the script whose hash is given and in the model, and returns how
/// many keys each has put back. The calls that follow show whether they left the same data.
fn restore_in_both(
    rng: &mut Rng,
    (script, hash, connection): (&Scripts, &str, &mut redis::Connection),
    memory: &mut Memory,
    now: Duration,
) -> (usize, usize) {
    let (mode, weight) = (MODES[rng.usize(..4)], rng.u32(1..3));
    let weight = if mode == Mode::Permit { weight } else { 1 };
    let count = if mode == Mode::Exclusive { rng.usize(1..4) } else { 1 };
    let keys = &rng.choose_multiple(KEYS, count).into_iter().map(Into::into).collect();
    let micros = now.as_micros() as u64;
    let (fence, acquired_ms) = (micros + 2_000_000 - rng.u64(..4_000_000), micros / 1000);
    let label = LABELS[rng.usize(..3)];
    let (token, ttl) = (random_token(rng, mode), rng.u32(1..60) * Duration::from_millis(100));
    let restoration = Restoration {
        leases: vec![Restore { keys, token, mode, weight, ttl, fence, acquired_ms, label }],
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

/// The script on the test's clock, which needs no rounding. Neither the queues' TTL nor their random sweep
/// drops anything, since those only drop what is dead. Rates are merged as early as the model's are.
fn tamed(script: &str) -> String {
    let merging =
        |Merging { most, kept, buckets }| format!("BUCKETS = {most}, {kept}, {buckets}\n");
    (include_str!("replay.lua").to_owned() + script)
        .replace("'1300'", "'3600000'")
        .replace("hash, '8', 'WITHVALUES'", "hash, '0', 'WITHVALUES'")
        .replace("ROUNDING = 1", "ROUNDING = 0")
        .replace(&merging(Merging::REAL), &merging(MERGING))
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

    let hashes: [String; 5] =
        CallKind::ALL.map(|kind| server.get(("SCRIPT", "LOAD", tamed(source(kind)))));

    let restore: String = server.get(("SCRIPT", "LOAD", tamed(RESTORE)));

    let (mut wakes_seen, mut most_holders, mut keys_restored, mut bids_won) = (0, 0, 0, 0);
    let (mut merges_seen, mut downgrades, mut probes) = (0, 0, 0);
    for seed in testkit::seeds(70) {
        server.run("FLUSHALL");
        let (mut rng, mut memory) = (Rng::with_seed(seed.0), Memory::new(Lifetimes::REAL));
        let (mut now, most_steps) = (Duration::from_secs(1_800_000_000), [1, 3, 8][rng.usize(..3)]);
        let mut seen = Vec::new();
        // A bid lasts for only a few of the shorter steps.
        let is_hot = seed.0 % 5 == 4;
        let (step, lockers) =
            if is_hot { (1, 2 + seed.0 as usize / 5 % 2) } else { (100, scripts.len()) };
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
            let downgrade =
                (rng.u8(..12) == 0).then(|| random_downgrade(&mut rng, &memory, now)).flatten();
            downgrades += usize::from(downgrade.is_some());
            let (call, route) = downgrade.unwrap_or_else(|| match is_hot && rng.u8(..8) > 0 {
                true => random_bidding_call(&mut rng, now),
                false if seed.0 % 5 == 3 && rng.bool() => random_rate_call(&mut rng),
                false => random_call(&mut rng, &seen),
            });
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
            merges_seen += format!("{:?}", real.verdicts).matches("Lease(\"+").count();
            assert_eq!(real.verdicts, model.verdicts, "{call:?}");
            assert_eq!(real.lowest_fence..=real.fence, model.lowest_fence..=model.fence);

            redis::cmd("PUBLISH").arg(("end", "")).exec(&mut connection).unwrap();
            let messages = std::iter::repeat_with(|| listener.get_message().unwrap());
            let read = |message: redis::Msg| {
                let locker = message.get_channel_name().strip_prefix("p:wake:")?.to_owned();
                let script = scripts.iter().find(|it| it.identity.id == locker).unwrap();
                let (_, signal) = script.decode_message(message.get_payload_bytes()).unwrap();
                Some(format!("{:?}", Wake { locker, signal }))
            };
            let mut published = Vec::from_iter(messages.map_while(read));
            let mut expected = Vec::from_iter(wakes.iter().map(|wake| format!("{wake:?}")));
            published.sort();
            expected.sort();
            assert_eq!(published, expected, "{call:?}");
            probes += wakes.iter().filter(|it| matches!(it.signal, Signal::Probed(..))).count();
            wakes_seen += wakes.len();
            bids_won +=
                wakes.iter().filter(|it| matches!(it.signal, Signal::BidWon { .. })).count();
        }
    }
    let seen = [wakes_seen, most_holders, keys_restored, bids_won, merges_seen, downgrades, probes];
    assert!(seen.iter().all(|count| *count >= 3), "the calls tried too little: {seen:?}");
}
