//! Receives wake-ups, on connections that are opened when the locker first has to wait.
//!
//! A cluster passes each message to all its nodes, but a link between nodes can delay it by 40 ms
//! or more, because Redis leaves Nagle's algorithm on there. So the locker listens to every
//! primary, and accepts a wake-up only from the key's own.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use redis::aio::PubSubStream;

use super::client::Redis;
use super::connect::address::Address;
use crate::protocol::{Key, Priority, ServerId, Signal, slot_of};

/// This is also how often a denied subscription is tried again.
const RESUBSCRIBE_PAUSE: Duration = Duration::from_millis(500);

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
        let channels = [&*self.scripts.names.channel(&self.scripts.identity.id)];
        let mut waits = self.has_waited.subscribe();
        loop {
            let mut endings = self.links.endings(address);
            if let Ok(pubsub) = self.links.dialer.subscribe(address, &channels).await {
                self.signals.send(Signal::Listening(id, true));
                tokio::select! {
                    () = self.pass_on_wakes(address, pubsub.into_on_message()) => {}
                    // Whatever ended a link to this server has probably ended the subscription too.
                    _ = endings.changed() => {}
                }
                self.signals.send(Signal::Listening(id, false));
            }
            tokio::time::sleep(RESUBSCRIBE_PAUSE).await;
            let _ = waits.changed().await;
        }
    }

    async fn pass_on_wakes(&self, address: &Address, mut messages: PubSubStream) {
        while let Some(message) = messages.next().await {
            let Some((key, priority)) = self.read_wake(message.get_payload_bytes()) else {
                continue;
            };
            let owner = self.topology.route(&|| slot_of(&self.scripts.names.prefix, &key));
            if owner == *address || self.id_of(&owner).is_none() {
                self.signals.send(Signal::Wake(key, priority));
            }
        }
    }

    fn read_wake(&self, payload: &[u8]) -> Option<(Key, Priority)> {
        let (priority, name) = str::from_utf8(payload).ok()?.split_once(' ')?;
        Some((self.scripts.names.key(name.as_bytes())?, Priority(priority.parse().ok()?)))
    }
}
