//! The rules that connect the manager's components. Each file has one stage of a request's life, or
//! one feature.

mod attempting;
mod bidding;
mod blocking;
mod concluding;
mod deadlocking;
mod detaching;
mod downgrading;
mod explaining;
mod holding;
mod inputs;
mod keeping;
mod nesting;
mod picking;
mod promoting;
mod purpose;
mod rates;
mod settling;
mod state;
mod verifying;
mod waiting;

pub(crate) use self::state::{Manager, ManagerSettings};
