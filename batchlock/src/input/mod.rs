//! Checks what users pass in, before anything is sent.

pub(crate) mod keys;
pub(crate) mod limits;
pub(crate) mod quorum;
pub(crate) mod voucher;
pub(crate) mod wish;
