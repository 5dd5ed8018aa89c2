//! The same cases, on the first release.

use released as lock;

#[path = "cases/mod.rs"]
#[expect(clippy::duplicate_mod)]
pub mod cases;
