//! Runs a body in its caller's task: takes its keys, polls it, and knows which bodies enclose it.

pub(crate) mod acquire;
pub(crate) mod executor;
pub(crate) mod finish;
mod lend;
mod relay;
pub(crate) mod run;
pub(crate) mod scope;
