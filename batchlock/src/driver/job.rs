//! A caller's request to the stores that is not ordered with the operations on keys.

use std::time::Instant;

use super::inbox::Sender;
use super::stores::Stores;
use crate::protocol::{Diagnosis, Key};

pub(super) enum Job {
    Reach(Sender<()>),
    WaitOutGrace(Sender<()>),
    Diagnose(Sender<Diagnosis>),
    Scan { prefix: String, limit: usize, sender: Sender<Vec<Key>> },
}

impl Job {
    pub(super) async fn run(self, stores: &Stores, now: Instant) {
        match self {
            Self::Reach(sender) => drop(sender.send(stores.reach().await)),
            Self::WaitOutGrace(sender) => {
                stores.wait_out_grace().await;
                drop(sender.send(Ok(())));
            }
            Self::Diagnose(sender) => drop(sender.send(stores.diagnose().await)),
            Self::Scan { prefix, limit, sender } => {
                drop(sender.send(stores.scan(&prefix, limit, now).await))
            }
        }
    }
}
