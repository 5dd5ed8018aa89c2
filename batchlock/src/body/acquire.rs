//! The caller's side of a request: gives it to the engine, and reports on the wait.
//!
//! Events are emitted here and not by the driver, so that they fall inside the caller's span.

use std::time::{Duration, Instant};

use super::{executor, scope};
use crate::api::events;
use crate::api::metrics::{Function, Outcome};
use crate::driver::{Handle, Progress, SharedEngine};
use crate::engine::{self, Nesting};
use crate::input::{limits, quorum};
use crate::{ErrorKind, Guard, Locker, Request, Result};

pub(crate) async fn acquire(request: Request) -> Result<Guard> {
    let (function, is_blocking) = (request.function, request.manner.is_blocking);
    request.locker.0.reported.start(function);
    let (locker, mut request) =
        prepare(request).inspect_err(|error| function.count(Outcome::Failed(error.kind())))?;
    request.nesting = scope::nesting(&locker, is_blocking).await;
    let (engine, label) = (locker.engine(), request.options.label.clone());
    let (started, _counted) = (engine.clock().now(), function.waiting());
    let (handle, mut inbox) = engine.request(request);
    let mut waiting = Waiting::new(engine, handle, function, started);
    let result = loop {
        match inbox.receive().await {
            Ok(Progress::Blocked(obstacle, report, next)) => {
                events::blocked(&label, &obstacle, report, waiting.waited_ms());
                inbox = next;
            }
            Ok(Progress::Granted(grant)) => {
                break Ok(Guard::new(locker.clone(), handle, grant, function));
            }
            Err(error) => break Err(error),
        }
    };
    let now = engine.clock().now();
    let outcome =
        result.as_ref().map_or_else(|it| Outcome::Failed(it.kind()), |_| Outcome::Granted);
    waiting.settled = Some((now, outcome));
    if let Err(error) = &result
        && error.kind() == ErrorKind::Busy
    {
        engine.stats().lock().busy += 1;
        events::busy(&label, error, waiting.waited_ms());
    }
    let mut guard = result?;
    let still_held = guard.grant().check(now);
    if still_held.is_ok() {
        events::acquired(&label, guard.keys().len(), waiting.waited_ms());
    }
    guard.start_timing(label, function);
    still_held.map(|()| guard)
}

/// Checks a request. Its nesting is yet to be found.
fn prepare(request: Request) -> Result<(Locker, engine::Request)> {
    let Request { locker, wish, mut options, own_keep, manner, .. } = request;
    let (keys, ways, goal) = wish.finish()?;
    limits::check_lease(options.lease)?;
    limits::check_length("label", &options.label)?;
    own_keep.map_or(Ok(()), |keep| limits::check_keep(keep, options.lease))?;
    options.keep = own_keep.unwrap_or(options.keep).min(limits::most_keep(options.lease));
    quorum::check_request(locker.0.defaults.quorum, &ways, &goal, &options)?;
    if let Some(max_hold) = options.max_hold {
        limits::check_span("max_hold", max_hold.min(limits::MAX_SPAN))?;
        options.keep = Duration::ZERO;
    }
    if manner.is_blocking {
        locker.engine().check_blocking()?;
    }
    let (nesting, caller) = (Nesting::default(), executor::caller(manner));
    let is_verbose = events::wants_refusals();
    Ok((locker, engine::Request { keys, ways, goal, options, nesting, caller, is_verbose }))
}

/// Ends the request if the caller goes away, whether or not it was granted meanwhile.
struct Waiting<'a> {
    engine: &'a SharedEngine,
    handle: Handle,
    function: Function,
    started: Instant,
    settled: Option<(Instant, Outcome)>,
}

impl<'a> Waiting<'a> {
    /// Counted once the engine has it, so a request seen to be waiting is ahead of any made later.
    fn new(engine: &'a SharedEngine, handle: Handle, function: Function, started: Instant) -> Self {
        engine.stats().lock().waiting += 1;
        Self { engine, handle, function, started, settled: None }
    }

    fn waited_ms(&self) -> u64 {
        self.waited().as_millis() as u64
    }

    fn waited(&self) -> Duration {
        self.settled.map_or_else(|| self.engine.clock().now(), |(at, _)| at) - self.started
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
        drop(stats);
        self.function.waited(waited);
        self.function.count(self.settled.map_or(Outcome::Cancelled, |(_, outcome)| outcome));
    }
}
