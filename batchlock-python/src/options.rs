//! Applies keyword options, which the package has checked, to a builder or a request.

use std::time::Duration;

use batchlock::{Builder, Permit, Request};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

/// A key, a limit, a weight and a window.
pub type PermitFields = (String, u32, u32, Option<f64>);

/// A time that is too long to represent, such as infinity, is for ever.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

pub fn permit((key, limit, weight, per): PermitFields) -> Permit {
    per.map(duration).into_iter().fold(Permit::new(key, limit).weight(weight), Permit::per)
}

pub fn configure(builder: Builder, options: &Bound<'_, PyDict>) -> PyResult<Builder> {
    options.iter().try_fold(builder, |builder, (name, value)| {
        let (time, pair) =
            (|| value.extract().map(duration), || value.extract::<(String, String)>());
        Ok(match &*name.extract::<PyBackedStr>()? {
            "prefix" => builder.prefix(value.extract::<String>()?),
            "lease" => builder.lease(time()?),
            "wait" => builder.wait(time()?),
            "max_hold" => builder.max_hold(time()?),
            "keep" => builder.keep(time()?),
            "grace" => builder.grace(time()?),
            "response_timeout" => builder.response_timeout(time()?),
            "max_keys" => builder.max_keys(value.extract()?),
            "min_replicas" => builder.min_replicas(value.extract()?),
            "credentials" => pair().map(|(user, password)| builder.credentials(user, password))?,
            "sentinel_credentials" => {
                pair().map(|(user, password)| builder.sentinel_credentials(user, password))?
            }
            "tls_roots" => builder.tls_roots(value.extract::<String>()?),
            "tls_identity" => pair().map(|(chain, key)| builder.tls_identity(chain, key))?,
            "tls_server_name" => builder.tls_server_name(value.extract::<String>()?),
            "allow_eviction" | "tls_insecure" if !value.is_truthy()? => builder,
            "allow_eviction" => builder.allow_eviction(),
            "tls_insecure" => builder.tls_insecure(),
            // A block deals with a loss itself.
            "on_lost" => builder,
            other => return Err(PyKeyError::new_err(other.to_owned())),
        })
    })
}

pub fn apply(request: Request, options: &Bound<'_, PyDict>) -> PyResult<Request> {
    options.iter().try_fold(request, |request, (name, value)| {
        let time = || value.extract().map(duration);
        Ok(match &*name.extract::<PyBackedStr>()? {
            "lease" => request.lease(time()?),
            "wait" => request.wait(time()?),
            "max_hold" => request.max_hold(time()?),
            "keep" => request.keep(time()?),
            "label" => request.label(value.extract::<String>()?),
            "resume" => request.resume(value.extract::<PyBackedStr>()?),
            "on_lost" => request,
            other => return Err(PyKeyError::new_err(other.to_owned())),
        })
    })
}
