//! Receives wake-ups, on connections that are opened when the locker first has to wait.
//!
//! A cluster passes each message to all its nodes, but Redis's links between nodes can hold it
//! back for 40 ms or more. So the locker listens to every primary, and heeds only the key's own.

use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use redis::aio::PubSubStream;

use super::Redis;
use super::connect::url::Address;
use crate::input::keys::Key;
use crate::store::{Rank, Signal, slot_of};

/// Also the pace of asking again for channel rights that were denied.
const RESUBSCRIBE_PAUSE: Duration = Duration::from_millis(500);

impl Redis {
    pub(super) async fn listen(&self) {
        let channels = [&*self.scripts.names.channel(&self.scripts.identity.id)];
        loop {
            self.someone_waits.notified().await;
            let mut endings = self.links.endings.subscribe();
            let primaries = self.topology.primaries();
            let subscribe = |address| self.links.dialer.subscribe(address, &channels);
            if let Ok(subscriptions) = try_join_all(primaries.iter().map(subscribe)).await {
                let _ = self.signals.send(Signal::Listening(true));
                tokio::select! {
                    () = self.pass_on_wakes(&primaries, subscriptions) => {}
                    // Whatever silenced or replaced a link has probably done the same to these.
                    _ = endings.changed() => {}
                }
                let _ = self.signals.send(Signal::Listening(false));
            }
            tokio::time::sleep(RESUBSCRIBE_PAUSE).await;
        }
    }

    /// Returns when a subscription ends, or a key turns out to have a new primary.
    async fn pass_on_wakes(&self, primaries: &[Address], subscriptions: Vec<PubSubStream>) {
        let mut messages =
            stream::select_all(subscriptions.into_iter().enumerate().map(|(node, messages)| {
                messages.map(move |message| Some((node, message))).chain(stream::iter([None]))
            }));
        while let Some(Some((node, message))) = messages.next().await {
            let Some((key, rank)) = self.read_wake(message.get_payload_bytes()) else { continue };
            let owner = self.topology.route(&|| slot_of(&self.scripts.names.prefix, &key));
            if owner == primaries[node] {
                let _ = self.signals.send(Signal::Wake(key, rank));
            } else if !primaries.contains(&owner) {
                return;
            }
        }
    }

    fn read_wake(&self, payload: &[u8]) -> Option<(Key, Rank)> {
        let (rank, name) = str::from_utf8(payload).ok()?.split_once(' ')?;
        Some((self.scripts.names.key(name.as_bytes())?, Rank(rank.parse().ok()?)))
    }
}
