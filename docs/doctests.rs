//! Has rustdoc compile and run the code in the manual. The guide's code is the `wallet` example.

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("testing.md")]
mod testing {}

#[doc = include_str!("quorum.md")]
mod quorum {}

#[cfg(feature = "sql")]
#[doc = include_str!("protecting-your-data.md")]
mod protecting_your_data {}
