//! Every metric. Their names and labels are part of the API, and `docs/monitoring.md` lists them.
//!
//! Without the `metrics` feature, all of this compiles to nothing.

#![cfg_attr(not(feature = "metrics"), expect(unused_variables, dead_code))]

use std::time::Duration;

use crate::protocol::ErrorKind;

const WAIT: &str = "batchlock_wait_seconds";
const HOLD: &str = "batchlock_hold_seconds";
const REQUESTS: &str = "batchlock_requests_total";
const HELD: &str = "batchlock_held";
const WAITING: &str = "batchlock_waiting";

/// The path of the annotated function that made a request. It is a safe metric label, because a
/// program has only so many functions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function(pub(crate) &'static str);

#[derive(Clone, Copy)]
pub(crate) enum RequestOutcome {
    Granted,
    Failed(ErrorKind),
    Cancelled,
}

/// Adds one to a gauge until it is dropped. It holds on to that gauge, in case the recorder
/// changes.
pub(crate) struct Counted(#[cfg(feature = "metrics")] metrics::Gauge);

/// The functions for which a locker has already created its series.
#[derive(Default)]
pub(crate) struct Reported(
    #[cfg(feature = "metrics")] parking_lot::Mutex<foldhash::HashSet<&'static str>>,
);

impl Reported {
    /// Creates each outcome's counter at 0. Otherwise an alert on a counter's increase would miss
    /// the first one.
    pub(crate) fn start(&self, function: Function) {
        #[cfg(feature = "metrics")]
        if self.0.lock().insert(function.0) {
            RequestOutcome::ALL.into_iter().for_each(|outcome| function.add(outcome, 0));
        }
    }
}

pub(crate) fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::Unit::Seconds;
        metrics::describe_histogram!(WAIT, Seconds, "How long requests waited for their keys");
        metrics::describe_histogram!(HOLD, Seconds, "How long requests held their keys");
        metrics::describe_counter!(REQUESTS, "Requests, by how their wait ended, and lost locks");
        metrics::describe_gauge!(HELD, "Requests that hold their keys now");
        metrics::describe_gauge!(WAITING, "Requests that wait for their keys now");
    }
}

impl Function {
    /// For a request that was made without the attribute.
    pub(crate) const NONE: Self = Self("none");

    pub(crate) fn waiting(self) -> Counted {
        self.counted(WAITING)
    }

    pub(crate) fn holding(self) -> Counted {
        self.counted(HELD)
    }

    pub(crate) fn waited(self, time: Duration) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(WAIT, "function" => self.0).record(time);
    }

    pub(crate) fn held(self, time: Duration) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(HOLD, "function" => self.0).record(time);
    }

    pub(crate) fn count(self, outcome: RequestOutcome) {
        self.add(outcome, 1);
    }

    fn add(self, outcome: RequestOutcome, count: u64) {
        #[cfg(feature = "metrics")]
        metrics::counter!(REQUESTS, "function" => self.0, "outcome" => outcome.name())
            .increment(count);
    }

    fn counted(self, name: &'static str) -> Counted {
        #[cfg(feature = "metrics")]
        let gauge = metrics::gauge!(name, "function" => self.0);
        #[cfg(feature = "metrics")]
        gauge.increment(1);
        Counted(
            #[cfg(feature = "metrics")]
            gauge,
        )
    }
}

impl RequestOutcome {
    /// Every outcome that can occur. A request always has a locker, so `NotConfigured` cannot.
    const ALL: [Self; 8] = [
        Self::Granted,
        Self::Cancelled,
        Self::Failed(ErrorKind::Busy),
        Self::Failed(ErrorKind::Lost),
        Self::Failed(ErrorKind::Unavailable),
        Self::Failed(ErrorKind::Rejected),
        Self::Failed(ErrorKind::InvalidInput),
        Self::Failed(ErrorKind::Closed),
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Granted => "granted",
            Self::Cancelled => "cancelled",
            Self::Failed(ErrorKind::Busy) => "busy",
            Self::Failed(ErrorKind::Lost) => "lost",
            Self::Failed(ErrorKind::Unavailable) => "unavailable",
            Self::Failed(ErrorKind::Rejected) => "rejected",
            Self::Failed(ErrorKind::InvalidInput) => "invalid_input",
            Self::Failed(ErrorKind::NotConfigured) => "not_configured",
            Self::Failed(ErrorKind::Closed) => "closed",
        }
    }
}

#[cfg(feature = "metrics")]
impl Drop for Counted {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
