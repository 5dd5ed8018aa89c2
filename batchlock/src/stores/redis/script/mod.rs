//! The Lua scripts, and the code that writes their arguments and reads their replies.

mod decode;
mod encode;
#[cfg(test)]
mod replay;
mod scripts;

pub(crate) use self::scripts::{Form, MARKER, Scripts};
