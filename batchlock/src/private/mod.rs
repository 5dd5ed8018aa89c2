//! What `#[locked]` expands to. Not public API: it changes with the macro, which is pinned to
//! this exact version.

mod finish;
mod gate;
mod keys;
mod returns;

pub use std::format_args;
pub use std::option::Option::{None, Some};
pub use std::pin::pin;
pub use std::result::Result::{Err, Ok};
pub use std::time::Duration;

pub use pollster::block_on;

pub use self::finish::{check_movable, finish_on_cancel};
pub use self::gate::gate;
pub use self::keys::{
    Allowed, Borrowing, Listed, Named, add_each, add_key, add_keys, add_permit, iterate, permit,
    turn_to_shared,
};
pub use self::returns::{FromLockError, on_error};
pub use crate::global;
use crate::support::metrics::Function;
use crate::{Locker, Request, Result};

pub fn given(locker: &Locker) -> Result<Locker> {
    Ok(locker.clone())
}

/// An empty request, labelled with the path of the function that `marker` is declared in.
pub fn request<Marker>(locker: Result<Locker>, _marker: Marker) -> Result<Request> {
    let locker = locker?;
    let mut request = locker.lock([""; 0]);
    let mut path = std::any::type_name::<Marker>().strip_suffix("::__locked").unwrap_or_default();
    while let Some(outer) = path.strip_suffix("::{{closure}}") {
        path = outer;
    }
    (request.options.label, request.function) = (path.into(), Function(path));
    request.run_options.has_body = true;
    Ok(request)
}

pub fn set_label(request: &mut Request, label: &(impl std::fmt::Display + ?Sized)) {
    request.options.label = label.to_string().into();
}

pub fn set_blocking(request: &mut Request) {
    request.run_options.is_blocking = true;
}
