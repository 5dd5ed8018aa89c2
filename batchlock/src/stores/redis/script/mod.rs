//! x

mod decode;
mod encode;
#[cfg(test)]
mod replay;
mod scripts;

pub(crate) use self::scripts::{Form, Scripts};
