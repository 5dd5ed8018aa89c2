//! Where callers leave the inputs that need the store anyway. Whoever next takes the engine's mutex
//! reads them.
//!
//! Such a caller would gain nothing from taking the mutex itself. Under load, it would only drag
//! the engine's state from core to core.

use std::collections::VecDeque;
use std::task::Waker;

use parking_lot::Mutex;

use super::callers::Progress;
use super::inbox::Sender;
use crate::manager::{AdminRequest, Ending, LockRequest};
use crate::protocol::{Issuer, RequestId};
use crate::replication::Survey;

/// A turn stops reading mail after this many keys, so that a burst cannot delay a renewal.
const KEYS_PER_TURN: usize = 4000;

pub(super) enum Input {
    Request(RequestId, LockRequest, Sender<Progress>),
    /// Ends a request whose caller has no guard, though it may have been granted.
    Cancel(RequestId),
    /// Ends a guard. There is a sender if its holder wants the result.
    Release(RequestId, Ending, Option<Sender<Option<Issuer>>>),
    Verify {
        id: RequestId,
        hold: RequestId,
        sender: Sender<()>,
    },
    Admin(RequestId, AdminRequest, Sender<Survey>),
    Close(Sender<()>),
}

/// An input, and how many keys it names.
pub(super) type Letter = (Input, usize);

/// The contents are `None` once the engine has stopped.
pub(super) struct Mailbox(Mutex<Option<Contents>>);

#[derive(Default)]
struct Contents {
    /// Releases are read first, so that a burst of requests cannot delay them.
    releases: VecDeque<Letter>,
    others: VecDeque<Letter>,
    idle_io_task: Option<Waker>,
}

impl Contents {
    fn is_empty(&self) -> bool {
        self.releases.is_empty() && self.others.is_empty()
    }
}

impl Mailbox {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Contents::default())))
    }

    /// Posts an input. If the engine has stopped, the input is dropped, and its caller then gets
    /// `Closed`.
    pub(super) fn post(&self, letter: Letter) {
        let io_task = self.0.lock().as_mut().and_then(|contents| {
            match letter.0 {
                Input::Release(..) => contents.releases.push_back(letter),
                _ => contents.others.push_back(letter),
            }
            contents.idle_io_task.take()
        });
        if let Some(task) = io_task {
            task.wake();
        }
    }

    /// Takes one turn's mail, releases first. Also returns whether that was all the mail.
    pub(super) fn take(&self) -> (VecDeque<Letter>, bool) {
        let mut contents = self.0.lock();
        let Some(contents) = &mut *contents else { return (VecDeque::new(), true) };
        let (mut letters, mut keys) = (VecDeque::new(), 0);
        while keys < KEYS_PER_TURN
            && let Some(letter) =
                contents.releases.pop_front().or_else(|| contents.others.pop_front())
        {
            keys += letter.1.max(1);
            letters.push_back(letter);
        }
        (letters, contents.is_empty())
    }

    /// Arranges for the next input to wake the I/O task. Returns false if there is already an
    /// input.
    pub(super) fn wait(&self, io_task: &Waker) -> bool {
        let mut contents = self.0.lock();
        let empty = contents.as_mut().filter(|it| it.is_empty());
        empty.map(|contents| contents.idle_io_task.get_or_insert_with(|| io_task.clone())).is_some()
    }

    pub(super) fn close(&self) {
        let contents = self.0.lock().take();
        drop(contents);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_read_over_several_turns_in_order_but_for_releases() {
        let mailbox = Mailbox::new();
        for id in (0..5).map(RequestId) {
            let release = Input::Release(id, Ending::default(), None);
            let input = if id.0 < 3 { Input::Cancel(id) } else { release };
            mailbox.post((input, KEYS_PER_TURN / 2));
        }
        let id = |(input, _)| match input {
            Input::Cancel(id) | Input::Release(id, ..) => id.0,
            _ => unreachable!(),
        };
        let turns = [(); 3].map(|()| {
            let (letters, is_all) = mailbox.take();
            (Vec::from_iter(letters.into_iter().map(id)), is_all)
        });
        assert_eq!(turns, [(vec![3, 4], false), (vec![0, 1], false), (vec![2], true)]);
    }
}
