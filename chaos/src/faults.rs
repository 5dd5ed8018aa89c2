//! The servers and workers of a chaos run, and the faults that strike them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail};
use fastrand::Rng;
use testkit::{Cluster, Process, Relay, SentinelSet, Server, as_user};

use crate::check::Excuse;
use crate::history::{Time, now};
use crate::quorum::Members;
use crate::worker::{FENCED_WRITE, HOT_KEY, KEYS, LEADERS_KEYS};
use crate::{LEASE, forgetting, line_ups};

pub const WORKERS: usize = 4;
/// The last worker is written in Python, and the others in Rust.
const RUST_WORKERS: usize = WORKERS - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillHolder,
    FreezeHolder,
    FlushScripts,
    KillConnections,
    FreezeServer,
    /// Freezes a primary for longer than the response timeout.
    FreezePrimary,
    Burst,
    Crowd,
    CutLink,
    SilenceLink,
    DelayLink,
    Restart,
    RestartFromSnapshot,
    /// A restart while one worker is cut off, so that it cannot restore its keys.
    RestartCutOff,
    Failover,
    /// A failover to a replica that has not had the latest writes.
    LaggingFailover,
    /// A failover after which the old primary runs on, and some worker still reaches it.
    SplitBrain,
    Evict,
    MoveSlot,
    KillMinority,
    RestartMinority,
    FreezeMinority,
    CutMinority,
    SilenceMinority,
    SkewClock,
    RestartBehindCut,
    RestartAll,
}

impl Fault {
    fn may_lose_holds(self) -> bool {
        use Fault::*;
        let of_links = matches!(self, CutLink | SilenceLink | DelayLink | RestartBehindCut);
        let of_primaries = matches!(self, Failover | LaggingFailover | SplitBrain | Evict);
        let of_restarts = matches!(self, RestartCutOff | RestartAll);
        of_links
            || of_primaries
            || of_restarts
            || matches!(self, FreezeHolder | FreezeServer | FreezePrimary)
    }
}

enum Deployment {
    /// Each worker has a relay of its own.
    Single(Server, Vec<Relay>),
    /// Each worker has its own relay to each Sentinel.
    Sentinel(Box<SentinelSet>, Vec<Vec<Relay>>),
    Cluster(Cluster),
    Quorum(Members),
}

pub struct Arena {
    workers: Vec<Process>,
    deployment: Deployment,
    rng: Rng,
    ledger: String,
    /// The folder in which the workers record their grants.
    history: PathBuf,
    /// The faults still to come in this round. Each round has every kind.
    deck: Vec<Fault>,
    pub tally: BTreeMap<Fault, usize>,
    /// The restarts that took under half a lease. They are no excuse for a loss.
    pub brief_restarts: Vec<RangeInclusive<Time>>,
    pub excuses: Vec<Excuse>,
    /// Every fault, and when it began.
    pub log: Vec<(Time, Fault)>,
}

impl Arena {
    pub fn new(name: &str, seed: u64, ledger: String, history: PathBuf) -> Result<Self> {
        let deployment = match name {
            "single" => {
                let server = Server::start();
                server.add_user(true);
                let relays = (0..WORKERS).map(|_| Relay::to(&server)).collect();
                Deployment::Single(server, relays)
            }
            "sentinel" => {
                let set = SentinelSet::start();
                let relays =
                    (0..WORKERS).map(|_| set.sentinels.iter().map(Relay::to).collect()).collect();
                Deployment::Sentinel(set.into(), relays)
            }
            "cluster" => {
                let cluster = Cluster::with_replicas();
                cluster.nodes.iter().for_each(|node| node.add_user(true));
                Deployment::Cluster(cluster)
            }
            "quorum3" => Deployment::Quorum(Members::start(3)),
            "quorum5" => Deployment::Quorum(Members::start(5)),
            _ => bail!("no deployment is called {name}"),
        };
        let (workers, deck, tally, brief_restarts, excuses, log) = Default::default();
        let mut arena = Self {
            workers,
            deployment,
            rng: Rng::with_seed(seed),
            ledger,
            history,
            deck,
            tally,
            brief_restarts,
            excuses,
            log,
        };
        arena.workers = (0..WORKERS).map(|index| arena.spawn(index)).collect();
        Ok(arena)
    }

    fn url_of(&self, worker: usize) -> String {
        match &self.deployment {
            Deployment::Single(_, relays) => as_user(&relays[worker].url()),
            Deployment::Sentinel(_, relays) => SentinelSet::url_by(&relays[worker]),
            Deployment::Cluster(cluster) => as_user(&cluster.url()),
            Deployment::Quorum(members) => members.urls(worker),
        }
    }

    fn spawn(&mut self, worker: usize) -> Process {
        let (seed, history) = (self.rng.u64(..).to_string(), self.history.display().to_string());
        let arguments = [seed, self.url_of(worker), self.ledger.clone(), history];
        if worker < RUST_WORKERS {
            let mut rust = Command::new(std::env::current_exe().unwrap());
            return Process::spawn(rust.arg("worker").args(arguments));
        }
        let program = concat!(env!("CARGO_MANIFEST_DIR"), "/worker.py");
        Process::spawn(testkit::python().arg(program).args(arguments).arg(FENCED_WRITE))
    }

    pub fn check_order(&mut self, ledger: &Server) -> Result<()> {
        let url = self.url_of(0);
        line_ups::check(&mut self.workers, &url, ledger)
    }

    fn servers(&self) -> Vec<&Server> {
        match &self.deployment {
            Deployment::Single(server, _) => vec![server],
            Deployment::Sentinel(set, _) => {
                set.servers.iter().filter(|server| server.is_primary()).collect()
            }
            Deployment::Cluster(cluster) => cluster.primaries().collect(),
            Deployment::Quorum(members) => members.quorum.servers.iter().collect(),
        }
    }

    fn kinds(&self) -> Vec<Fault> {
        use Fault::*;
        let own: &[Fault] = match self.deployment {
            Deployment::Single(..) => &[CutLink, SilenceLink, DelayLink, RestartCutOff],
            Deployment::Sentinel(..) => &[Failover, LaggingFailover, SplitBrain],
            Deployment::Cluster(_) => {
                &[MoveSlot, MoveSlot, MoveSlot, Failover, LaggingFailover, SplitBrain]
            }
            Deployment::Quorum(_) => {
                let usual =
                    [KillHolder, FreezeHolder, FlushScripts, KillConnections, Evict, RestartAll];
                let down = [KillMinority, RestartMinority, FreezeMinority, RestartBehindCut];
                return [&usual[..], &down, &[CutMinority, SilenceMinority, SkewClock][..]]
                    .concat();
            }
        };
        let workers = [KillHolder, FreezeHolder, FreezeHolder, Burst, Crowd];
        let forgetting = [Restart, RestartFromSnapshot, Evict];
        [
            &workers,
            &forgetting[..],
            &[FlushScripts, KillConnections, FreezeServer, FreezePrimary][..],
            own,
        ]
        .concat()
    }

    pub fn is_quorum(&self) -> bool {
        matches!(self.deployment, Deployment::Quorum(_))
    }

    pub fn has_tried_every_fault(&self) -> bool {
        self.kinds().iter().all(|kind| self.tally.contains_key(kind))
    }

    pub fn strike(&mut self) {
        if self.deck.is_empty() {
            self.deck = self.kinds();
        }
        let fault = self.deck.swap_remove(self.rng.usize(..self.deck.len()));
        // Some faults end within a lease, and some outlast it.
        let (worker, span) = (self.rng.usize(..WORKERS), LEASE.mul_f64(2.0 * self.rng.f64()));
        let pick = self.rng.usize(..1000);
        sleep(LEASE.mul_f64(self.rng.f64()));
        for process in &mut self.workers {
            assert!(!process.has_exited(), "a worker died by itself, with {}", process.wait());
        }
        let (started, mut keys_struck) = (now(), None);
        match fault {
            Fault::KillHolder => self.workers[worker] = self.spawn(worker),
            Fault::FreezeHolder => freeze(&self.workers[worker], span),
            Fault::FlushScripts => {
                self.servers().iter().for_each(|server| server.run(("SCRIPT", "FLUSH")))
            }
            Fault::KillConnections => {
                let servers = self.servers();
                for kind in ["normal", "pubsub"] {
                    servers[pick % servers.len()].run(("CLIENT", "KILL", "TYPE", kind));
                }
            }
            Fault::FreezeServer | Fault::FreezePrimary => {
                let servers = self.servers();
                let server = servers[pick % servers.len()];
                let is_there =
                    |key: &String| server.try_run::<u8>(("EXISTS", format!("lock:{key}"))).is_ok();
                let named = LEADERS_KEYS.into_iter().chain([HOT_KEY]).map(String::from);
                let keys = (0..KEYS).map(|key| key.to_string()).chain(named);
                keys_struck = Some(keys.filter(is_there).collect());
                let is_long = fault == Fault::FreezePrimary;
                freeze(
                    &server.process,
                    if is_long { LEASE * 9 / 4 } else { span.min(LEASE * 3 / 2) },
                );
            }
            Fault::Burst | Fault::Crowd => {
                // The pauses keep other faults from excusing a loss that this load causes.
                let worker = &mut self.workers[pick % RUST_WORKERS];
                sleep(LEASE);
                worker.tell(if fault == Fault::Burst { "burst" } else { "crowd" });
                assert_eq!(worker.line().as_deref(), Some("done"));
                sleep(LEASE);
            }
            Fault::Evict => {
                let servers = self.servers();
                forgetting::evict(servers[pick % servers.len()], pick >= 500);
            }
            Fault::Restart | Fault::RestartFromSnapshot => self.restart(fault, span, pick),
            _ => self.strike_deployment(fault, worker, span, pick),
        }
        if fault.may_lose_holds() {
            self.excuses.push(Excuse { during: started..=now(), keys: keys_struck });
        }
        self.log.push((started, fault));
        *self.tally.entry(fault).or_default() += 1;
    }

    /// Kills every worker, and lists the lock keys that outlast `lease`, each with its TTL.
    pub fn keys_left_after(&mut self, lease: Duration) -> Vec<String> {
        self.workers.clear();
        match &mut self.deployment {
            Deployment::Single(_, relays) => relays.clear(),
            Deployment::Quorum(members) => members.links.clear(),
            Deployment::Sentinel(..) | Deployment::Cluster(_) => {}
        }
        for server in self.servers() {
            // A dead worker's last call may still be waiting to be read.
            server.run(("CLIENT", "KILL", "TYPE", "normal"));
        }
        sleep(lease + Duration::from_millis(2));
        let keys_of = |server: &Server| {
            let with_ttl = |key| format!("{key}: {:?}", server.try_run::<i64>(("PTTL", &key)));
            Vec::from_iter(server.keys().into_iter().map(with_ttl))
        };
        self.servers().into_iter().flat_map(keys_of).collect()
    }

    /// The pauses keep other faults from excusing a loss that the restart causes.
    fn restart(&mut self, fault: Fault, span: Duration, pick: usize) {
        let snapshot_age = (fault == Fault::RestartFromSnapshot).then_some(span);
        sleep(LEASE);
        let down = match &mut self.deployment {
            Deployment::Single(server, _) => forgetting::restart(server, snapshot_age),
            Deployment::Sentinel(set, _) => forgetting::restart_primary(set, snapshot_age),
            Deployment::Cluster(cluster) => {
                forgetting::restart_node(cluster, &key_for(pick), snapshot_age)
            }
            Deployment::Quorum(_) => unreachable!("a quorum has faults of its own"),
        };
        match down.end() - down.start() < LEASE.as_micros() as Time / 2 {
            true => self.brief_restarts.push(down),
            false => self.excuses.push(Excuse { during: down, keys: None }),
        }
        sleep(2 * LEASE);
    }

    fn strike_deployment(&mut self, fault: Fault, worker: usize, span: Duration, pick: usize) {
        match (&mut self.deployment, fault) {
            (Deployment::Quorum(members), _) => {
                members.suffer(fault, (worker, &self.workers[worker]), span, &mut self.rng);
            }
            (Deployment::Single(server, relays), Fault::RestartCutOff) => {
                relays[worker].cut();
                forgetting::restart(server, pick.is_multiple_of(2).then_some(Duration::ZERO));
                sleep(span);
                relays[worker].mend();
            }
            (Deployment::Single(_, relays), _) => {
                match fault {
                    Fault::CutLink => relays[worker].cut(),
                    Fault::SilenceLink => relays[worker].silence(),
                    _ => relays[worker].delay(span / 2),
                }
                sleep(span);
                relays[worker].mend();
            }
            (Deployment::Sentinel(set, relays), _) => {
                let strays = if fault == Fault::SplitBrain { &relays[worker][..] } else { &[] };
                forgetting::fail_over(set, fault == Fault::LaggingFailover, strays);
            }
            (Deployment::Cluster(cluster), Fault::MoveSlot) => {
                cluster.migrate(&key_for(pick), || sleep(span / 10));
            }
            (Deployment::Cluster(cluster), Fault::SplitBrain) => {
                forgetting::suspend_node(cluster, &key_for(pick));
            }
            (Deployment::Cluster(cluster), _) => {
                forgetting::replace_node(cluster, &key_for(pick), fault == Fault::LaggingFailover);
            }
        }
    }
}

fn key_for(pick: usize) -> String {
    format!("lock:{}", pick % KEYS)
}

fn freeze(process: &Process, span: Duration) {
    process.freeze();
    sleep(span);
    process.thaw();
}
