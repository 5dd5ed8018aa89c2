//! The end of a `with` block.
//!
//! Python can raise `KeyboardInterrupt` as it enters any function that is written in Python, before
//! that function's first `try`. So these methods are native, and start the release before anything else.

use batchlock::ErrorKind;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::call::Call;
use crate::failure;
use crate::hold::Hold;
use crate::spin::Spin;

/// The seconds for which a signal may go unhandled.
pub const SIGNAL_PAUSE: f64 = 0.05;

/// The base of `batchlock.Request`, which has the attributes that are used here.
#[pyclass(frozen, subclass, module = "batchlock._native")]
pub struct Block;

#[pymethods]
impl Block {
    #[new]
    #[pyo3(signature = (*_for_the_subclass))]
    fn new(_for_the_subclass: &Bound<'_, PyAny>) -> Self {
        Self
    }

    fn __exit__(
        block: &Bound<'_, Self>,
        _class: &Bound<'_, PyAny>,
        raised: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (py, release) = (block.py(), start_release(block)?);
        let cooperative_wait = block.getattr("_cooperative_wait")?;
        if !cooperative_wait.is_none() {
            cooperative_wait.call1((release.clone(),))?;
        }
        Spin::new(release.clone()).run(py);
        while !release.wait(py, SIGNAL_PAUSE) {
            py.check_signals()?;
        }
        match release.result() {
            Err(loss) if Self::gives_way_to_loss(raised)? => Err(loss.into()),
            _ => Ok(()),
        }
    }

    /// Returns the coroutine that waits for the release.
    fn __aexit__<'py>(
        block: &Bound<'py, Self>,
        _class: &Bound<'py, PyAny>,
        raised: &Bound<'py, PyAny>,
        _traceback: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        block.call_method1("_await_release", (start_release(block)?, raised))
    }

    /// Whether `Lost` takes the place of what a body has `raised`, which may be `None`. An order to
    /// stop, such as `KeyboardInterrupt`, goes on. So does a nested block's `Lost`.
    #[staticmethod]
    #[pyo3(name = "_gives_way_to_loss")]
    fn gives_way_to_loss(raised: &Bound<'_, PyAny>) -> PyResult<bool> {
        let is_loss = raised.is_instance(&failure::class(raised.py(), ErrorKind::Lost)?)?;
        Ok(raised.is_none() || raised.is_instance_of::<PyException>() && !is_loss)
    }
}

fn start_release(block: &Bound<'_, Block>) -> PyResult<Call> {
    Ok(block.getattr("_hold")?.cast::<Hold>()?.get().release())
}
