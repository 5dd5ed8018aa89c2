//! The links to each server in use, opened on demand.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::address::Address;
use super::dial::Dialer;
use super::link::Link;
use crate::protocol::{Fault, Result};
use crate::support::{Reporter, events};

/// How long upkeep waits for its own link to open, before it uses the link for work.
const UPKEEP_PATIENCE: Duration = Duration::from_millis(50);

pub(crate) struct Links {
    pub(crate) dialer: Arc<Dialer>,
    pub(crate) reporter: Reporter,
    servers: Mutex<HashMap<Address, Arc<ServerLinks>>>,
    /// The address of each link that ends.
    pub(crate) ended: tokio::sync::Mutex<mpsc::UnboundedReceiver<Address>>,
    report_end: mpsc::UnboundedSender<Address>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Work,
    /// Renewals and heartbeats, which must not wait behind other calls.
    Upkeep,
    /// The wait for replicas that endorses a primary, which must not hold up other calls.
    Endorsement,
}

struct ServerLinks {
    address: Address,
    dialer: Arc<Dialer>,
    reporter: Reporter,
    report_end: mpsc::UnboundedSender<Address>,
    /// Changes whenever one of its links ends.
    endings: watch::Sender<()>,
    /// One for each [`Use`].
    cells: [LinkCell; 3],
}

#[derive(Default)]
struct LinkCell {
    state: Mutex<DialState>,
    /// Held while dialing, so that all the calls that need the link share one dial.
    dialing: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
struct DialState {
    link: Option<Arc<Link>>,
    tries: u64,
    fault: Option<Fault>,
}

impl Links {
    pub(crate) fn new(dialer: Dialer, reporter: Reporter) -> Self {
        let (report_end, ended) = mpsc::unbounded_channel();
        let (dialer, servers) = (Arc::new(dialer), Mutex::default());
        Self { dialer, reporter, servers, ended: ended.into(), report_end }
    }

    pub(crate) async fn get(&self, address: &Address, purpose: Use) -> Result<Arc<Link>, Fault> {
        let server = self.server(address);
        match server.open_link(purpose) {
            Ok(link) => Ok(link),
            // Boxed to keep every call's future small.
            Err(tries_seen) => Box::pin(server.connect(purpose, tries_seen)).await,
        }
    }

    /// The links to `address` that are open now.
    pub(crate) fn open(&self, address: &Address) -> Vec<Arc<Link>> {
        let server = self.server(address);
        [Use::Work, Use::Upkeep].into_iter().flat_map(|purpose| server.open_link(purpose)).collect()
    }

    pub(crate) fn endings(&self, address: &Address) -> watch::Receiver<()> {
        self.server(address).endings.subscribe()
    }

    pub(crate) fn close_all_but(&self, primaries: &[Address]) {
        let servers = self.servers.lock();
        let others = servers.values().filter(|server| !primaries.contains(&server.address));
        for cell in others.flat_map(|server| &server.cells) {
            cell.state.lock().link.iter().for_each(|link| link.close());
        }
    }

    fn server(&self, address: &Address) -> Arc<ServerLinks> {
        let new = || ServerLinks {
            address: address.clone(),
            dialer: self.dialer.clone(),
            reporter: self.reporter.clone(),
            report_end: self.report_end.clone(),
            endings: watch::Sender::new(()),
            cells: Default::default(),
        };
        let mut servers = self.servers.lock();
        let known = servers.get(address).cloned();
        known.unwrap_or_else(|| servers.entry(address.clone()).or_insert(Arc::new(new())).clone())
    }
}

impl ServerLinks {
    /// The link if it is open, and otherwise how many times it has been dialed.
    fn open_link(&self, purpose: Use) -> Result<Arc<Link>, u64> {
        let state = self.cells[purpose as usize].state.lock();
        state.link.clone().filter(|link| link.is_open()).ok_or(state.tries)
    }

    /// Dials a link. Upkeep falls back on the link for work, so no lock is lost if the server is
    /// slow to give a second connection, or has no room for one.
    async fn connect(self: Arc<Self>, purpose: Use, tries_seen: u64) -> Result<Arc<Link>, Fault> {
        if purpose != Use::Upkeep {
            return self.dial(purpose, tries_seen).await;
        }
        let dialing = tokio::spawn(self.clone().dial(purpose, tries_seen));
        if let Ok(Ok(Ok(link))) = tokio::time::timeout(UPKEEP_PATIENCE, dialing).await {
            return Ok(link);
        }
        match self.open_link(Use::Work) {
            Ok(link) => Ok(link),
            Err(tries_seen) => self.dial(Use::Work, tries_seen).await,
        }
    }

    async fn dial(self: Arc<Self>, purpose: Use, tries_seen: u64) -> Result<Arc<Link>, Fault> {
        let cell = &self.cells[purpose as usize];
        let _dialing = cell.dialing.lock().await;
        let state = cell.state.lock().clone();
        match state {
            DialState { tries, fault: Some(fault), .. } if tries > tries_seen => return Err(fault),
            DialState { link: Some(link), .. } if link.is_open() => return Ok(link),
            _ => {}
        }
        let server = Arc::downgrade(&self);
        let on_end = move |reason| {
            if let Some(server) = server.upgrade() {
                server.note_end(reason);
            }
        };
        let roams = purpose == Use::Work;
        let opening = Link::open(self.dialer.clone(), self.address.clone(), roams, on_end);
        let result = opening.await.map(Arc::new);
        if result.is_ok() && state.link.is_some() {
            let address = self.address.clone();
            self.reporter.report(move || events::reconnect(&address));
        }
        let link = result.clone().ok().or(state.link);
        *cell.state.lock() =
            DialState { link, tries: state.tries + 1, fault: result.clone().err() };
        result
    }

    fn note_end(&self, reason: String) {
        let address = self.address.clone();
        self.reporter.report(move || events::disconnected(&address, &reason));
        let _ = self.report_end.send(self.address.clone());
        self.endings.send_replace(());
    }
}
