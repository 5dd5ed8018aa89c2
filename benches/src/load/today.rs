//! The cases, on today's crate.

use batchlock as lock;

#[path = "cases/mod.rs"]
pub mod cases;
