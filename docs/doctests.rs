//! Has rustdoc compile and run the code in the manual.

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("testing.md")]
mod testing {}

#[doc = include_str!("deployment.md")]
mod deployment {}

#[cfg(feature = "sql")]
#[doc = include_str!("protecting-your-data.md")]
mod protecting_your_data {}
