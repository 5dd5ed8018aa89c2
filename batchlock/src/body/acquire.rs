//! The caller's side of a request: sends it to the engine, and reports on the wait.
//!
//! Events are emitted here and not by the driver, so that they fall inside the caller's span.

use std::time::Instant;

use futures_channel::mpsc;
use futures_util::StreamExt;

use crate::api::events;
use crate::body::scope;
use crate::engine::{Ask, Id, Input, Notice};
use crate::input::limits;
use crate::{ErrorKind, Guard, Locker, Request, Result};

pub(crate) async fn acquire(Request { locker, batch, terms, .. }: Request) -> Result<Guard> {
    let keys = batch.finish()?;
    limits::check_lease(terms.lease)?;
    limits::check_length("label", &terms.label)?;
    if let Some(max_hold) = terms.max_hold {
        limits::check_span("max_hold", max_hold.min(limits::MAX_SPAN))?;
    }
    let label = terms.label.clone();
    let (notices, mut inbox) = mpsc::unbounded();
    let verbose = events::wants_refusals();
    let (id, ancestors) = (locker.new_id(), scope::enclosing(&locker));
    let mut waiting =
        Waiting { locker: &locker, id, started: locker.0.clock.now(), is_settled: false };
    locker.tell(Input::Ask(Box::new(Ask { id, keys, terms, ancestors, verbose, notices })));
    // Counted once it is sent, so that a request seen to be waiting is ahead of any made later.
    locker.0.stats.lock().waiting += 1;
    let label = &*label;
    let result = loop {
        match inbox.next().await {
            Some(Notice::Refused { attempt, key, holder }) => {
                events::waiting(label, &key, attempt, waiting.waited_ms(), holder);
            }
            Some(Notice::LongWait { key, holder }) => {
                events::long_wait(label, &key, waiting.waited_ms(), holder);
            }
            Some(Notice::Done(result)) => break result,
            None => break Err(ErrorKind::Closed.into()),
        }
    };
    waiting.is_settled = true;
    let grant = result.inspect_err(|error| {
        locker.0.stats.lock().busy += u64::from(error.kind() == ErrorKind::Busy)
    })?;
    let guard = Guard::new(locker.clone(), id, grant);
    guard.check()?;
    events::acquired(label, guard.keys().len(), waiting.waited_ms());
    Ok(guard)
}

/// Withdraws the request if the caller goes away, whether or not it was granted meanwhile.
struct Waiting<'a> {
    locker: &'a Locker,
    id: Id,
    started: Instant,
    is_settled: bool,
}

impl Waiting<'_> {
    fn waited_ms(&self) -> u64 {
        (self.locker.0.clock.now() - self.started).as_millis() as u64
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if !self.is_settled {
            self.locker.tell(Input::End { id: self.id, confirm: None });
        }
        let waited = self.locker.0.clock.now() - self.started;
        let mut stats = self.locker.0.stats.lock();
        stats.waiting -= 1;
        stats.waited = stats.waited.saturating_add(waited);
    }
}
