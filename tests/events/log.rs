use std::io;
use std::sync::{Arc, Mutex};

use testkit::eventually;
use tracing::Level;
use tracing::subscriber::DefaultGuard;

#[derive(Clone, Default)]
pub struct Log(pub Arc<Mutex<Vec<u8>>>);

impl Log {
    /// Records this thread's events, and those of lockers made on it.
    pub fn start() -> (Self, DefaultGuard) {
        Self::at(Level::DEBUG)
    }

    pub fn at(level: Level) -> (Self, DefaultGuard) {
        let log = Self::default();
        let writer = log.clone();
        let subscriber = tracing_subscriber::fmt().with_max_level(level).with_ansi(false);
        (
            log,
            tracing::subscriber::set_default(
                subscriber.with_writer(move || writer.clone()).finish(),
            ),
        )
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into()
    }

    /// The line of each event with this name.
    pub fn events(&self, name: &str) -> Vec<String> {
        let field = format!("event={name:?}");
        self.text().lines().filter(|line| line.contains(&field)).map(String::from).collect()
    }

    pub async fn expect(&self, parts: &[&str]) {
        let has_line =
            || self.text().lines().any(|line| parts.iter().all(|part| line.contains(part)));
        eventually(&format!("an event has {parts:?}"), has_line).await;
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
