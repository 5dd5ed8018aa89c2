use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::Server;

/// A TCP relay to a server, which misbehaves on request.
pub struct Relay {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    delay: Duration,
    holds_requests: bool,
    has_held_a_request: bool,
    holds_replies: bool,
    /// The reply to the next request with this text is lost.
    doomed: Option<&'static str>,
    /// The next request with this text is kept in `recorded`.
    to_record: Option<&'static str>,
    recorded: Vec<u8>,
    /// A request with the first text gets the second as its reply, and goes no further.
    answers: Vec<(&'static str, &'static str)>,
    /// In replies, the first text becomes the second.
    rewording: Option<(&'static str, &'static str)>,
    /// In replies, this text becomes another of the same length for each connection.
    varying: Option<&'static str>,
    is_cut: bool,
    is_silent: bool,
    is_stopped: bool,
    pipes: Vec<Arc<Pipe>>,
}

struct Pipe {
    client: TcpStream,
    server: TcpStream,
    is_silent: AtomicBool,
    is_doomed: AtomicBool,
}

impl Relay {
    pub fn to(server: &Server) -> Self {
        Self::to_port(server.port())
    }

    pub fn to_port(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.state.lock().unwrap();
                if state.is_stopped {
                    return;
                }
                if let (false, Ok(server)) =
                    (state.is_cut, TcpStream::connect(("127.0.0.1", target)))
                {
                    let pipe = Arc::new(Pipe {
                        client,
                        server,
                        is_silent: state.is_silent.into(),
                        is_doomed: false.into(),
                    });
                    state.pipes.retain(|pipe| Arc::strong_count(pipe) > 1);
                    state.pipes.push(pipe.clone());
                    pipe.start(&shared);
                }
            }
        });
        relay
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Makes each reply this late, without slowing those behind it.
    pub fn delay(&self, delay: Duration) {
        self.change(|state| state.delay = delay);
    }

    /// Requests wait for [`pass_requests`](Self::pass_requests) or [`mend`](Self::mend).
    pub fn hold_requests(&self) {
        self.change(|state| state.holds_requests = true);
    }

    pub fn pass_requests(&self) {
        self.change(|state| state.holds_requests = false);
    }

    pub fn has_held_a_request(&self) -> bool {
        self.shared.state.lock().unwrap().has_held_a_request
    }

    /// Requests go through, but replies wait for [`pass_replies`](Self::pass_replies) or
    /// [`mend`](Self::mend).
    pub fn hold_replies(&self) {
        self.change(|state| state.holds_replies = true);
    }

    pub fn pass_replies(&self) {
        self.change(|state| state.holds_replies = false);
    }

    /// The next request that contains `text` runs, but its reply is lost, and its connection is
    /// silent from then on.
    pub fn lose_reply_to(&self, text: &'static str) {
        self.change(|state| state.doomed = Some(text));
    }

    /// Keeps a copy of the next request that contains `text`, for [`repeat_to`](Self::repeat_to).
    pub fn record(&self, text: &'static str) {
        self.change(|state| state.to_record = Some(text));
    }

    /// Runs the recorded request again, as if an earlier copy of it had been delayed until now.
    pub fn repeat_to(&self, server: &Server) {
        let mut recorded = std::mem::take(&mut self.shared.state.lock().unwrap().recorded);
        server.run(take_command(&mut recorded).expect("a request was recorded"));
    }

    /// Answers in the server's place, with `reply`, each command that contains `text`, and to those
    /// sent with it.
    pub fn answer(&self, text: &'static str, reply: &'static str) {
        self.change(|state| state.answers.push((text, reply)));
    }

    /// Replaces `text` in every reply, all of which must be text.
    pub fn reword(&self, text: &'static str, with: &'static str) {
        self.change(|state| state.rewording = Some((text, with)));
    }

    /// Replaces `text` in every reply, in another way on each connection.
    pub fn vary(&self, text: &'static str) {
        self.change(|state| state.varying = Some(text));
    }

    /// Closes every connection, and each new one until [`mend`](Self::mend).
    pub fn cut(&self) {
        self.change(|state| {
            state.is_cut = true;
            state.pipes.drain(..).for_each(|pipe| pipe.close());
        });
    }

    /// Every connection stays open and passes nothing, for good. So does each new one until
    /// [`mend`](Self::mend).
    pub fn silence(&self) {
        self.change(|state| {
            state.is_silent = true;
            state.pipes.iter().for_each(|pipe| pipe.is_silent.store(true, SeqCst));
        });
    }

    pub fn mend(&self) {
        self.change(|state| {
            *state = State { pipes: std::mem::take(&mut state.pipes), ..State::default() }
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state.lock().unwrap());
        self.shared.changed.notify_all();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.mend();
        self.cut();
        self.change(|state| state.is_stopped = true);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl Pipe {
    fn start(self: Arc<Self>, shared: &Arc<Shared>) {
        let _ = (self.client.set_nodelay(true), self.server.set_nodelay(true));
        let (queue, replies) = mpsc::channel();
        let (pipe, state) = (self.clone(), shared.clone());
        thread::spawn(move || pipe.pass_requests(&state));
        let (pipe, state) = (self.clone(), shared.clone());
        thread::spawn(move || pipe.pass_replies(&state, &replies));
        thread::spawn(move || {
            each_chunk(&self.server, |chunk| {
                self.is_silent.fetch_or(self.is_doomed.load(SeqCst), SeqCst);
                let _ = queue.send((Instant::now(), chunk.to_vec()));
            });
        });
    }

    fn pass_requests(&self, shared: &Shared) {
        // A long pipeline comes in several chunks. If one that is answered ends within a command,
        // this is the reply and the start of that command.
        let mut unfinished: Option<(&str, Vec<u8>)> = None;
        each_chunk(&self.client, |chunk| {
            if self.is_silent.load(SeqCst) {
                return;
            }
            let has = |text: &str| chunk.windows(text.len()).any(|it| it == text.as_bytes());
            let mut state = shared.state.lock().unwrap();
            state.has_held_a_request |= state.holds_requests;
            let mut state = shared.changed.wait_while(state, |it| it.holds_requests).unwrap();
            self.is_doomed.fetch_or(state.doomed.take_if(|text| has(text)).is_some(), SeqCst);
            if state.to_record.take_if(|text| has(text)).is_some() {
                state.recorded = chunk.to_vec();
            }
            let answer = state.answers.iter().find(|(text, _)| has(text)).map(|(_, reply)| *reply);
            drop(state);
            let _ = match unfinished.take().or(answer.map(|reply| (reply, Vec::new()))) {
                Some((reply, mut unread)) => {
                    unread.extend(chunk);
                    let count = std::iter::from_fn(|| take_command(&mut unread)).count();
                    unfinished = (!unread.is_empty()).then_some((reply, unread));
                    (&self.client).write_all(format!("{reply}\r\n").repeat(count).as_bytes())
                }
                None => (&self.server).write_all(chunk),
            };
        });
        let _ = self.server.shutdown(Shutdown::Write);
    }

    fn pass_replies(&self, shared: &Shared, replies: &mpsc::Receiver<(Instant, Vec<u8>)>) {
        for (arrived, mut chunk) in replies {
            let State { delay, rewording, varying, .. } = *shared
                .changed
                .wait_while(shared.state.lock().unwrap(), |state| state.holds_replies)
                .unwrap();
            if let Some((text, with)) = rewording {
                chunk = String::from_utf8_lossy(&chunk).replace(text, with).into();
            }
            if let Some(text) = varying.filter(|it| String::from_utf8_lossy(&chunk).contains(it)) {
                let port = self.server.local_addr().map_or(0, |address| address.port());
                let own = format!("{port:0width$}", width = text.len());
                chunk = String::from_utf8_lossy(&chunk).replace(text, &own).into();
            }
            thread::sleep(delay.saturating_sub(arrived.elapsed()));
            if !self.is_silent.load(SeqCst) {
                let _ = (&self.client).write_all(&chunk);
            }
        }
        if !self.is_silent.load(SeqCst) {
            self.close();
        }
    }

    fn close(&self) {
        let _ = (self.client.shutdown(Shutdown::Both), self.server.shutdown(Shutdown::Both));
    }
}

fn each_chunk(mut stream: &TcpStream, mut handle: impl FnMut(&[u8])) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        handle(&buffer[..length]);
    }
}

/// Removes the first command from `bytes` if it is whole, and returns its words.
fn take_command(bytes: &mut Vec<u8>) -> Option<Vec<Vec<u8>>> {
    let words: Vec<Vec<u8>> =
        redis::from_redis_value(redis::parse_redis_value(bytes).ok()?).ok()?;
    bytes.drain(..redis::Cmd::new().arg(&words).get_packed_command().len());
    Some(words)
}
