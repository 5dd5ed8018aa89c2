//! Today's crate and the first release, side by side. Two lockers behave as two processes do.

mod auto_traits;
mod modes;
mod sharing;
mod stored;
mod support;
