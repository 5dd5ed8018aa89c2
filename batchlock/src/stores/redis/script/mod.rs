//! The Lua scripts, and the code that writes their arguments and reads their replies.

mod decode;
mod encode;
#[cfg(test)]
mod replay;
mod scripts;
mod text;

pub(crate) use self::scripts::{Form, MARKER, Scripts};
