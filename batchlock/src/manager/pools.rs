//! Combines tries for a busy rate, so that the store and the other components see one request for many.
//!
//! A *pool* is the tries that want the same rate and nothing else, with the same weight and label. It has one
//! *round* at a time, and tries that come meanwhile wait for the next. The first try of a round, its *leader*,
//! is an ordinary request for the weight of several. A try that meets no other leads a round of one.
//!
//! **Invariant.** Every pool has a round, and every try is in its pool's round or waits for the next.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::time::Instant;

use foldhash::HashMap;

use super::output::Output;
use super::request::LockRequest;
use crate::protocol::{Error, ErrorKind, Key, KeyMap, Label, Portion, RequestId, RequestedMode};

type PoolId = (Key, RequestedMode, Label);

#[derive(Default)]
pub(super) struct Pools {
    pools: HashMap<PoolId, Pool>,
    /// A try that has been cancelled is missing here, and is skipped in its pool.
    tries: HashMap<RequestId, PooledTry>,
    leaders: HashMap<RequestId, PoolId>,
    news: VecDeque<PoolEvent>,
}

struct Pool {
    /// The tries that had come when the round began, and then those that have come since.
    line: VecDeque<RequestId>,
    /// How many of those are in the round, and how many of these its leader asks for.
    round: usize,
    asked_for: usize,
    /// The most that a leader may ask for. It is 1 after a refusal, and doubles with each grant.
    most: usize,
}

pub(super) struct PooledTry {
    pub(super) request: LockRequest,
    pub(super) started: Instant,
}

pub(super) enum PoolEvent {
    /// This request is to be made. It is a leader's, or that of a try whose pool has been dissolved.
    Ask(RequestId, PooledTry),
    /// The store has granted this try's weight to its leader.
    Grant(RequestId, LockRequest),
    Fail(RequestId, Error),
}

impl Pools {
    /// Adds a request that [may be pooled](LockRequest::may_be_pooled).
    pub(super) fn add(&mut self, id: RequestId, request: LockRequest, now: Instant) {
        let (key, wanted) = request.modes.pairs()[0].clone();
        let pool_id = (key, wanted, request.options.label.clone());
        self.tries.insert(id, PooledTry { request, started: now });
        match self.pools.entry(pool_id) {
            Entry::Occupied(mut pool) => pool.get_mut().line.push_back(id),
            Entry::Vacant(vacant) => {
                let pool_id = vacant.key().clone();
                vacant.insert(Pool { line: [id].into(), round: 0, asked_for: 0, most: usize::MAX });
                self.begin_round(pool_id, now);
            }
        }
    }

    /// Forgets a request that has ended, if it is in a pool. If it was a leader, the others ask again.
    pub(super) fn remove(&mut self, id: RequestId, now: Instant) {
        if !self.tries.is_empty()
            && self.tries.remove(&id).is_some()
            && let Some(pool_id) = self.leaders.remove(&id)
        {
            self.begin_round(pool_id, now);
        }
    }

    /// Takes note of an output that ends a round. Returns the output if it is still for its caller.
    pub(super) fn filter(&mut self, id: RequestId, output: Output, now: Instant) -> Option<Output> {
        let ends_a_wait = !self.leaders.is_empty()
            && matches!(output, Output::Granted { .. } | Output::Failed(_));
        let Some(pool_id) = ends_a_wait.then(|| self.leaders.remove(&id)).flatten() else {
            return Some(output);
        };
        let (pool, tries) = (self.pools.get_mut(&pool_id).expect(LED), &mut self.tries);
        let mut take = |line: &mut VecDeque<_>, count| {
            tries.remove(&id);
            Vec::from_iter(line.drain(..count).filter_map(|id| Some((id, tries.remove(&id)?))))
        };
        match &output {
            Output::Failed(error) if error.kind() != ErrorKind::Busy => {
                let count = pool.line.len();
                self.news.extend(
                    take(&mut pool.line, count).into_iter().map(|(id, it)| PoolEvent::Ask(id, it)),
                );
            }
            // The rate may still have room for some of them.
            Output::Failed(_) if pool.asked_for > 1 => {
                pool.most = 1;
                self.begin_round(pool_id, now);
                return None;
            }
            Output::Failed(error) => {
                let refused = take(&mut pool.line, pool.round).into_iter();
                self.news.extend(refused.map(|(id, _)| PoolEvent::Fail(id, error.clone())));
                pool.most = 1;
            }
            _ => {
                let granted = take(&mut pool.line, pool.asked_for).into_iter();
                self.news.extend(granted.map(|(id, it)| PoolEvent::Grant(id, it.request)));
                pool.most = pool.most.saturating_mul(2);
            }
        }
        self.begin_round(pool_id, now);
        Some(output)
    }

    /// Ends every pool, and returns the tries that were not leading.
    pub(super) fn dissolve(&mut self) -> Vec<RequestId> {
        let Self { tries, leaders, .. } = std::mem::take(self);
        let mut followers =
            Vec::from_iter(tries.into_keys().filter(|id| !leaders.contains_key(id)));
        followers.sort_unstable();
        followers
    }

    pub(super) fn pop_event(&mut self) -> Option<PoolEvent> {
        self.news.pop_front()
    }

    fn begin_round(&mut self, pool_id: PoolId, now: Instant) {
        let (pool, tries) = (self.pools.get_mut(&pool_id).expect(LED), &self.tries);
        let cancelled = pool.line.iter().take_while(|id| !tries.contains_key(id)).count();
        pool.line.drain(..cancelled);
        let (Some(&leader), (key, RequestedMode::Rate(Portion { limit, weight }, window), _)) =
            (pool.line.front(), &pool_id)
        else {
            self.pools.remove(&pool_id);
            return;
        };
        let (most, mut count) = (pool.most.min((limit / weight) as usize), 0);
        let is_wanted = |id: &&RequestId| {
            let has_room = count < most;
            count += usize::from(has_room && tries.contains_key(id));
            has_room
        };
        let span = pool.line.iter().take_while(is_wanted).count();
        (pool.round, pool.asked_for) = (pool.line.len(), if count == 1 { 1 } else { span });
        let wanted =
            RequestedMode::Rate(Portion { limit: *limit, weight: weight * count as u32 }, *window);
        let request = LockRequest {
            modes: KeyMap::new(vec![(key.clone(), wanted)]),
            ..tries[&leader].request.clone()
        };
        self.news.push_back(PoolEvent::Ask(leader, PooledTry { request, started: now }));
        self.leaders.insert(leader, pool_id);
    }

    #[cfg(test)]
    pub(super) fn check(&self) {
        assert!(self.news.is_empty() && self.leaders.len() == self.pools.len());
        assert!(self.leaders.iter().all(|(id, pool)| self.pools[pool].line.front() == Some(id)));
        let lines = self.pools.values().flat_map(|pool| &pool.line);
        assert_eq!(lines.filter(|id| self.tries.contains_key(id)).count(), self.tries.len());
    }
}

const LED: &str = "a pool lasts for as long as its round";
