//! Receives wake-ups, on one connection that is opened when the locker first has to wait.

use std::time::Duration;

use futures_util::StreamExt;

use super::Redis;
use crate::store::{Event, Rank};

/// Also the pace of asking again for channel rights that were denied.
const RESUBSCRIBE_PAUSE: Duration = Duration::from_millis(500);

impl Redis {
    pub(super) async fn listen(&self) {
        let channel = self.script.names.channel(&self.script.identity.id);
        loop {
            self.someone_waits.notified().await;
            let mut endings = self.links.endings.subscribe();
            // A cluster passes each message to all its nodes, so any one will do.
            let Some(address) = fastrand::choice(self.topology.primaries()) else { continue };
            if let Ok(messages) = self.links.dialer.subscribe(&address, &[&channel]).await {
                let _ = self.events.send(Event::Listening(true));
                // Whatever silenced or replaced a link has probably done the same to this one.
                let mut messages = std::pin::pin!(messages.take_until(endings.changed()));
                while let Some(message) = messages.next().await {
                    if let Some(wake) = self.read_wake(message.get_payload_bytes()) {
                        let _ = self.events.send(wake);
                    }
                }
                let _ = self.events.send(Event::Listening(false));
            }
            tokio::time::sleep(RESUBSCRIBE_PAUSE).await;
        }
    }

    fn read_wake(&self, payload: &[u8]) -> Option<Event> {
        let (rank, name) = str::from_utf8(payload).ok()?.split_once(' ')?;
        Some(Event::Wake(self.script.names.key(name.as_bytes())?, Rank(rank.parse().ok()?)))
    }
}
