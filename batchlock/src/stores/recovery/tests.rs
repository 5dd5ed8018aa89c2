//! How long a grace, and what is restored in it, lasts in each case. The simulation checks that those
//! lengths are safe.

use std::time::{Duration, Instant};

use super::*;
use crate::protocol::{
    Acquire, Call, Generation, IfRefused, KeyMap, LeaseFences, MoveKind, Op, Priority, Provenance,
    RequestedMode, Share, Source, Take, Token,
};
use crate::testing::{identity, key, keys};

const SECOND: Duration = Duration::from_secs(1);
const TIME: Duration = Duration::from_secs(1_800_000_000);

fn lookout(grace: u32) -> Lookout {
    Lookout::new(RecoverySettings::new(grace * SECOND), Generations::default())
}

fn up_for(run: u64, seconds: u32) -> Sighting {
    Sighting {
        time: TIME,
        run: Some(run),
        uptime: seconds * SECOND,
        evictions: Some(0),
        ..Sighting::default()
    }
}

fn local(seen: Sighting) -> Sighting {
    Sighting { is_local: true, ..seen }
}

/// Looks at a server that has `marker`, and returns what is left of its grace, in seconds.
fn look(lookout: &mut Lookout, marker: &mut Option<Marker>, seen: Sighting, now: Instant) -> f64 {
    let proposed = lookout.propose(*marker, &seen, now);
    *marker = Marker::parse(proposed.to_string().as_bytes());
    assert_eq!(*marker, Some(proposed));
    let grace = lookout.accept(proposed, &seen, now).standing.grace(now);
    grace.map_or(0.0, |(_, left)| left.as_secs_f64())
}

fn first_look(seen: Sighting) -> f64 {
    look(&mut lookout(10), &mut None, seen, Instant::now())
}

#[test]
fn a_grace_counts_from_the_start_or_else_from_the_first_sight_of_a_promotion() {
    assert_eq!(
        [0, 3, 10, 9999].map(|seconds| first_look(up_for(1, seconds))),
        [10.0, 7.0, 0.0, 0.0]
    );
    let promoted = Sighting { promotion: Some(7), ..up_for(1, 9999) };
    assert_eq!([promoted, local(promoted)].map(first_look), [10.0, 10.0]);
}

#[test]
fn a_local_server_is_taken_for_new_only_if_it_has_no_marker_and_no_locker_knew_it() {
    let (now, restarted) = (Instant::now(), local(up_for(2, 0)));
    assert_eq!([0, 3, 10].map(|seconds| first_look(local(up_for(1, seconds)))), [0.5, 0.5, 0.0]);

    let (mut knew_it, mut from_a_snapshot, mut empty) = (lookout(10), None, None);
    look(&mut knew_it, &mut from_a_snapshot, local(up_for(1, 99)), now);
    assert_eq!(look(&mut lookout(10), &mut from_a_snapshot, restarted, now), 10.0);

    let mut newcomer = lookout(10);
    assert_eq!(look(&mut newcomer, &mut empty, restarted, now), 0.5);
    assert_eq!(look(&mut lookout(60), &mut empty, restarted, now), 0.5);
    assert_eq!(look(&mut knew_it, &mut empty, restarted, now), 10.0);
    assert!(newcomer.standing(now + SECOND / 2).is_none(), "it must look again");
    assert_eq!(look(&mut newcomer, &mut empty, restarted, now), 10.0);
}

#[test]
fn a_grace_never_counts_from_before_the_last_use_of_the_previous_incarnation() {
    let (mut locker, now) = (lookout(10), Instant::now());
    look(&mut locker, &mut None, up_for(1, 9999), now);
    assert!(locker.standing(now + 60 * SECOND).is_some());
    assert_eq!(look(&mut locker, &mut None, up_for(2, 9999), now + 62 * SECOND), 8.0);
}

#[test]
fn only_a_locker_that_knows_the_incarnation_replaces_a_missing_marker_without_a_grace() {
    let (mut locker, now) = (lookout(10), Instant::now());
    let promoted = Sighting { promotion: Some(7), ..up_for(1, 9999) };
    look(&mut locker, &mut None, promoted, now);
    // The server may have forgotten its promotion by then.
    for promotion in [Some(7), None] {
        let later = Sighting { time: TIME + 60 * SECOND, promotion, ..promoted };
        assert_eq!(look(&mut locker, &mut None, later, now + 60 * SECOND), 0.0);
    }
    let failed_back = Sighting { time: TIME + 60 * SECOND, promotion: Some(8), ..promoted };
    assert_eq!(look(&mut locker, &mut None, failed_back, now + 60 * SECOND), 10.0);
}

#[test]
fn each_change_in_the_count_of_evictions_starts_a_grace() {
    let (mut locker, mut marker, now) = (lookout(10), None, Instant::now());
    let looks = [(0, 5), (4, 5), (6, 9), (20, 9), (30, 0)].map(|(seconds, count)| {
        let seen =
            Sighting { time: TIME + seconds * SECOND, evictions: Some(count), ..up_for(1, 9999) };
        look(&mut locker, &mut marker, seen, now + seconds * SECOND)
    });
    assert_eq!(looks, [10.0, 6.0, 10.0, 0.0, 10.0]);
}

#[test]
fn a_marker_is_read_as_it_has_always_been_written() {
    let text = "batchlock/marker/1 1f 2e 0 data 1800000000000000 1800000010000000 3 0 0";
    assert_eq!(Marker::parse(text.as_bytes()).unwrap().to_string(), text);
    assert_eq!(Marker::parse(&text.as_bytes()[..text.len() - 2]), None);
    assert_eq!(fingerprint(b"abc"), 0xa999_3e36_4706_816a);
}

#[test]
fn a_detach_restores_a_share_for_its_whole_lease_only_if_other_readers_keep_it() {
    let (mut lookout, locker, now) = (lookout(10), identity(), Instant::now());
    look(&mut lookout, &mut None, up_for(1, 0), now);
    let standing = lookout.standing(now).unwrap();
    let restored_for = |keeps_shares| {
        let provenance =
            Some(Provenance { confirmed_in: Generation(0), fences: LeaseFences::Same(1) });
        let kind = if keeps_shares { MoveKind::Copy } else { MoveKind::Plain };
        let source = Source { owner: locker.owner(Token(1)).into(), provenance, kind };
        let (token, ttl, priority) = (Token(2), 60 * SECOND, Priority::LAST);
        let share = Share { wanted: RequestedMode::Shared, token, is_join: false, extends: false };
        let take = Take::Move(source.into(), KeyMap::new(vec![(key("a"), share)]));
        let action =
            Acquire { token, ttl, label: "".into(), priority, if_refused: IfRefused::Leave, take };
        let acquires = vec![Op { keys: keys("a"), action }];
        let call = Call::Lock { releases: Vec::new(), rows: Vec::new(), acquires };
        standing.restoration(&call, &locker, now).unwrap().leases[0].ttl
    };
    assert_eq!([true, false].map(restored_for), [60 * SECOND, 3 * SECOND]);
}
