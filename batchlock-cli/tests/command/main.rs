//! The `batchlock` program, as shell scripts use it.

mod check;
mod inspect;
mod quorum;
mod run;
mod support;
