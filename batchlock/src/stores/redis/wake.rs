//! Receives wake-ups and probes, on connections that are opened when the locker first has to wait.
//!
//! A cluster passes each message to all its nodes, but a link between nodes can delay it by 40 ms
//! or more, because Redis leaves Nagle's algorithm on there. So the locker listens to every
//! primary, and accepts a wake-up only from the key's own.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use redis::Value;
use tokio::sync::watch;

use super::client::Redis;
use super::connect::address::Address;
use super::script::Scripts;
use super::topology::interface::Topology;
use crate::protocol::{Key, ServerId, Signal, SignalSender, slot_of};

/// This is also how often a denied subscription is tried again.
const RESUBSCRIBE_PAUSE: Duration = Duration::from_millis(500);

/// Passes one primary's wake-ups on to the engine.
struct Listener {
    address: Address,
    scripts: Scripts,
    topology: Arc<dyn Topology>,
    primaries: watch::Receiver<Vec<(ServerId, Address)>>,
    signals: SignalSender,
}

impl Redis {
    pub(super) async fn listen(&self) {
        let mut changes = self.primaries.subscribe();
        let _ = self.has_waited.subscribe().wait_for(|has_waited| *has_waited).await;
        loop {
            let primaries = changes.borrow_and_update().clone();
            let listeners = primaries.iter().map(|(id, address)| self.listen_to(*id, address));
            let _ = tokio::select! {
                changed = changes.changed() => changed,
                _ = join_all(listeners), if !primaries.is_empty() => unreachable!("they never end"),
            };
            primaries.iter().for_each(|(id, _)| self.signals.send(Signal::Listening(*id, false)));
        }
    }

    /// Listens to one primary. If it is down, only the waiters for its keys have to poll.
    async fn listen_to(&self, id: ServerId, address: &Address) {
        let (channel, dialer) =
            (self.scripts.names.channel(&self.scripts.identity.id), &self.links.dialer);
        let mut waits = self.has_waited.subscribe();
        loop {
            let mut endings = self.links.endings(address);
            if let Ok(messages) = dialer.listen(address, &channel).await {
                self.signals.send(Signal::Listening(id, true));
                let listening = self.listener(address).pass_on(messages);
                tokio::select! {
                    () = dialer.roaming.spawn(dialer.roaming.with_its_socket(listening)) => {}
                    // Whatever ended a link to this server has probably ended the subscription too.
                    _ = endings.changed() => {}
                }
                self.signals.send(Signal::Listening(id, false));
            }
            tokio::time::sleep(RESUBSCRIBE_PAUSE).await;
            let _ = waits.changed().await;
        }
    }

    fn listener(&self, address: &Address) -> Listener {
        Listener {
            address: address.clone(),
            scripts: Scripts::new(&self.scripts.names.prefix, self.scripts.identity.clone()),
            topology: self.topology.clone(),
            primaries: self.primaries.subscribe(),
            signals: self.signals.clone(),
        }
    }
}

impl Listener {
    async fn pass_on(self, mut messages: BoxStream<'static, Value>) {
        while let Some(message) = messages.next().await {
            if let Some((_, signal)) = self.read(&message).filter(|it| self.is_from_owner(&it.0)) {
                self.signals.send(signal);
            }
        }
    }

    fn read(&self, message: &Value) -> Option<(Key, Signal)> {
        let [_, _, Value::BulkString(payload)] = message.as_sequence()? else { return None };
        self.scripts.decode_message(payload)
    }

    /// Whether this primary has the key, or else the key's primary has no listener.
    fn is_from_owner(&self, key: &Key) -> bool {
        let owner = self.topology.route(&|| slot_of(&self.scripts.names.prefix, key));
        owner == self.address || self.primaries.borrow().iter().all(|(_, other)| *other != owner)
    }
}
