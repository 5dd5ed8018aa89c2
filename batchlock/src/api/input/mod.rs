//! x

pub(crate) mod batch;
pub(crate) mod limits;

pub(crate) mod spec;
pub(crate) mod ticket;
