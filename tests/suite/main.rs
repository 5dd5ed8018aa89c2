//! The tests that use batchlock as a user's crate does. One binary, so that it links once.

mod behaviour;
mod costs;
mod holding;
mod processes;
mod support;
mod waiting;
