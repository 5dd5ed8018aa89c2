//! Carries values from Rust's threads to Python, which waits for a file descriptor to be readable.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use crate::process::lock;

/// Its descriptor is readable whenever it has values. It owns both ends, so a write cannot raise
/// `SIGPIPE`.
pub struct Pipe<T> {
    values: Mutex<Vec<T>>,
    reader: UnixStream,
    writer: UnixStream,
}

impl<T> Pipe<T> {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self { values: Mutex::default(), reader, writer })
    }

    pub fn fileno(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    pub fn len(&self) -> usize {
        lock(&self.values).len()
    }

    pub fn send(&self, value: T) {
        let mut values = lock(&self.values);
        let was_empty = values.is_empty();
        values.push(value);
        drop(values);
        if was_empty {
            let _ = (&self.writer).write_all(&[0]);
        }
    }

    /// The bytes are read first, so that a value which comes meanwhile is taken, or has a new byte.
    pub fn take(&self) -> Vec<T> {
        let _ = (&self.reader).read(&mut [0; 16]);
        std::mem::take(&mut lock(&self.values))
    }
}
