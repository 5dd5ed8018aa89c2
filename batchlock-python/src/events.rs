//! Collects the crate's `tracing` events for Python's `logging`.
//!
//! An event that arises on a Python thread stays there, so that it is logged in its caller's context.
//! The others go through a pipe.

use std::cell::RefCell;
use std::fmt::Debug;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Level, Metadata, Subscriber, span};

use crate::failure::{Failure, INHERITED};
use crate::pipe::Pipe;
use crate::process::ProcessLocal;

/// While so many events are unread, the crate's thread for events waits. The crate then drops any
/// that it has no room for, and reports how many.
const MOST_UNREAD: usize = 1000;
const PAUSE_WHEN_FULL: Duration = Duration::from_millis(10);

/// It has no mutex, because the crate's thread could have that locked at a `fork`.
static PIPE: ArcSwapOption<ProcessLocal<Pipe<Event>>> = ArcSwapOption::const_empty();
static WANTS_DEBUG: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// It is `None` on Rust's threads.
    static OWN_EVENTS: RefCell<Option<Vec<Event>>> = const { RefCell::new(None) };
}

/// A level's name, and the fields, which include the `message`.
type Event = (&'static str, Vec<(&'static str, Value)>);

#[derive(IntoPyObject)]
pub enum Value {
    Number(u64),
    Text(String),
}

#[pyclass(frozen, module = "batchlock._native")]
pub struct EventPipe(Arc<ProcessLocal<Pipe<Event>>>);

struct Collector;

struct Fields(Vec<(&'static str, Value)>);

/// The subscriber is this module's own, since no other library shares its copy of `tracing`.
pub fn subscribe() {
    let _already_set = tracing::subscriber::set_global_default(Collector);
}

pub fn mark_python_thread() {
    OWN_EVENTS.with_borrow_mut(|events| _ = events.get_or_insert_default());
}

pub fn has_own_events() -> bool {
    OWN_EVENTS.with_borrow(|events| events.as_ref().is_some_and(|it| !it.is_empty()))
}

#[pyfunction]
pub fn take_own_events() -> Vec<Event> {
    OWN_EVENTS.with_borrow_mut(|events| events.replace(Vec::new())).unwrap_or_default()
}

/// Sets whether debug events are wanted. If this process has no pipe yet, returns a new one, which the
/// caller must read from now on.
#[pyfunction]
pub fn open_event_pipe(wants_debug: bool) -> std::io::Result<Option<EventPipe>> {
    WANTS_DEBUG.store(wants_debug, Ordering::Relaxed);
    if PIPE.load().as_ref().is_some_and(|pipe| pipe.get().is_some()) {
        return Ok(None);
    }
    let pipe = Arc::new(ProcessLocal::new(Pipe::new()?));
    PIPE.store(Some(pipe.clone()));
    Ok(Some(EventPipe(pipe)))
}

#[pymethods]
impl EventPipe {
    #[getter]
    fn is_inherited(&self) -> bool {
        self.0.get().is_none()
    }

    fn fileno(&self) -> Result<RawFd, Failure> {
        Ok(self.0.get().ok_or(INHERITED)?.fileno())
    }

    fn take(&self) -> Vec<Event> {
        self.0.get().map(Pipe::take).unwrap_or_default()
    }
}

fn send_through_the_pipe(event: Event) {
    let current = PIPE.load_full();
    let Some(pipe) = current.as_deref().and_then(ProcessLocal::get) else { return };
    while pipe.len() >= MOST_UNREAD {
        std::thread::sleep(PAUSE_WHEN_FULL);
    }
    pipe.send(event);
}

impl Subscriber for Collector {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let lowest = if WANTS_DEBUG.load(Ordering::Relaxed) { Level::DEBUG } else { Level::INFO };
        *metadata.level() <= lowest && metadata.target() == "batchlock"
    }

    fn event(&self, event: &tracing::Event<'_>) {
        let mut fields = Fields(Vec::new());
        event.record(&mut fields);
        let event = (event.metadata().level().as_str(), fields.0);
        OWN_EVENTS.with_borrow_mut(|own| match own {
            Some(events) => events.push(event),
            None => send_through_the_pipe(event),
        });
    }

    // The crate makes no spans.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

impl tracing::field::Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.push((field.name(), Value::Number(value)));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.push((field.name(), Value::Text(value.into())));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
