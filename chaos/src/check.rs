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
    fn a_fence_must_grow_even_across_lost_data() {
        for loss_at in [3, 9] {
            assert_eq!(found(&[grant(1, 2, 5), grant(3, 4, 5)], loss_at), (1, 0));
            assert_eq!(found(&[grant(1, 2, 5), grant(3, 4, 4)], loss_at), (1, 0));
        }
    }
}
