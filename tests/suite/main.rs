//! The tests that use batchlock as a user's crate does. One binary, so that it links once.

mod attribute;
mod behaviour;
mod costs;
mod deployments;
mod holding;
mod processes;
mod programs;
mod stored_format;
mod support;
mod trees;
mod waiting;
