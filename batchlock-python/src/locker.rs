//! Makes the crate's locker when it is first used, in each process.

use std::sync::{Arc, Mutex};

use batchlock::{Builder, ErrorKind, Request};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::call::Call;
use crate::exit;
use crate::failure::Failure;
use crate::hold::Hold;
use crate::options::{self, PermitFields, duration};
use crate::output::{Output, StatsFields};
use crate::process::{ProcessLocal, lock};

#[pyclass(frozen, module = "batchlock._native")]
pub struct Locker {
    builder: Builder,
    urls: Vec<String>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: Option<ProcessLocal<Arc<batchlock::Locker>>>,
    is_closed: bool,
}

fn open(builder: Builder, urls: &[String]) -> Result<batchlock::Locker, Failure> {
    Ok(match urls {
        [url] => builder.connect_lazy(url)?,
        _ => builder.connect_quorum_lazy(urls)?,
    })
}

impl State {
    fn running(&self) -> Option<Arc<batchlock::Locker>> {
        self.running.as_ref()?.get().cloned()
    }
}

impl Locker {
    fn in_this_process(&self) -> Result<Arc<batchlock::Locker>, Failure> {
        let mut state = lock(&self.state);
        match state.running() {
            Some(locker) => Ok(locker),
            None if state.is_closed => Err(Failure::Crate(ErrorKind::Closed.into())),
            None => {
                let locker = Arc::new(open(self.builder.clone(), &self.urls)?);
                exit::remember_locker(&locker);
                state.running = Some(ProcessLocal::new(locker.clone()));
                Ok(locker)
            }
        }
    }

    fn call<F: Future<Output = batchlock::Result<Output>> + Send + 'static>(
        &self,
        parent: Option<&Hold>,
        future: impl FnOnce(Arc<batchlock::Locker>) -> F,
    ) -> Result<Call, Failure> {
        Ok(Call::new(parent.and_then(Hold::guard_slot), future(self.in_this_process()?)))
    }
}

/// `options` has the request's own `on_lost`, or else the locker's.
fn hold(request: Request, options: &Bound<'_, PyDict>, parent: Option<&Hold>) -> PyResult<Hold> {
    let on_lost = options.get_item("on_lost")?;
    let ignores_loss = on_lost.map_or(Ok(false), |it| it.eq("finish"))?;
    Ok(Hold::request(
        options::apply(request, options)?,
        parent.and_then(Hold::guard_slot),
        ignores_loss,
    ))
}

/// In each method, `parent` is the innermost block around the caller.
#[pymethods]
impl Locker {
    #[new]
    fn new(urls: Vec<String>, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        let builder = options::configure(batchlock::Locker::builder(), options)?;
        // A locker on a runtime that never runs checks the settings, and starts no thread. So a process
        // that only makes a locker before it forks has no other thread then.
        let idle = tokio::runtime::Builder::new_current_thread().build()?;
        open(builder.clone().runtime(idle.handle().clone()), &urls)?;
        Ok(Self { builder, urls, state: Mutex::default() })
    }

    fn lock(
        &self,
        keys: Vec<PyBackedStr>,
        shared: Vec<PyBackedStr>,
        permits: Vec<PermitFields>,
        options: &Bound<'_, PyDict>,
        parent: Option<&Hold>,
    ) -> PyResult<Hold> {
        let request = self.in_this_process()?.lock(&keys);
        let request = if shared.is_empty() { request } else { request.shared(&shared) };
        let request = permits.into_iter().map(options::permit).fold(request, Request::permits);
        hold(request, options, parent)
    }

    fn lock_any(
        &self,
        keys: Vec<PyBackedStr>,
        at_most: usize,
        options: &Bound<'_, PyDict>,
        parent: Option<&Hold>,
    ) -> PyResult<Hold> {
        hold(self.in_this_process()?.lock_any(&keys, at_most), options, parent)
    }

    fn holders(&self, keys: Vec<String>, parent: Option<&Hold>) -> Result<Call, Failure> {
        self.call(parent, |locker| async move {
            Ok(Output::Holders(locker.holders(keys).await?.iter().map(Into::into).collect()))
        })
    }

    fn force_release(&self, keys: Vec<String>, parent: Option<&Hold>) -> Result<Call, Failure> {
        self.call(
            parent,
            |locker| async move { locker.force_release(keys).await.map(Output::Count) },
        )
    }

    fn try_set(
        &self,
        key: String,
        value: String,
        ttl: f64,
        parent: Option<&Hold>,
    ) -> Result<Call, Failure> {
        self.call(parent, |locker| async move {
            locker.try_set(key, value, duration(ttl)).await.map(Output::Flag)
        })
    }

    fn ping(&self, parent: Option<&Hold>) -> Result<Call, Failure> {
        self.call(parent, |locker| async move { locker.ping().await.map(Output::Nothing) })
    }

    fn stats(&self) -> StatsFields {
        lock(&self.state).running().map(|locker| locker.stats()).unwrap_or_default().into()
    }

    fn close(&self) -> Call {
        let mut state = lock(&self.state);
        state.is_closed = true;
        exit::close(state.running())
    }
}
