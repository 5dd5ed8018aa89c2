//! The `batchlock` program, as shell scripts use it.

mod check;
mod inspect;
mod run;
mod support;
