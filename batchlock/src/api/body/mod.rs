//! What runs a body, in the caller's task: takes its keys, polls it, and knows what encloses it.

pub(crate) mod acquire;
mod executor;
mod relay;
pub(crate) mod run;
pub(crate) mod scope;
