//! Reads a history for broken promises.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use crate::history::{Grant, Key, Mode, Time};
use crate::{LEASE, rates};

#[derive(Default)]
pub struct Report {
    pub violations: Vec<String>,
    /// The overlaps that their modes allow.
    pub of_readers: usize,
    pub of_permits: usize,
    /// The most that a rate is known to have given in one window.
    pub most_of_a_rate: u32,
}

/// Something that may rightly cost a holder its lock.
pub struct Excuse {
    pub during: RangeInclusive<Time>,
    /// The keys that it affects, or `None` for all.
    pub keys: Option<Vec<String>>,
}

/// The holds that were lost with nothing to excuse it. A holder checks only now and then, and a
/// fault can take a lease to show. So an excuse also covers one lease before and after it.
pub fn unexplained_losses(grants: &[Grant], excuses: &[Excuse]) -> Vec<String> {
    let lease = LEASE.as_micros() as Time;
    let is_excused = |grant: &Grant| {
        excuses.iter().any(|Excuse { during, keys }| {
            let batch = || grant.keys.iter().map(|key| &key.name).chain(&grant.siblings);
            let has_any = |keys: &Vec<String>| batch().any(|name| keys.contains(name));
            (during.start().saturating_sub(lease)..=during.end() + lease).contains(&grant.until)
                && keys.as_ref().is_none_or(has_any)
        })
    };
    let unexplained = grants.iter().filter(|grant| grant.was_lost && !is_excused(grant));
    unexplained.map(|grant| format!("a hold was lost with no fault: {grant:?}")).collect()
}

/// The grants of a key that was kept for too long, and so delayed its waiters for too long. A
/// writer's fence is the time at which Redis granted the key, counted from `epoch`.
pub fn overkept(grants: &[Grant], epoch: u64) -> Vec<String> {
    let is_old = |grant: &&Grant| {
        grant.keys.iter().any(|key| key.mode == Mode::Exclusive && key.fence < epoch + grant.asked)
    };
    grants.iter().filter(is_old).map(|it| format!("a key was kept for too long: {it:?}")).collect()
}

/// How many holds were valid from before one of the `restarts` until a lease after it.
pub fn survivors(grants: &[Grant], restarts: &[RangeInclusive<Time>]) -> usize {
    let lease = LEASE.as_micros() as Time;
    let spans = |grant: &Grant, it: &RangeInclusive<Time>| {
        grant.from < *it.start() && it.start() + lease < grant.until
    };
    grants.iter().filter(|grant| restarts.iter().any(|restart| spans(grant, restart))).count()
}

/// No fault excuses an overlap, or a fence that does not grow.
pub fn check(grants: &[Grant]) -> Report {
    let mut by_key = HashMap::<&str, Vec<(&Grant, &Key)>>::new();
    for grant in grants {
        grant.keys.iter().for_each(|key| by_key.entry(&key.name).or_default().push((grant, key)));
    }
    let mut report = Report::default();
    for mut grants in by_key.into_values() {
        grants.sort_by_key(|(grant, _)| grant.from);
        if matches!(grants[0].1.mode, Mode::Rate(_)) {
            report.check_rate(&grants);
        } else {
            report.check_overlaps(&grants);
            report.check_fences(&grants);
        }
    }
    report
}

impl Report {
    /// `grants` are those of one key, in the order that they began.
    fn check_overlaps(&mut self, grants: &[(&Grant, &Key)]) {
        let mut live = Vec::<(&Grant, &Key)>::new();
        for &(grant, key) in grants {
            live.retain(|(earlier, _)| earlier.until >= grant.from);
            let mut permits = Vec::new();
            for &(earlier, theirs) in &live {
                match (theirs.mode, key.mode) {
                    (Mode::Shared | Mode::Downgraded, Mode::Shared | Mode::Downgraded) => {
                        self.of_readers += 1
                    }
                    (Mode::Permit { limit: their_limit, weight }, Mode::Permit { limit, .. }) => {
                        self.of_permits += 1;
                        // One with a higher limit may have been granted later, and heard of sooner.
                        // Fences cannot tell, since an acquire that is repeated takes a new one.
                        let counts = earlier.from < grant.asked || their_limit <= limit;
                        permits.extend(counts.then_some((weight, earlier)));
                    }
                    _ => self.violations.push(format!(
                        "two valid leases on {}: {earlier:?} and {grant:?}",
                        key.name
                    )),
                }
            }
            let held: u32 = permits.iter().map(|(weight, _)| weight).sum();
            if matches!(key.mode, Mode::Permit { limit, weight } if held + weight > limit) {
                let name = &key.name;
                self.violations.push(format!("{grant:?} passed its limit on {name}: {permits:?}"));
            }
            live.push((grant, key));
        }
    }

    /// Redis made each grant between its `asked` and its `from`. Those that are certain to lie within one
    /// window must be within the limit.
    fn check_rate(&mut self, grants: &[(&Grant, &Key)]) {
        let weight = |key: &Key| if let Mode::Rate(weight) = key.mode { weight } else { 0 };
        for (position, (last, _)) in grants.iter().enumerate() {
            let start = last.from.saturating_sub(rates::WINDOW.as_micros() as Time);
            let recent =
                grants[..=position].iter().rev().take_while(|(grant, _)| start < grant.from);
            let total =
                recent.filter(|(grant, _)| start < grant.asked).map(|(_, key)| weight(key)).sum();
            self.most_of_a_rate = self.most_of_a_rate.max(total);
            if total > rates::LIMIT {
                self.violations
                    .push(format!("a rate gave {total} in the window that ends with {last:?}"));
            }
        }
    }

    /// A writer's fence is above all earlier ones, and any other is above all earlier writers'.
    fn check_fences(&mut self, grants: &[(&Grant, &Key)]) {
        // The highest fence so far, and the highest of a writer.
        let (mut any, mut writers) = (0, 0);
        for &(grant, &Key { ref name, fence, mode }) in grants {
            let is_writer = mode == Mode::Exclusive;
            let is_its_writers = mode == Mode::Downgraded && fence == writers;
            if !is_its_writers && fence <= if is_writer { any } else { writers } {
                self.violations.push(format!("the fence of {name} did not grow: {grant:?}"));
            }
            (any, writers) = (any.max(fence), writers.max(if is_writer { fence } else { 0 }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Time = 1_000_000;

    fn grant(from: Time, until: Time, fence: u64) -> Grant {
        held(Mode::Exclusive, from, until, fence)
    }

    fn held(mode: Mode, from: Time, until: Time, fence: u64) -> Grant {
        let (from, until) = (from * SECOND, until * SECOND);
        Grant {
            asked: from - 1,
            from,
            until,
            keys: vec![Key { name: "a".into(), fence, mode }],
            ..Grant::default()
        }
    }

    fn permit(limit: u32, weight: u32) -> Mode {
        Mode::Permit { limit, weight }
    }

    fn found(grants: &[Grant]) -> usize {
        check(grants).violations.len()
    }

    #[test]
    fn a_survivor_was_valid_before_a_restart_and_a_lease_after_it() {
        let restart = [5 * SECOND..=5 * SECOND + 1];
        let spans = [(4, 6), (4, 5), (6, 8)];
        assert_eq!(
            spans.map(|(from, until)| survivors(&[grant(from, until, 1)], &restart)),
            [1, 0, 0]
        );
    }

    #[test]
    fn a_loss_is_excused_only_by_a_fault_at_its_time_and_on_its_keys() {
        let grants = [grant(1, 2, 1), Grant { was_lost: true, ..grant(3, 5, 2) }];
        let unexplained = |(at, key): (Time, Option<&str>)| {
            let keys = key.map(|key| vec![key.to_owned()]);
            unexplained_losses(&grants, &[Excuse { during: at * SECOND..=at * SECOND, keys }]).len()
        };
        let faults = [(5, None), (5, Some("a")), (5, Some("b")), (4, None), (6, None)];
        assert_eq!(faults.map(unexplained), [0, 0, 1, 1, 1]);
    }

    #[test]
    fn only_readers_overlap_or_permits_within_their_limit() {
        let modes = [Mode::Exclusive, Mode::Shared, permit(2, 1)];
        for (one, other) in modes.into_iter().flat_map(|one| modes.map(|other| (one, other))) {
            let is_allowed = one == other && one != Mode::Exclusive;
            let grants = [held(one, 1, 8, 1), held(other, 2, 3, 2)];
            assert_eq!(found(&grants), usize::from(!is_allowed));
        }
        let third =
            |limit| [(2, 1), (2, 2), (limit, 3)].map(|(it, at)| held(permit(it, 1), at, 8, at));
        assert_eq!([2, 3].map(|limit| found(&third(limit))), [1, 0]);
        let beside = |limit, asked| {
            let slow = Grant { asked: asked * SECOND, ..held(permit(1, 1), 4, 8, 2) };
            found(&[held(permit(limit, 1), 2, 8, 1), slow])
        };
        assert_eq!([beside(3, 1), beside(3, 3), beside(1, 1)], [0, 1, 1]);
    }

    #[test]
    fn weights_add_up() {
        let beside =
            |weight| found(&[held(permit(5, 3), 1, 8, 1), held(permit(5, weight), 2, 8, 1)]);
        assert_eq!([2, 3].map(beside), [0, 1]);
    }

    #[test]
    fn a_rate_is_passed_only_by_grants_that_are_surely_in_one_window() {
        let window = rates::WINDOW.as_micros() as Time;
        let second = |asked, from| Grant { asked, from, ..held(Mode::Rate(1), 1, 1, 0) };
        let after_all =
            |asked, from| found(&[held(Mode::Rate(rates::LIMIT), 1, 1, 0), second(asked, from)]);
        let (inside, outside) = (SECOND + window - 2, SECOND + window);
        assert_eq!(
            [after_all(SECOND, inside), after_all(SECOND, outside), after_all(0, inside)],
            [1, 0, 0]
        );
    }

    #[test]
    fn a_downgraded_key_admits_readers_and_no_writer() {
        let beside =
            |mode| found(&[grant(1, 2, 5), held(Mode::Downgraded, 3, 8, 5), held(mode, 4, 5, 6)]);
        assert_eq!([Mode::Shared, Mode::Exclusive].map(beside), [0, 1]);
    }

    #[test]
    fn a_readers_fence_lies_between_the_writers() {
        let run = |fences: [u64; 2]| {
            let readers = [3, 5].map(|at| held(Mode::Shared, at, at + 1, fences[at as usize / 5]));
            found(&[&[grant(1, 2, 10)], &readers[..], &[grant(7, 8, 20)]].concat())
        };
        assert_eq!([[15, 15], [15, 12], [15, 9], [21, 15]].map(run), [0, 0, 1, 1]);
    }

    #[test]
    fn a_writers_fence_is_no_older_than_its_request() {
        let found = |mode, fence| overkept(&[held(mode, 5, 6, fence * SECOND)], 100 * SECOND).len();
        let cases = [(Mode::Exclusive, 105), (Mode::Exclusive, 104), (Mode::Shared, 104)];
        assert_eq!(cases.map(|(mode, fence)| found(mode, fence)), [0, 1, 0]);
    }

    #[test]
    fn a_writers_fence_must_grow() {
        assert_eq!([6, 5, 4].map(|fence| found(&[grant(1, 2, 5), grant(3, 4, fence)])), [0, 1, 1]);
    }
}
