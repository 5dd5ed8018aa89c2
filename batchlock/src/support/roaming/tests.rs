//! Where the I/O runs: a future that reads a socket tells on which thread it was polled.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::thread::{self, ThreadId};

use tokio::io::AsyncReadExt;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Notify, mpsc};

use super::*;

struct Rig {
    /// Makes the I/O write a byte to its own socket, as a call and its reply would.
    ask: Arc<Notify>,
    answers: mpsc::UnboundedReceiver<ThreadId>,
    roaming: Roaming,
    /// Stopping it ends the I/O.
    _home: Runtime,
}

impl Rig {
    fn new(may_leave: bool) -> Self {
        let home = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (roaming, ask) = (Roaming::new(may_leave), Arc::new(Notify::new()));
        let ((mut far, near), (answer, answers)) =
            (UnixStream::pair().unwrap(), mpsc::unbounded_channel());
        near.set_nonblocking(true).unwrap();
        let asked = ask.clone();
        let write = async move {
            loop {
                asked.notified().await;
                far.write_all(b"x").unwrap();
            }
        };
        let read = async move {
            let mut socket = RoamingSocket::new(tokio::net::UnixStream::from_std(near).unwrap());
            while socket.read_u8().await.is_ok() && answer.send(thread::current().id()).is_ok() {}
        };
        roaming.spawn(write).forget();
        roaming.spawn(roaming.with_its_socket(read)).forget();
        home.spawn(roaming.clone().run());
        Self { ask, answers, roaming, _home: home }
    }

    async fn is_here(&mut self) -> bool {
        self.ask.notify_one();
        self.answers.recv().await.unwrap() == thread::current().id()
    }

    async fn draw_here(&mut self) {
        testkit::soon(async { while !self.is_here().await {} }).await;
    }

    /// Blocks this thread until the answer comes.
    fn assert_answers_from_home(&mut self) {
        let mut answer = None;
        testkit::wait_until("it answers", || {
            answer = self.answers.try_recv().ok();
            answer.is_some()
        });
        assert_ne!(answer, Some(thread::current().id()));
    }
}

fn callers_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn it_comes_home_when_the_callers_runtime_blocks_and_leaves_again_later() {
    let mut rig = Rig::new(true);
    callers_runtime().block_on(async {
        for _ in 0..2 {
            rig.draw_here().await;
            rig.ask.notify_one();
            rig.assert_answers_from_home();
        }
    });
}

#[test]
fn it_stays_at_home_only_while_it_wakes_many_callers_at_a_time() {
    let mut rig = Rig::new(true);
    callers_runtime().block_on(async {
        rig.draw_here().await;
        (0..200).for_each(|_| rig.roaming.note_callers(4));
        // The task on this runtime polls the I/O once more as it ends.
        tokio::task::yield_now().await;
        for _ in 0..1000 {
            assert!(!rig.is_here().await);
        }
        (0..200).for_each(|_| rig.roaming.note_callers(1));
        rig.draw_here().await;
    });
}

#[test]
fn its_socket_outlives_the_callers_runtime() {
    let (mut rig, runtime) = (Rig::new(true), callers_runtime());
    runtime.block_on(async {
        rig.draw_here().await;
        rig.ask.notify_one();
    });
    drop(runtime);
    rig.assert_answers_from_home();
    callers_runtime().block_on(rig.draw_here());
}

#[test]
fn it_stays_at_home_if_it_may_not_leave_or_the_callers_runtime_has_no_io() {
    let without_io = Builder::new_current_thread().build().unwrap();
    for (mut rig, runtime) in [(Rig::new(false), callers_runtime()), (Rig::new(true), without_io)] {
        for _ in 0..1000 {
            assert!(!runtime.block_on(rig.is_here()));
        }
    }
}
