//! `batchlock._native`, the private module under the Python package. The package checks all input,
//! and decides how to wait. This module owns the crate's futures and guards.
//!
//! Four rules keep it safe at exit and across a `fork`:
//!
//! - **Rust's threads never touch Python.** Python's threads poll every future. A waker only unparks
//!   a thread, or writes to a pipe.
//! - **Python code does not run above a Rust frame.** The interpreter ends a daemon thread by
//!   unwinding its stack, and at a Rust frame that would abort the process. The exceptions, signal
//!   handlers and gevent's wait, are for the main thread.
//! - **A Python thread takes a mutex only while it has the GIL,** so it has none locked at a `fork`.
//!   Whatever Rust's threads also use is `ProcessLocal`.
//! - **Nothing static is made on first use.** pyo3 lets go of the GIL while it holds such a value's
//!   lock, so a child could wait for that lock for ever. This crate makes its own on import.

mod block;
mod call;
mod events;
mod exit;
mod failure;
mod hold;
mod locker;
mod options;
mod output;
mod pipe;
mod process;
mod spin;

#[pyo3::pymodule(name = "_native", gil_used = true)]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::block::Block;
    #[pymodule_export]
    use crate::call::{Call, Doorbell};
    #[pymodule_export]
    use crate::events::{EventPipe, open_event_pipe, take_own_events};
    #[pymodule_export]
    use crate::exit::ExitHook;
    #[pymodule_export]
    use crate::hold::Hold;
    #[pymodule_export]
    use crate::locker::Locker;
    #[pymodule_export]
    use crate::spin::Spin;

    #[pymodule_export]
    const MYSQL: &str = batchlock::sql::MYSQL;
    #[pymodule_export]
    const POSTGRES: &str = batchlock::sql::POSTGRES;
    #[pymodule_export]
    const SIGNAL_PAUSE: f64 = crate::block::SIGNAL_PAUSE;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::events::subscribe();
        // pyo3 compares every exception that it fetches with this class.
        module.py().get_type::<pyo3::panic::PanicException>();
        crate::output::intern_names(module.py())?;
        crate::failure::import_classes(module.py())
    }
}
