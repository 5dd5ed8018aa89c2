//! Random trees of requests, and the checks on what they are granted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc;

use super::{MS, NEVER, Step, World};
use crate::engine::{Ask, Grant, Id, Input, Notice, Terms};
use crate::input::keys::Key;
use crate::store::{Action, Call, Op, Reply};

pub(super) const LEASE: Duration = Duration::from_millis(600);
const KEYS: u8 = 8;

#[derive(Default)]
pub(super) struct Requests {
    live: BTreeMap<Id, Request>,
    made: u64,
    fences: BTreeMap<Key, u64>,
    pub(super) granted: usize,
    pub(super) failed: usize,
}

struct Request {
    node: usize,
    keys: Vec<u8>,
    /// Descendants take new keys only above this one, so that nesting cannot deadlock.
    ceiling: u8,
    ancestors: Vec<Id>,
    notices: mpsc::UnboundedReceiver<Notice>,
    grant: Option<Arc<Grant>>,
}

impl World {
    pub(super) fn start(&mut self, node: usize, parent_id: Option<Id>) {
        let parent = parent_id.and_then(|id| self.requests.live.get(&id));
        let (choices, ceiling, mut ancestors) = match parent {
            Some(parent) => {
                let choices = parent.keys.iter().copied().chain(parent.ceiling + 1..KEYS).collect();
                (choices, parent.ceiling, parent.ancestors.clone())
            }
            None => (Vec::from_iter(0..KEYS), 0, Vec::new()),
        };
        ancestors.extend(parent.and(parent_id));
        let size = [1, 1, 1, 2, 2, 3, 8][self.rng.usize(..7)];
        let keys = Vec::from_iter(BTreeSet::from_iter(self.rng.choose_multiple(choices, size)));
        let terms = if self.has_faults {
            let wait = [Duration::ZERO, 50 * MS, 5000 * MS, Duration::MAX, Duration::MAX]
                [self.rng.usize(..5)];
            Terms {
                wait,
                lease: LEASE,
                max_hold: (self.rng.u8(..10) == 0).then_some(300 * MS),
                label: "".into(),
            }
        } else {
            Terms { wait: Duration::MAX, lease: NEVER, max_hold: None, label: "".into() }
        };
        self.requests.made += 1;
        let (id, (sender, notices)) = (Id(self.requests.made), mpsc::unbounded());
        let names = keys.iter().map(|key| key.to_string().into()).collect();
        let ask = Ask {
            id,
            keys: names,
            terms,
            ancestors: ancestors.clone(),
            verbose: false,
            notices: sender,
        };
        let ceiling = keys.iter().copied().fold(ceiling, u8::max);
        self.requests
            .live
            .insert(id, Request { node, keys, ceiling, ancestors, notices, grant: None });
        self.tell(node, Input::Ask(Box::new(ask)));
        if self.rng.u8(..6) == 0 {
            self.plan_within(40 * MS, Step::Cancel(id));
        }
    }

    /// A body waits for its nested requests. A cancelled one does not, so they outlive it.
    pub(super) fn finish(&mut self, id: Id) {
        if self.requests.live.values().any(|request| request.ancestors.last() == Some(&id)) {
            self.plan_within(100 * MS, Step::Finish(id));
        } else {
            self.end(id);
        }
    }

    pub(super) fn end(&mut self, id: Id) {
        if let Some(request) = self.requests.live.remove(&id) {
            request.grant.inspect(|grant| grant.end());
            self.tell(request.node, Input::End { id, confirm: None });
        }
    }

    pub(super) fn collect_answers(&mut self) {
        self.requests.live.retain(|_, request| self.engines[request.node].is_some());
        let answer = |(id, request): (&Id, &mut Request)| match request.notices.try_recv() {
            Ok(Notice::Done(result)) => Some((*id, result)),
            _ => None,
        };
        for (id, result) in self.requests.live.iter_mut().filter_map(answer).collect::<Vec<_>>() {
            match result.and_then(|grant| grant.check(self.now).map(|()| grant)) {
                Ok(grant) => self.begin_body(id, grant),
                Err(_) => {
                    self.requests.failed += 1;
                    self.end(id);
                }
            }
        }
    }

    fn begin_body(&mut self, id: Id, grant: Arc<Grant>) {
        let Requests { live, fences, granted, .. } = &mut self.requests;
        let (node, ancestors) = (live[&id].node, live[&id].ancestors.clone());
        for (key, &fence) in grant.keys.iter().zip(&grant.fences) {
            for (other, request) in live.iter() {
                let valid = request.grant.as_ref().filter(|grant| grant.check(self.now).is_ok());
                if let Some(theirs) = valid.and_then(|grant| grant.fence(key)) {
                    assert!(ancestors.contains(other), "{id:?} and {other:?} both hold {key}");
                    assert_eq!(fence, theirs, "borrowing changed a fence");
                }
            }
            let last = fences.insert(key.clone(), fence).unwrap_or(0);
            assert!(
                fence > last || fence == last && !ancestors.is_empty(),
                "the fence of {key} did not grow"
            );
        }
        *granted += 1;
        live.get_mut(&id).unwrap().grant = Some(grant);
        for _ in 0..[0, 0, 0, 1, 3][self.rng.usize(..5)] * usize::from(ancestors.len() < 2) {
            self.plan_within(MS, Step::Start { node, parent: Some(id) });
        }
        let work = if self.has_faults && self.rng.u8(..8) == 0 { 3 * LEASE } else { 5 * MS };
        self.plan_within(work, Step::Finish(id));
    }

    /// While a holder believes in its lock, the store agrees with it.
    pub(super) fn check_holders_own_their_keys(&mut self) {
        let now = self.server_time();
        for (id, request) in &self.requests.live {
            let Some(grant) = request.grant.as_ref().filter(|grant| grant.check(self.now).is_ok())
            else {
                continue;
            };
            let who = &self.identities[request.node];
            let call = Call {
                slot: None,
                helpers: false,
                ops: vec![Op { keys: grant.keys.clone(), action: Action::Inspect }],
            };
            let Reply::Found(found) = self.store.run(who, &call, now).0.replies.remove(0) else {
                unreachable!()
            };
            let is_ours = |value: Vec<u8>| String::from_utf8_lossy(&value).contains(&who.id);
            assert!(
                found
                    .into_iter()
                    .all(|occupant| occupant.and_then(|it| it.value).is_some_and(is_ours)),
                "{id:?} has lost a key unawares"
            );
        }
    }
}
