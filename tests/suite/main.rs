//! The tests that use batchlock as a user's crate does. One binary, so that it links once.

mod attribute;
mod behaviour;
mod blocking;
mod cancellation;
mod costs;
mod deployments;
mod fences;
mod keeping;
mod load;
mod losses;
mod memory_store;
mod mixing;
mod newer_servers;
mod outages;
mod processes;
mod programs;
mod quorum;
mod resending;
mod runtimes;
mod sharing;
mod stored_format;
mod support;
mod trees;
mod waiters;
mod waiting;
mod workers;
