//! Turns an error into an exception of the class in `batchlock._errors` that has its kind's name.

use batchlock::{Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::output::HolderFields;

static CLASSES: PyOnceLock<Py<PyModule>> = PyOnceLock::new();

#[derive(Clone)]
pub enum Failure {
    Crate(Error),
    /// It arose in this module.
    Own(ErrorKind, &'static str),
}

pub const INHERITED: Failure = Failure::Own(
    ErrorKind::Lost,
    "the lock was lost: it belongs to the process from which this one was forked; take a new lock in \
     the child",
);

pub const PANICKED: Failure = Failure::Own(
    ErrorKind::Closed,
    "the call was stopped by a bug in batchlock; please report the message on standard error",
);

/// Imports the classes in advance, since importing runs Python code.
pub fn import_classes(py: Python<'_>) -> PyResult<()> {
    classes(py).map(drop)
}

fn classes(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    let import = || py.import("batchlock._errors").map(Bound::unbind);
    Ok(CLASSES.get_or_try_init(py, import)?.bind(py))
}

pub fn class(py: Python<'_>, kind: ErrorKind) -> PyResult<Bound<'_, PyAny>> {
    classes(py)?.getattr(format!("{kind:?}"))
}

impl Failure {
    fn to_exception<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let error = match self {
            Self::Own(kind, message) => return class(py, *kind)?.call1((*message,)),
            Self::Crate(error) => error,
        };
        let exception = class(py, error.kind())?.call1((error.to_string(),))?;
        exception.setattr("key", error.key())?;
        exception.setattr("is_deadlock", error.is_deadlock())?;
        exception.setattr("retry_after", error.retry_after().map(|it| it.as_secs_f64()))?;
        exception.setattr("_holder", error.holder().map(HolderFields::from))?;
        Ok(exception)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Crate(error)
    }
}

impl From<Failure> for PyErr {
    /// Unlike `from_value`, `from_type` has Python set `__context__`, so that a traceback shows what a
    /// body raised before its `Lost`.
    fn from(failure: Failure) -> Self {
        let raise =
            |exception: Bound<'_, _>| Self::from_type(exception.get_type(), exception.unbind());
        Python::attach(|py| failure.to_exception(py).map_or_else(|it| it, raise))
    }
}
