//! The caller's side of a request: it gives the request to the engine, and reports on the wait.
//!
//! Events are emitted here rather than by the driver, so that they fall inside the caller's span.

use std::pin::Pin;
use std::time::{Duration, Instant};

use super::scope;
use crate::api::guard::Guard;
use crate::api::request::Request;
use crate::driver::{Handle, Progress, SharedEngine};
use crate::manager::{Obstacle, Report};
use crate::protocol::{ErrorKind, Result};
use crate::support::{Function, RequestOutcome, events};

impl IntoFuture for Request {
    type Output = Result<Guard>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + Sync>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(acquire(self))
    }
}

async fn acquire(request: Request) -> Result<Guard> {
    let (function, is_blocking) = (request.function, request.run_options.is_blocking);
    request.locker.reported.start(function);
    let (locker, mut request) = request
        .check()
        .inspect_err(|error| function.count(RequestOutcome::Failed(error.kind())))?;
    request.nesting = scope::nesting(&locker, is_blocking).await;
    let (engine, label) = (&*locker.engine, request.options.label.clone());
    let (started, _counted) = (engine.clock().now(), function.waiting());
    let (handle, mut inbox) = engine.request(request);
    let mut waiting = WaitGuard::new(engine, handle, function, started);
    let result = loop {
        match inbox.receive().await {
            Ok(Progress::Blocked(obstacle, report, next)) => {
                emit(&obstacle, report, &label, waiting.waited_ms());
                inbox = next;
            }
            Ok(Progress::Granted(grant)) => {
                break Ok(Guard::new(locker.clone(), handle, grant, function));
            }
            Err(error) => break Err(error),
        }
    };
    let now = engine.clock().now();
    let outcome = result
        .as_ref()
        .map_or_else(|it| RequestOutcome::Failed(it.kind()), |_| RequestOutcome::Granted);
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

/// Ends the request if the caller goes away, whether or not it was granted meanwhile.
struct WaitGuard<'a> {
    engine: &'a SharedEngine,
    handle: Handle,
    function: Function,
    started: Instant,
    settled: Option<(Instant, RequestOutcome)>,
}

impl<'a> WaitGuard<'a> {
    /// The request is counted only once the engine has it. So a request that the stats show as
    /// waiting is ahead of any that is made later.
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

impl Drop for WaitGuard<'_> {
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
        self.function.count(self.settled.map_or(RequestOutcome::Cancelled, |(_, outcome)| outcome));
    }
}

/// Emits the event that tells a user what the request is waiting for.
fn emit(obstacle: &Obstacle, report: Report, label: &str, waited_ms: u64) {
    let (key, holder) = (&*obstacle.key, obstacle.holder.as_ref());
    match report {
        Report::Refused { attempt } => events::waiting(label, key, holder, attempt, waited_ms),
        Report::LongWait => events::long_wait(
            label,
            key,
            holder,
            obstacle.holding.as_deref(),
            obstacle.hint(),
            waited_ms,
        ),
        Report::Deadlock => events::deadlock(label, key, obstacle.cycle.as_deref(), waited_ms),
    }
}
