//! Polls a call for a moment before its caller sleeps, which is called a *spin*.
//!
//! When Redis is on the same machine, it takes longer to wake an idle core than to get the answer. Across
//! a network or on a busy machine, most spins end with no answer, and the thread soon spins for only one
//! call in a thousand.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::call::Call;

const LIMIT: Duration = Duration::from_micros(200);
const LEAST_PENALTY: u32 = 8;
const MOST_PENALTY: u32 = 1000;

thread_local! {
    /// How many more calls go without a spin.
    static SKIPS: Cell<u32> = const { Cell::new(0) };
    /// How many calls to skip after a spin that fails. Each failure doubles it, and each success
    /// lowers it by one.
    static PENALTY: Cell<u32> = const { Cell::new(0) };
}

#[pyclass(module = "batchlock._native")]
pub struct Spin {
    call: Call,
    /// It is `None` once the spin is over.
    deadline: Option<Instant>,
}

#[pymethods]
impl Spin {
    #[new]
    pub fn new(call: Call) -> Self {
        let spins = !call.poll_without_waker() && SKIPS.replace(SKIPS.get().saturating_sub(1)) == 0;
        Self { call, deadline: spins.then(|| Instant::now() + LIMIT) }
    }

    /// Polls once, and returns whether to do so again. An event loop runs its other tasks in between.
    fn step(&mut self, py: Python<'_>) -> bool {
        let Some(deadline) = self.deadline else { return false };
        // The locker's thread may be waiting for this very core.
        py.detach(std::thread::yield_now);
        if deadline < Instant::now() {
            PENALTY.set((2 * PENALTY.get()).clamp(LEAST_PENALTY, MOST_PENALTY));
            SKIPS.set(PENALTY.get());
        } else if self.call.poll_without_waker() {
            PENALTY.set(PENALTY.get().saturating_sub(1));
        } else {
            return true;
        }
        self.deadline = None;
        false
    }

    pub fn run(&mut self, py: Python<'_>) {
        while self.step(py) {}
    }
}
