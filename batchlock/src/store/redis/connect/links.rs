//! One link to each server in use, opened on demand.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::dial::Dialer;
use super::link::Link;
use super::url::Address;
use crate::api::reporter::Reporter;
use crate::store::{Fault, Signal, Signals};

pub(crate) struct Links {
    pub(crate) dialer: Arc<Dialer>,
    servers: Mutex<HashMap<Address, Arc<Server>>>,
    signals: Signals,
    pub(crate) reporter: Reporter,
    /// Changes whenever a link ends.
    pub(crate) endings: watch::Sender<()>,
}

#[derive(Default)]
struct Server {
    state: Mutex<State>,
    /// Held while dialing, so that all who need the link share one try.
    dialing: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
struct State {
    link: Option<Arc<Link>>,
    tries: u64,
    fault: Option<Fault>,
}

impl Links {
    pub(crate) fn new(dialer: Dialer, signals: Signals, reporter: Reporter) -> Self {
        Self {
            dialer: Arc::new(dialer),
            servers: Mutex::default(),
            signals,
            reporter,
            endings: watch::Sender::new(()),
        }
    }

    pub(crate) async fn get(&self, address: &Address) -> Result<Arc<Link>, Fault> {
        let server = self.servers.lock().entry(address.clone()).or_default().clone();
        let before = server.state.lock().clone();
        match before.link.filter(|link| link.is_open()) {
            Some(link) => Ok(link),
            // Boxed to keep every call's future small.
            None => Box::pin(self.dial(address, &server, before.tries)).await,
        }
    }

    async fn dial(
        &self,
        address: &Address,
        server: &Server,
        tries_seen: u64,
    ) -> Result<Arc<Link>, Fault> {
        let _dialing = server.dialing.lock().await;
        let state = server.state.lock().clone();
        match state {
            State { tries, fault: Some(fault), .. } if tries > tries_seen => return Err(fault),
            State { link: Some(link), .. } if link.is_open() => return Ok(link),
            _ => {}
        }
        let (signals, endings, name) =
            (self.signals.clone(), self.endings.clone(), address.to_string());
        let reporter = self.reporter.clone();
        let on_end = move |reason: &str| {
            let reason = reason.to_owned();
            reporter.report(move || crate::api::events::disconnected(&name, &reason));
            let _ = signals.send(Signal::Disconnected);
            endings.send_replace(());
        };
        let result = Link::open(self.dialer.clone(), address.clone(), on_end).await.map(Arc::new);
        if result.is_ok() && state.link.is_some() {
            let address = address.clone();
            self.reporter.report(move || crate::api::events::reconnect(&address));
        }
        let link = result.clone().ok().or(state.link);
        *server.state.lock() = State { link, tries: state.tries + 1, fault: result.clone().err() };
        result
    }

    pub(crate) fn close_all_but(&self, primaries: &[Address]) {
        for (_, server) in
            self.servers.lock().iter().filter(|(address, _)| !primaries.contains(address))
        {
            server.state.lock().link.iter().for_each(|link| link.close());
        }
    }
}
