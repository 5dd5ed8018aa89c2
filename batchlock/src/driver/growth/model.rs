//! Real lockers on the model of Redis, all on one thread with a paused clock. Unlike the memory
//! store, it answers from another task, so requests pile up, and it can be a cluster or a quorum.
//!
//! A round trip takes no time. Otherwise a larger run would also last longer, and be charged for
//! more renewals and heartbeats of all its keys.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::api::locker::Locker;
use crate::api::shared_locker::Defaults;
use crate::driver::clock::Clock;
use crate::driver::job::Job;
use crate::driver::shared::SharedEngine;
use crate::driver::timers;
use crate::engine::{Engine, Settings};
use crate::manager::Options;
use crate::protocol::{Capabilities, Identity, ServerId, Signal, StoreId};
use crate::replication::Quorum;
use crate::stores::{Lifetimes, Memory};
use crate::support::Reporter;
use crate::testing::options;

pub(super) const LEASE: Duration = Duration::from_secs(1);
const SERVER_EPOCH: Duration = Duration::from_secs(1_800_000_000);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Deployment {
    OneServer,
    Cluster,
    Quorum,
}

pub(super) struct World {
    pub(super) locker: Locker,
    pub(super) other: Locker,
    servers: Arc<Mutex<Servers>>,
}

struct Servers {
    started: Instant,
    members: Vec<Memory>,
    clients: Vec<Client>,
}

struct Client {
    identity: Arc<Identity>,
    /// The signals that have not been delivered yet.
    signals: Vec<(StoreId, Signal)>,
    task: Waker,
}

impl World {
    pub(super) fn run(deployment: Deployment, scenario: impl AsyncFnOnce(&Self)) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
            let size = if deployment == Deployment::Quorum { 3 } else { 1 };
            let members = (0..size).map(|_| Memory::new(Lifetimes::REAL)).collect();
            let servers = Servers { started: Instant::now(), members, clients: Vec::new() };
            let servers = Arc::new(Mutex::new(servers));
            let [locker, other] = [(); 2].map(|()| connect(&servers, deployment));
            let world = Self { locker, other, servers };
            scenario(&world).await;
            tokio::join!(world.locker.close(), world.other.close());
        });
    }

    pub(super) fn lose_data(&self) {
        self.servers.lock().members.iter_mut().for_each(Memory::clear);
    }
}

fn connect(shared: &Arc<Mutex<Servers>>, deployment: Deployment) -> Locker {
    let mut servers = shared.lock();
    let (number, quorum) = (servers.clients.len(), Quorum::new(servers.members.len()));
    let (identity, clock) =
        (Arc::new(Identity::new([number as u8; 12])), Clock(Some(Handle::current())));
    let listening =
        |server| quorum.members().map(move |it| (it, Signal::Listening(ServerId(server), true)));
    let mut signals = Vec::from_iter([0, 8192].into_iter().flat_map(listening));
    if deployment == Deployment::Cluster {
        let owners = (0..16384).map(|slot| ServerId(slot / 8192 * 8192)).collect();
        signals.push((StoreId(0), Signal::Owners(owners)));
    }
    servers.clients.push(Client {
        identity: identity.clone(),
        signals,
        task: Waker::noop().clone(),
    });
    let settings = Settings::new(identity.clone(), quorum, 3 * LEASE, SERVER_EPOCH);
    let engine = Arc::new(SharedEngine::new(
        Engine::new(settings, clock.now()),
        None,
        clock,
        Reporter::new(),
    ));
    tokio::spawn(timers::run(engine.clone()));
    tokio::spawn(carry_calls(engine.clone(), shared.clone(), number));
    let options = Options { lease: LEASE, wait: Duration::MAX, label: "".into(), ..options() };
    let defaults = Defaults { options, on_lost: Default::default(), max_keys: 10_000 };
    Locker::new(
        engine,
        identity,
        "".into(),
        defaults,
        quorum.capabilities(Capabilities::FULL, Duration::MAX),
    )
}

async fn carry_calls(engine: Arc<SharedEngine>, servers: Arc<Mutex<Servers>>, number: usize) {
    let mut replies = Vec::new();
    poll_fn(|cx| {
        let Servers { started, members, clients } = &mut *servers.lock();
        clients[number].task.clone_from(cx.waker());
        let signals = clients[number].signals.drain(..);
        let Some((calls, jobs, _)) = engine.exchange(cx.waker(), replies.drain(..), signals) else {
            return Poll::Ready(());
        };
        let (identity, time) = (clients[number].identity.clone(), SERVER_EPOCH + started.elapsed());
        for sent in calls {
            let member = sent.store();
            let (reply, wakes) =
                members[member.index()].run(&identity, sent.call(), sent.route(), time);
            for wake in wakes {
                let client = clients.iter_mut().find(|it| it.identity.id == wake.locker).unwrap();
                client.signals.push((member, wake.signal));
                client.task.wake_by_ref();
            }
            replies.push((sent, Ok(reply)));
        }
        for job in jobs {
            let Job::Scan { prefix, limit, sender } = job else { unreachable!() };
            sender.send(Ok(members[0].scan(&prefix, limit, time))).unwrap();
        }
        if !replies.is_empty() || !engine.wait_for_mail(cx.waker()) {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await;
}
