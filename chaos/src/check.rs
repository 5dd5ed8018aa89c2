//! Reads a history for broken promises.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use crate::LEASE;
use crate::history::{Grant, Time};

#[derive(Default)]
pub struct Report {
    pub violations: Vec<String>,
    /// Overlaps between a lease from before the server lost data and one from after.
    pub excused: usize,
}

/// Something that may rightly cost a holder its lock.
pub struct Excuse {
    pub during: RangeInclusive<Time>,
    /// `None` if it touches every key.
    pub keys: Option<Vec<String>>,
}

/// The holds that were lost with nothing to excuse it. A holder looks only now and then, and a
/// fault takes up to a lease to tell, so an excuse reaches a lease each way.
pub fn unexplained_losses(grants: &[Grant], excuses: &[Excuse]) -> Vec<String> {
    let lease = LEASE.as_micros() as Time;
    let is_excused = |grant: &Grant| {
        excuses.iter().any(|Excuse { during, keys }| {
            let has_any =
                |keys: &Vec<String>| grant.fences.iter().any(|(key, _)| keys.contains(key));
            (during.start().saturating_sub(lease)..=during.end() + lease).contains(&grant.until)
                && keys.as_ref().is_none_or(has_any)
        })
    };
    let unexplained = grants.iter().filter(|grant| grant.was_lost && !is_excused(grant));
    unexplained.map(|grant| format!("a hold was lost with no fault: {grant:?}")).collect()
}

/// Each of `data_losses` spans a restart or failover, from its start until the old data is gone.
pub fn check(grants: &[Grant], data_losses: &[RangeInclusive<Time>]) -> Report {
    let mut by_key = HashMap::<&str, Vec<(&Grant, u64)>>::new();
    for grant in grants {
        grant
            .fences
            .iter()
            .for_each(|(key, fence)| by_key.entry(key).or_default().push((grant, *fence)));
    }
    let mut report = Report::default();
    for (key, mut grants) in by_key {
        grants.sort_by_key(|(grant, _)| grant.from);
        let straddle_a_loss = |earlier: &Grant, later: &Grant| {
            // A holder may trust the old server for one lease after its last renewal there.
            let lease = LEASE.as_micros() as Time;
            data_losses.iter().any(|loss| {
                earlier.asked.min(later.asked) <= *loss.end()
                    && (*loss.start()..=loss.end() + lease).contains(&later.from)
            })
        };
        let (mut live, mut fences) = (Vec::<&Grant>::new(), HashSet::new());
        // The highest fence so far, after each grant.
        let mut highest = Vec::<u64>::new();
        for (index, &(grant, fence)) in grants.iter().enumerate() {
            live.retain(|earlier| earlier.until >= grant.from);
            for earlier in &live {
                if straddle_a_loss(earlier, grant) {
                    report.excused += 1;
                } else {
                    report
                        .violations
                        .push(format!("two valid leases on {key}: {earlier:?} and {grant:?}"));
                }
            }
            // Where leases may overlap, only those held before this one was asked for surely came first.
            let before = if straddle_a_loss(grant, grant)
                || index > 0 && straddle_a_loss(grants[index - 1].0, grant)
            {
                grants[..index].partition_point(|(earlier, _)| earlier.from < grant.asked)
            } else {
                index
            };
            if !fences.insert(fence)
                || highest[..before].last().is_some_and(|highest| fence <= *highest)
            {
                report.violations.push(format!("the fence of {key} did not grow: {grant:?}"));
            }
            highest.push(highest.last().map_or(fence, |highest| fence.max(*highest)));
            live.push(grant);
        }
    }
    report
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Time = 1_000_000;

    fn grant(from: Time, until: Time, fence: u64) -> Grant {
        let (from, until) = (from * SECOND, until * SECOND);
        Grant {
            asked: from - 1,
            from,
            until,
            fences: vec![("a".into(), fence)],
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
    fn a_fence_must_grow_even_across_lost_data() {
        for loss_at in [3, 9] {
            assert_eq!(found(&[grant(1, 2, 5), grant(3, 4, 5)], loss_at), (1, 0));
            assert_eq!(found(&[grant(1, 2, 5), grant(3, 4, 4)], loss_at), (1, 0));
        }
    }
}
