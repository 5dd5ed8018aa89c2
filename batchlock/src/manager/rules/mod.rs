//! x

mod attempting;
mod blocking;
mod concluding;
mod detaching;
mod explaining;
mod holding;
mod inputs;
mod keeping;
mod picking;
mod purpose;
mod settling;
mod state;
mod verifying;
mod waiting;

pub(crate) use self::state::{Manager, ManagerSettings};
