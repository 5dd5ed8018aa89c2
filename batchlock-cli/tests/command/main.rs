//! The `batchlock` program, as shell scripts use it.

mod check;
mod exclusion;
mod inspect;
mod permits;
mod quorum;
mod recovery;
mod run;
mod signals;
mod sql;
mod support;
