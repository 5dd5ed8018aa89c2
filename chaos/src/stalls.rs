//! Notices when the machine itself stalls, which is a fault that nobody ordered.

use std::sync::mpsc::{Receiver, channel};
use std::thread::{sleep, spawn};

use crate::LEASE;
use crate::check::Excuse;
use crate::history::{Time, now};

/// Reports each time that a thread which only sleeps is kept waiting for a sixth of a lease.
pub fn watch() -> Receiver<Excuse> {
    let (report, stalls) = channel();
    spawn(move || {
        loop {
            let before = now();
            sleep(LEASE / 100);
            let during = before..=now();
            let has_stalled = during.end() - before > LEASE.as_micros() as Time / 6;
            if has_stalled && report.send(Excuse { during, keys: None }).is_err() {
                return;
            }
        }
    });
    stalls
}
