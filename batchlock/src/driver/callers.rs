//! Knows which caller is to hear each of the engine's outputs.
//!
//! A waker is a user's code, so nothing is sent while the mutex is held. Each output becomes a
//! [`Delivery`], which is made after unlocking.

use std::sync::Arc;
use std::task::Waker;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::grant::Grant;
use super::inbox::{Inbox, Sender};
use super::stats::SharedStats;
use crate::manager::{Obstacle, Output, Report};
use crate::protocol::{Error, Issuer, Label, RequestId, Result};
use crate::replication::Survey;
use crate::support::{Reporter, events};

/// What a waiting caller hears.
pub(crate) enum Progress {
    Granted(Arc<Grant>),
    /// Each message brings the inbox for the next, so that messages stay in order whichever thread
    /// sends them.
    Blocked(Box<Obstacle>, Report, Inbox<Progress>),
}

/// The callers that wait for the engine. Dropping this fails every request with `Closed`, and loses
/// every hold.
#[derive(Default)]
pub(super) struct Callers {
    pub(super) waiting: HashMap<RequestId, Sender<Progress>>,
    pub(super) holding: HashMap<RequestId, Arc<Grant>>,
    pub(super) releasing: HashMap<RequestId, Sender<Option<Issuer>>>,
    pub(super) verifying: HashMap<RequestId, Sender<()>>,
    pub(super) admin: HashMap<RequestId, Sender<Survey>>,
    pub(super) closing: Vec<Sender<()>>,
}

pub(super) type Deliveries = SmallVec<[Delivery; 2]>;

pub(super) enum Delivery {
    Progress(Sender<Progress>, Result<Progress>),
    /// The caller has gone. Its sender is dropped outside the mutex, because that may drop its
    /// waker.
    Dismiss(Sender<Progress>),
    Done(Sender<()>, Result<()>),
    Released(Sender<Option<Issuer>>, Result<Option<Issuer>>),
    Admin(Sender<Survey>, Result<Survey>),
    Lost(Option<Arc<Grant>>, Label, Error),
    ReleaseFailed(Label, Error),
    SlowClose(Vec<Label>),
    Wake(Waker),
}

impl Callers {
    /// Turns an output into a delivery. A lost grant and the stats are updated here, under the
    /// mutex, so that nobody can see an effect of a loss before the loss itself. A failure, a loss
    /// or a release may come after its caller has gone.
    pub(super) fn route(
        &mut self,
        id: RequestId,
        output: Output,
        stats: &SharedStats,
    ) -> Option<Delivery> {
        Some(match output {
            Output::Blocked { obstacle, report } => {
                let (next, inbox) = Inbox::new();
                let sender = std::mem::replace(self.waiting.get_mut(&id).expect(LISTENING), next);
                let blocked = Progress::Blocked(obstacle, report, inbox.yielding(false));
                Delivery::Progress(sender, Ok(blocked))
            }
            Output::Granted { keys, modes, fences, safe_until } => {
                let sender = self.waiting.remove(&id).expect(LISTENING);
                let grant = Arc::new(Grant::new(keys, modes, fences, safe_until));
                self.holding.insert(id, grant.clone());
                Delivery::Progress(sender, Ok(Progress::Granted(grant)))
            }
            Output::Failed(error) => Delivery::Progress(self.waiting.remove(&id)?, Err(error)),
            Output::Extended { safe_until } => {
                self.holding.get(&id).expect(LISTENING).extend(safe_until);
                return None;
            }
            Output::Refenced { key, fence } => {
                self.holding.get(&id).expect(LISTENING).set_fence(&key, fence);
                return None;
            }
            Output::Lost { label, error } => {
                stats.lock().lost += 1;
                let grant = self.holding.get(&id);
                if let Some(grant) = grant {
                    grant.lose(error.clone());
                }
                Delivery::Lost(grant.cloned(), label, error)
            }
            Output::Released(result) => Delivery::Released(self.releasing.remove(&id)?, result),
            Output::Verified => {
                Delivery::Done(self.verifying.remove(&id).expect(LISTENING), Ok(()))
            }
            Output::ReleaseFailed { label, error } => Delivery::ReleaseFailed(label, error),
            Output::SlowClose(labels) => Delivery::SlowClose(labels),
            Output::AdminDone(result) => {
                Delivery::Admin(self.admin.remove(&id).expect(LISTENING), result)
            }
        })
    }
}

const LISTENING: &str = "a caller is forgotten only as its request is ended";

impl Drop for Callers {
    /// Nothing is renewed once the engine has gone, so every holder must be told.
    fn drop(&mut self) {
        let cause = "is no longer renewed, because the locker's runtime stopped";
        self.holding.values().for_each(|grant| grant.lose(Error::lost_batch(&grant.keys, cause)));
        self.holding.values().for_each(|grant| grant.wake_watchers());
    }
}

impl Delivery {
    pub(super) fn make(self, reporter: &Reporter) {
        match self {
            Self::Progress(sender, result) => drop(sender.send(result)),
            Self::Dismiss(sender) => drop(sender),
            Self::Done(sender, result) => drop(sender.send(result)),
            Self::Released(sender, result) => drop(sender.send(result)),
            Self::Admin(sender, result) => drop(sender.send(result)),
            Self::Lost(grant, label, error) => {
                if let Some(grant) = grant {
                    grant.wake_watchers();
                }
                reporter.report(move || events::lost(&label, &error));
            }
            Self::ReleaseFailed(label, error) => {
                reporter.report(move || events::release_failed(&label, &error));
            }
            Self::SlowClose(labels) => reporter.report(move || events::slow_close(&labels)),
            Self::Wake(waker) => waker.wake(),
        }
    }
}
