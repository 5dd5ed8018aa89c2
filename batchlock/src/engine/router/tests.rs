//! Counts the engine's steps on large families of requests. Every search or scan compares or hashes
//! request ids, so those are the steps.

use super::*;
use crate::engine::queues::BEAT;
use crate::engine::request::Ancestors;
use crate::engine::testing::{STEPS, identity, options};
use crate::input::keys::Keys;
use crate::store::memory::{Lifetimes, Memory};

struct Rig {
    engine: Engine,
    store: Memory,
    made: u64,
    granted: usize,
}

impl Rig {
    fn new() -> Self {
        let settings = Settings {
            identity: identity(),
            prefix: String::new(),
            response_timeout: BEAT,
            beat: BEAT,
            least_stay: BEAT,
            backoff: Backoff::default(),
            server_time: Duration::from_secs(1000),
            seed: 0,
        };
        let (engine, store) = (Engine::new(settings, Instant::now()), Memory::new(Lifetimes::REAL));
        Self { engine, store, made: 0, granted: 0 }
    }

    fn lock(&mut self, keys: impl IntoIterator<Item = usize>, ancestors: &Ancestors) -> RequestId {
        let keys: Keys = keys.into_iter().map(|key| format!("{key:09}").into()).collect();
        self.made += 1;
        let request =
            Request { keys, options: options(), ancestors: ancestors.clone(), is_verbose: false };
        self.engine.request(RequestId(self.made), request);
        self.serve();
        RequestId(self.made)
    }

    /// Takes the keys `0..count`, and returns their hold and the ancestors of what is inside it.
    fn lender(&mut self, count: usize) -> (RequestId, Ancestors) {
        let id = self.lock(0..count, &Ancestors::default());
        (id, Ancestors::default().with(id))
    }

    fn end_all(&mut self, ids: impl IntoIterator<Item = RequestId>) {
        for id in ids {
            self.engine.end(id, None);
            self.serve();
        }
    }

    fn serve(&mut self) {
        while self.engine.has_calls() {
            for sent in self.engine.poll_calls() {
                let (reply, _) = self.store.run(&identity(), sent.call(), sent.route(), BEAT);
                self.engine.handle_reply(sent, Ok(reply));
            }
        }
        while let Some((_, output)) = self.engine.poll_output() {
            self.granted += usize::from(matches!(output, Output::Granted { .. }));
        }
    }
}

/// Ordered collections add a logarithm, and anything quadratic would make it a hundred times.
#[track_caller]
fn assert_linear(family: impl Fn(&mut Rig, usize)) {
    let [small, large] = [300, 3000].map(|size| {
        let (mut rig, before) = (Rig::new(), STEPS.get());
        family(&mut rig, size);
        assert!(rig.granted >= size && rig.engine.holds.is_empty());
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
        let inner =
            Vec::from_iter(outer.iter().map(|id| rig.lock([0], &Ancestors::default().with(*id))));
        rig.end_all(inner.into_iter().chain(outer));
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
                inside = inside.with(RequestId(rig.made));
            }
            is_from_inside.then(|| ids.reverse());
            rig.end_all(ids);
        });
    }
}
