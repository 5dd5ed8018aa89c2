//! Where callers leave what only Redis can answer, for whoever takes the next turn at the engine.
//!
//! Such a caller gains nothing from a turn of its own, and under load it would drag the engine's
//! state from core to core.

use std::collections::VecDeque;
use std::task::Waker;

use parking_lot::Mutex;

use super::callers::Progress;
use super::inbox::Sender;
use crate::engine::{Answer, Request, RequestId};
use crate::store::Op;

/// A turn stops reading mail after this many keys, so that no burst can hold up a renewal.
const KEYS_PER_TURN: usize = 10_000;

pub(super) enum Input {
    Request(RequestId, Request, Sender<Progress>),
    /// Ends a request, whatever state it is in. A holder may want the result of its release.
    End(RequestId, Option<Sender<()>>),
    Admin {
        id: RequestId,
        ops: Vec<Op>,
        is_nested: bool,
        sender: Sender<Vec<Answer>>,
    },
    Close(Sender<()>),
}

/// An input, and how many keys it names.
pub(super) type Letter = (Input, usize);

/// `None` once the engine has stopped.
pub(super) struct Mailbox(Mutex<Option<Contents>>);

#[derive(Default)]
struct Contents {
    letters: VecDeque<Letter>,
    idle_io_task: Option<Waker>,
}

impl Mailbox {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Contents::default())))
    }

    /// If the engine has stopped, the input is dropped, which tells its caller so.
    pub(super) fn post(&self, letter: Letter) {
        let io_task = self.0.lock().as_mut().and_then(|contents| {
            contents.letters.push_back(letter);
            contents.idle_io_task.take()
        });
        io_task.inspect(|task| task.wake_by_ref());
    }

    /// One turn's mail, oldest first, and whether that is all of it.
    pub(super) fn take(&self) -> (VecDeque<Letter>, bool) {
        let mut contents = self.0.lock();
        let Some(Contents { letters, .. }) = &mut *contents else { return (VecDeque::new(), true) };
        let mut keys = 0;
        let first_left = letters.iter().position(|(_, key_count)| {
            let is_full = keys >= KEYS_PER_TURN;
            keys += key_count.max(&1);
            is_full
        });
        match first_left {
            Some(count) => (letters.drain(..count).collect(), false),
            None => (std::mem::take(letters), true),
        }
    }

    /// Has the I/O task woken by the next input, or at once if there is one already.
    pub(super) fn wait(&self, io_task: &Waker) {
        if let Some(contents) = self.0.lock().as_mut().filter(|it| it.letters.is_empty()) {
            contents.idle_io_task.get_or_insert_with(|| io_task.clone());
            return;
        }
        io_task.wake_by_ref();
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
    fn a_burst_is_read_in_order_over_several_turns() {
        let mailbox = Mailbox::new();
        (0..5).for_each(|id| mailbox.post((Input::End(RequestId(id), None), KEYS_PER_TURN / 2)));
        let turns = [(); 3].map(|()| {
            let (letters, is_all) = mailbox.take();
            let id = |(input, _)| if let Input::End(id, _) = input { id.0 } else { unreachable!() };
            (Vec::from_iter(letters.into_iter().map(id)), is_all)
        });
        assert_eq!(turns, [(vec![0, 1], false), (vec![2, 3], false), (vec![4], true)]);
    }
}
