//! Checks what users pass in, before anything is sent.

pub(crate) mod batch;
pub(crate) mod limits;

pub(crate) mod spec;
pub(crate) mod ticket;
