//! The caller's side of a request: gives it to the engine, and reports on the wait.
//!
//! Events are emitted here and not by the driver, so that they fall inside the caller's span.

use std::time::{Duration, Instant};

use super::scope;
use crate::api::events;
use crate::driver::{Handle, Progress, SharedEngine};
use crate::engine::{self, Report};
use crate::input::limits;
use crate::{ErrorKind, Guard, Request, Result};

pub(crate) async fn acquire(request: Request) -> Result<Guard> {
    let Request { locker, wish, mut options, own_keep, .. } = request;
    let (keys, ways, goal) = wish.finish()?;
    limits::check_lease(options.lease)?;
    limits::check_length("label", &options.label)?;
    own_keep.map_or(Ok(()), |keep| limits::check_keep(keep, options.lease))?;
    options.keep = own_keep.unwrap_or(options.keep).min(limits::most_keep(options.lease));
    if let Some(max_hold) = options.max_hold {
        limits::check_span("max_hold", max_hold.min(limits::MAX_SPAN))?;
        options.keep = Duration::ZERO;
    }
    let (engine, label) = (locker.engine(), &*options.label.clone());
    let (ancestors, is_verbose) = (scope::enclosing(&locker), events::wants_refusals());
    let started = engine.clock().now();
    let (handle, mut inbox) =
        engine.request(engine::Request { keys, ways, goal, options, ancestors, is_verbose });
    let mut waiting = Waiting::new(engine, handle, started);
    let result = loop {
        match inbox.receive().await {
            Ok(Progress::Blocked(blocked, next)) => {
                let (key, holder, waited_ms) = (&blocked.key, blocked.holder, waiting.waited_ms());
                match blocked.report {
                    Report::Refused { attempt } => {
                        events::waiting(label, key, attempt, waited_ms, holder);
                    }
                    Report::LongWait => events::long_wait(label, key, waited_ms, holder),
                }
                inbox = next;
            }
            Ok(Progress::Granted(grant)) => break Ok(grant),
            Err(error) => break Err(error),
        }
    };
    let now = engine.clock().now();
    waiting.settled = Some(now);
    let grant = result.inspect_err(|error| {
        engine.stats().lock().busy += u64::from(error.kind() == ErrorKind::Busy);
    })?;
    let guard = Guard::new(locker.clone(), handle, grant);
    guard.grant().check(now)?;
    events::acquired(label, guard.keys().len(), waiting.waited_ms());
    Ok(guard)
}

/// Ends the request if the caller goes away, whether or not it was granted meanwhile.
struct Waiting<'a> {
    engine: &'a SharedEngine,
    handle: Handle,
    started: Instant,
    settled: Option<Instant>,
}

impl<'a> Waiting<'a> {
    /// Counted once the engine has it, so a request seen to be waiting is ahead of any made later.
    fn new(engine: &'a SharedEngine, handle: Handle, started: Instant) -> Self {
        engine.stats().lock().waiting += 1;
        Self { engine, handle, started, settled: None }
    }

    fn waited_ms(&self) -> u64 {
        self.waited().as_millis() as u64
    }

    fn waited(&self) -> Duration {
        self.settled.unwrap_or_else(|| self.engine.clock().now()) - self.started
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.settled.is_none() {
            self.engine.cancel(self.handle);
        }
        let waited = self.waited();
        let mut stats = self.engine.stats().lock();
        stats.waiting -= 1;
        stats.waited = stats.waited.saturating_add(waited);
    }
}
