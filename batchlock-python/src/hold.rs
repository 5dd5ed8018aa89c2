//! One block's keys, from its request to its release.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use batchlock::{Error, ErrorKind, Guard, Held, Request};
use futures_util::FutureExt;
use futures_util::future::join_all;
use pyo3::prelude::*;

use crate::call::{Call, GuardSlot};
use crate::exit;
use crate::failure::{Failure, INHERITED};
use crate::options::duration;
use crate::output::Output;
use crate::process::{ProcessLocal, lock};

const NOT_HELD: Failure = Failure::Own(
    ErrorKind::Lost,
    "the lock was lost: its block has ended, or its keys were detached or split",
);
const LOST_BEFORE_ENTRY: Failure = Failure::Own(
    ErrorKind::Lost,
    "the lock was lost before its block began; a part from split() is lost when its batch's block ends",
);

#[pyclass(frozen, module = "batchlock._native")]
#[derive(Clone)]
pub struct Hold(pub Arc<HoldState>);

pub struct HoldState {
    /// Whether it has `on_lost="finish"`.
    ignores_loss: bool,
    /// A forked child may read its keys and fences, since they are behind no mutex.
    held: Arc<OnceLock<Held>>,
    is_entered: AtomicBool,
    owned: ProcessLocal<Owned>,
}

struct Owned {
    guard: GuardSlot,
    /// The call that waits for the grant, and then the one that waits for a loss.
    call: Mutex<Call>,
    /// What it has been split into. A part that no block has entered ends with the whole.
    parts: Mutex<Vec<Hold>>,
}

impl Hold {
    pub fn request(request: Request, parent: Option<GuardSlot>, ignores_loss: bool) -> Self {
        let (slot, held) = (GuardSlot::default(), Arc::<OnceLock<Held>>::default());
        let (to_fill, view) = (slot.clone(), held.clone());
        let acquire = Call::new(parent, async move {
            let guard = request.await?;
            view.get_or_init(|| guard.held());
            *lock(&to_fill) = Some(guard);
            Ok(Output::Nothing(()))
        });
        Self::new(slot, held, acquire, ignores_loss)
    }

    pub fn guard_slot(&self) -> Option<GuardSlot> {
        Some(self.0.owned.get()?.guard.clone())
    }

    /// Starts the release. The call fails only with a loss that the block should raise.
    pub fn release(&self) -> Call {
        let (guards, ignores_loss) = (self.take_guards(), self.0.ignores_loss);
        let is_inherited = self.0.owned.get().is_none();
        if is_inherited && !ignores_loss {
            return Call::done(Err(INHERITED));
        }
        let release = async move {
            let results = join_all(guards.into_iter().map(Guard::release)).await;
            // A release that was not confirmed shows no loss, and has been logged.
            let is_loss = |error: &Error| error.kind() == ErrorKind::Lost && !ignores_loss;
            let loss = results.into_iter().filter_map(Result::err).find(is_loss);
            loss.map_or(Ok(Output::Nothing(())), Err)
        };
        Call::new(None, release).started()
    }

    fn new(guard: GuardSlot, held: Arc<OnceLock<Held>>, call: Call, ignores_loss: bool) -> Self {
        let owned = ProcessLocal::new(Owned { guard, call: call.into(), parts: Mutex::default() });
        let state = Arc::new(HoldState { ignores_loss, held, is_entered: false.into(), owned });
        exit::remember_hold(&state);
        Self(state)
    }

    fn part(&self, guard: Guard) -> Self {
        let held = Arc::new(OnceLock::from(guard.held()));
        let granted = Call::done(Ok(Output::Nothing(())));
        Self::new(Arc::new(Mutex::new(Some(guard))), held, granted, self.0.ignores_loss)
    }

    fn owned(&self) -> Result<&Owned, Failure> {
        self.0.owned.get().ok_or(INHERITED)
    }

    fn held(&self) -> Result<&Held, Failure> {
        self.0.held.get().ok_or(NOT_HELD)
    }

    /// The watch for a loss stops first, since it would take the guard's end for one.
    fn take_guard(&self) -> Result<Guard, Failure> {
        let owned = self.owned()?;
        lock(&owned.call).stop();
        lock(&owned.guard).take().ok_or(NOT_HELD)
    }

    fn take_guards(&self) -> Vec<Guard> {
        let parts = self.owned().map(|owned| std::mem::take(&mut *lock(&owned.parts)));
        let parts = parts.unwrap_or_default();
        let unused = parts.iter().filter(|part| !part.0.is_entered.load(Ordering::Relaxed));
        unused.chain([self]).flat_map(Self::take_guard).collect()
    }
}

#[pymethods]
impl Hold {
    /// The call that takes the keys.
    fn acquire(&self) -> Result<Call, Failure> {
        Ok(lock(&self.owned()?.call).clone())
    }

    /// Begins the block, inside the block of `parent`.
    fn enter(&self, parent: Option<&Self>) -> Result<(), Failure> {
        let mut guard = lock(&self.owned()?.guard);
        let guard = guard.as_mut().filter(|guard| !guard.is_lost()).ok_or(LOST_BEFORE_ENTRY)?;
        if let Some(Some(outer)) = parent.and_then(Self::guard_slot).as_deref().map(lock).as_deref()
        {
            guard.nest_in(outer);
        }
        self.0.is_entered.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// A call that is done when the lock is lost.
    fn lost(&self) -> Result<Call, Failure> {
        let held = self.held()?.clone();
        let call = Call::new(None, async move { held.lost().map(Output::Nothing).map(Ok).await });
        *lock(&self.owned()?.call) = call.clone();
        Ok(call)
    }

    /// Ends the request or the hold, without waiting. A caller that still waits for it gets `Closed`.
    pub fn abandon(&self) {
        if let Some(waker) = self.owned().ok().and_then(|owned| lock(&owned.call).stop()) {
            waker.wake();
        }
        self.take_guards();
    }

    fn detach(&self, ttl: f64) -> Result<Call, Failure> {
        let guard = self.take_guard()?;
        let detach = async move { guard.detach(duration(ttl)).await.map(Output::Text) };
        Ok(Call::new(None, detach).started())
    }

    fn split(&self) -> Result<Vec<Self>, Failure> {
        let parts = Vec::from_iter(self.take_guard()?.split().into_iter().map(|it| self.part(it)));
        lock(&self.owned()?.parts).clone_from(&parts);
        Ok(parts)
    }

    /// Whether it has been granted, and has not ended.
    #[getter]
    fn has_guard(&self) -> bool {
        self.owned().is_ok_and(|owned| lock(&owned.guard).is_some())
    }

    #[getter]
    fn is_waiting(&self) -> bool {
        self.0.held.get().is_none() && self.owned().is_ok_and(|it| lock(&it.call).is_running())
    }

    #[getter]
    fn ignores_loss(&self) -> bool {
        self.0.ignores_loss
    }

    #[getter]
    fn is_lost(&self) -> bool {
        self.owned().and(self.held()).map_or(true, Held::is_lost)
    }

    #[getter]
    fn time_left(&self) -> f64 {
        self.owned().and(self.held()).map_or(0.0, |held| held.time_left().as_secs_f64())
    }

    fn keys(&self) -> Result<Vec<&str>, Failure> {
        Ok(self.held()?.keys().collect())
    }

    fn fence(&self, key: &str) -> Result<Option<u64>, Failure> {
        Ok(self.held()?.fence(key))
    }

    fn fence_token(&self) -> Result<String, Failure> {
        Ok(self.held()?.fence_token())
    }
}
