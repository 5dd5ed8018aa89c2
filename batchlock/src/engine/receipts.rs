//! Waits for the answers to a set of operations, for at most the response timeout.

use std::collections::BTreeMap;
use std::time::Instant;

use super::outbox::Outcome;
use crate::{Error, Result};

pub(super) type Done = Box<dyn FnOnce(Result<Vec<Outcome>>) + Send>;

#[derive(Default)]
pub(super) struct Receipts {
    /// All have the same timeout, so the first is also the first due.
    open: BTreeMap<u64, Receipt>,
    issued: u64,
}

pub(super) struct Receipt {
    /// Counted in keys, because an operation may be split on its way.
    unanswered_keys: usize,
    outcomes: Vec<Outcome>,
    deadline: Instant,
    done: Done,
}

impl Receipt {
    pub(super) fn fail(self, error: Error) {
        (self.done)(Err(error));
    }
}

impl Receipts {
    pub(super) fn open(&mut self, key_count: usize, deadline: Instant, done: Done) -> u64 {
        self.issued += 1;
        if key_count == 0 {
            done(Ok(Vec::new()));
        } else {
            let receipt = Receipt {
                unanswered_keys: key_count,
                outcomes: Vec::with_capacity(1),
                deadline,
                done,
            };
            self.open.insert(self.issued, receipt);
        }
        self.issued
    }

    pub(super) fn record(&mut self, number: u64, result: Result<Outcome>) {
        let Some(mut receipt) = self.open.remove(&number) else { return };
        let outcome = match result {
            Ok(outcome) => outcome,
            Err(error) => return receipt.fail(error),
        };
        receipt.unanswered_keys -= outcome.op.keys.len();
        receipt.outcomes.push(outcome);
        if receipt.unanswered_keys == 0 {
            (receipt.done)(Ok(receipt.outcomes));
        } else {
            self.open.insert(number, receipt);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.open.first_key_value().map(|(_, receipt)| receipt.deadline)
    }

    pub(super) fn pop_overdue(&mut self, now: Instant) -> Option<Receipt> {
        self.deadline().filter(|deadline| *deadline <= now)?;
        self.open.pop_first().map(|(_, receipt)| receipt)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }
}
