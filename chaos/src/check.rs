//! Reads a history for broken promises.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use crate::LEASE;
use crate::history::{Grant, Key, Mode, Time};

#[derive(Default)]
pub struct Report {
    pub violations: Vec<String>,
    /// Overlaps between a lease from before the server lost data and one from after.
    pub excused: usize,
    /// The overlaps that their modes allow.
    pub of_readers: usize,
    pub of_permits: usize,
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

/// Each of `data_losses` spans a restart or failover, from its start until the old data is gone.
pub fn check(grants: &[Grant], data_losses: &[RangeInclusive<Time>]) -> Report {
    let mut by_key = HashMap::<&str, Vec<(&Grant, &Key)>>::new();
    for grant in grants {
        grant.keys.iter().for_each(|key| by_key.entry(&key.name).or_default().push((grant, key)));
    }
    let straddle_a_loss = |earlier: &Grant, later: &Grant| {
        // A holder may trust the old server for one lease after its last renewal there.
        let lease = LEASE.as_micros() as Time;
        data_losses.iter().any(|loss| {
            earlier.asked.min(later.asked) <= *loss.end()
                && (*loss.start()..=loss.end() + lease).contains(&later.from)
        })
    };
    let mut report = Report::default();
    for mut grants in by_key.into_values() {
        grants.sort_by_key(|(grant, _)| grant.from);
        report.check_overlaps(&grants, straddle_a_loss);
        report.check_fences(&grants, straddle_a_loss);
    }
    report
}

impl Report {
    /// `grants` are those of one key, in the order that they began.
    fn check_overlaps(
        &mut self,
        grants: &[(&Grant, &Key)],
        straddle: impl Fn(&Grant, &Grant) -> bool,
    ) {
        let mut live = Vec::<(&Grant, &Key)>::new();
        for &(grant, key) in grants {
            live.retain(|(earlier, _)| earlier.until >= grant.from);
            let mut permits = Vec::new();
            for &(earlier, theirs) in &live {
                match (theirs.mode, key.mode) {
                    (Mode::Shared, Mode::Shared) => self.of_readers += 1,
                    (Mode::Permit(their_limit), Mode::Permit(limit)) => {
                        self.of_permits += 1;
                        // One with a higher limit may have been granted later, and heard of sooner.
                        // Fences cannot tell, since an acquire that is repeated takes a new one.
                        let counts = earlier.from < grant.asked || their_limit <= limit;
                        permits.extend((counts && !straddle(earlier, grant)).then_some(earlier));
                    }
                    _ if straddle(earlier, grant) => self.excused += 1,
                    _ => self.violations.push(format!(
                        "two valid leases on {}: {earlier:?} and {grant:?}",
                        key.name
                    )),
                }
            }
            if matches!(key.mode, Mode::Permit(limit) if permits.len() >= limit as usize) {
                let name = &key.name;
                self.violations.push(format!("{grant:?} passed its limit on {name}: {permits:?}"));
            }
            live.push((grant, key));
        }
    }

    /// A writer's fence is above all earlier ones, and any other is above all earlier writers'.
    fn check_fences(
        &mut self,
        grants: &[(&Grant, &Key)],
        straddle: impl Fn(&Grant, &Grant) -> bool,
    ) {
        // The highest fence so far, and the highest of a writer, before each grant.
        let (mut highest, mut seen) = (vec![(0, 0)], HashSet::new());
        for (index, &(grant, &Key { ref name, fence, mode })) in grants.iter().enumerate() {
            // Where leases may overlap, only those held before this one was asked for surely came
            // first. A reader may even have joined a share that is older than its request.
            let may_overlap =
                straddle(grant, grant) || index > 0 && straddle(grants[index - 1].0, grant);
            let before = match may_overlap {
                true if mode == Mode::Shared => 0,
                true => grants[..index].partition_point(|(earlier, _)| earlier.from < grant.asked),
                false => index,
            };
            let ((any, writers), is_writer) = (highest[before], mode == Mode::Exclusive);
            // Two primaries at once can hand out the same spare fences.
            let is_repeat = !seen.insert(fence) && mode != Mode::Shared && !may_overlap;
            if is_repeat || fence <= if is_writer { any } else { writers } {
                self.violations.push(format!("the fence of {name} did not grow: {grant:?}"));
            }
            let (any, writers) = highest[index];
            highest.push((any.max(fence), writers.max(if is_writer { fence } else { 0 })));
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

    fn found(grants: &[Grant], loss_at: Time) -> (usize, usize) {
        let report = check(grants, &[loss_at * SECOND..=loss_at * SECOND + 1]);
        (report.violations.len(), report.excused)
    }

    #[test]
    fn an_overlap_is_excused_only_by_data_lost_just_before_it() {
        assert_eq!(found(&[grant(1, 2, 1), grant(3, 4, 2)], 9), (0, 0));
        let overlap = [grant(1, 8, 1), grant(5, 6, 2)];
        assert_eq!(
            [0, 2, 5, 7].map(|loss_at| found(&overlap, loss_at)),
            [(1, 0), (1, 0), (0, 1), (1, 0)]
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
        let modes = [Mode::Exclusive, Mode::Shared, Mode::Permit(2)];
        for (one, other) in modes.into_iter().flat_map(|one| modes.map(|other| (one, other))) {
            let is_allowed = one == other && one != Mode::Exclusive;
            let grants = [held(one, 1, 8, 1), held(other, 2, 3, 2)];
            assert_eq!(found(&grants, 99).0, usize::from(!is_allowed));
        }
        let third =
            |limit| [(2, 1), (2, 2), (limit, 3)].map(|(it, at)| held(Mode::Permit(it), at, 8, at));
        assert_eq!([2, 3].map(|limit| found(&third(limit), 99).0), [1, 0]);
        let beside = |limit, asked| {
            let slow = Grant { asked: asked * SECOND, ..held(Mode::Permit(1), 4, 8, 2) };
            found(&[held(Mode::Permit(limit), 2, 8, 1), slow], 99).0
        };
        assert_eq!([beside(3, 1), beside(3, 3), beside(1, 1)], [0, 1, 1]);
    }

    #[test]
    fn a_readers_fence_lies_between_the_writers() {
        let run = |fences: [u64; 2]| {
            let readers = [3, 5].map(|at| held(Mode::Shared, at, at + 1, fences[at as usize / 5]));
            found(&[&[grant(1, 2, 10)], &readers[..], &[grant(7, 8, 20)]].concat(), 99).0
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
    fn a_fence_must_grow_even_across_lost_data() {
        for loss_at in [3, 9] {
            assert_eq!(found(&[grant(1, 2, 5), grant(3, 4, 5)], loss_at), (1, 0));
            assert_eq!(found(&[grant(1, 2, 5), grant(3, 4, 4)], loss_at), (1, 0));
        }
    }
}
