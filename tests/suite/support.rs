//! Small things that many tests share.

use std::fmt::Debug;
use std::process::Command;
use std::time::Duration;

use batchlock::{Builder, ErrorKind, Guard, Locker, MemoryStore, Mode, Request, Result};
use futures_util::future::join_all;
use testkit::{PATIENCE, Process, Relay, Server, eventually};
use tokio::task::JoinHandle;

pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const NO_WAIT: Duration = Duration::ZERO;
pub const FOR_EVER: Duration = Duration::MAX;
/// Short enough to wait out, and long enough to be renewed in time on a busy machine.
pub const SHORT_LEASE: Duration = Duration::from_millis(1500);
pub const QUEUES: &[u8] = b"lock:\xfflines";
pub const COUNTER: &[u8] = b"lock:\xfffence";
pub const MARKER: &[u8] = b"lock:\xffmarker";

pub const MODES: [Mode; 3] = [Mode::Exclusive, Mode::Shared, Mode::Permit];
/// The limit of the permits that [`in_mode`] asks for.
pub const LIMIT: u32 = 5;

/// A locker whose lease outlasts any test, so that a key which comes free was released.
pub fn builder() -> Builder {
    Locker::builder().lease(3600 * SECOND).wait(PATIENCE).response_timeout(PATIENCE / 2)
}

pub async fn connect(url: String) -> Locker {
    builder().connect(url).await.unwrap()
}

/// A locker on the test's runtime, so that it follows a paused clock.
pub fn paused_on(store: &MemoryStore) -> Locker {
    builder().runtime(tokio::runtime::Handle::current()).memory_store(store).unwrap()
}

pub fn paused() -> Locker {
    paused_on(&MemoryStore::new())
}

pub async fn lockers<const N: usize>(url: String) -> [Locker; N] {
    join_all([(); N].map(|()| connect(url.clone()))).await.try_into().unwrap()
}

pub fn in_mode(locker: &Locker, key: &str, mode: Mode) -> Request {
    match mode {
        Mode::Shared => locker.lock_shared([key]),
        Mode::Permit => locker.lock_permit(key, LIMIT),
        _ => locker.lock([key]),
    }
}

/// A locker that reaches its server through a relay.
pub async fn relayed() -> (Server, Relay, Locker) {
    let server = Server::start();
    let relay = Relay::to(&server);
    let locker = connect(relay.url()).await;
    (server, relay, locker)
}

#[track_caller]
pub fn kind<T: Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "{error:?} is not {kind:?} with {text:?}"
    );
}

pub fn numbered(count: usize) -> impl Iterator<Item = String> + Clone {
    (0..count).map(|number| format!("key:{number}"))
}

pub async fn held_keys(locker: &Locker) -> Vec<String> {
    locker
        .list("", usize::MAX)
        .await
        .unwrap()
        .iter()
        .map(|holder| holder.key().to_owned())
        .collect()
}

/// Starts a request that will have to wait, and returns once it is in its locker's queue.
pub async fn enqueue(locker: &Locker, request: Request) -> JoinHandle<Result<Guard>> {
    let before = locker.stats().waiting();
    let task = tokio::spawn(request.into_future());
    eventually("the request waits", || locker.stats().waiting() > before).await;
    task
}

/// The text of a key's queue on a single server.
pub fn queue(server: &Server, key: &str) -> String {
    server.get::<Option<String>>(("HGET", QUEUES, format!("lock:{key}"))).unwrap_or_default()
}

/// How many lockers have a row in a key's queue.
pub fn rows(server: &Server, key: &str) -> usize {
    queue(server, key).lines().count()
}

/// How many keys have a queue on a single server.
pub fn queues(server: &Server) -> usize {
    server.get::<Vec<Vec<u8>>>(("HKEYS", QUEUES)).iter().filter(|field| field[0] != 0xff).count()
}

/// How many holders a shared or permit key has.
pub fn shares(server: &Server, key: &str) -> usize {
    server.get(("ZCOUNT", format!("lock:{key}"), "(0", "+inf"))
}

pub fn subscribers(server: &Server) -> usize {
    server.get::<Vec<String>>(("PUBSUB", "CHANNELS", "lock:*")).len()
}

pub fn worker(url: &str, job: &str) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_worker"));
    Process::spawn(command.args([url, job]).env("RUST_BACKTRACE", "0"))
}

/// What to put in `LD_PRELOAD` to set a process's clock.
pub fn faketime_library() -> String {
    let output = Command::new("faketime").args(["-f", "+0", "printenv", "LD_PRELOAD"]).output();
    String::from_utf8(output.expect("faketime is installed").stdout).unwrap().trim().into()
}

/// Runs a closure when dropped.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
