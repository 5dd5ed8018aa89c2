use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;

use crate::{PATIENCE, Process, Server, Signal};

/// The command for an example, on `server` or else on the memory store. `cargo test` builds the
/// examples, unless it is given `--test`.
pub fn example(name: &str, server: Option<&Server>) -> Command {
    let test = std::env::current_exe().unwrap();
    let mut command = Command::new(test.parent().unwrap().with_file_name("examples").join(name));
    command.env_remove("REDIS_URL").envs(server.map(|server| ("REDIS_URL", server.url())));
    command
}

/// An example that serves HTTP.
pub struct Service {
    process: Process,
    address: String,
}

impl Service {
    pub fn start(command: &mut Command) -> Self {
        let process = Process::spawn(command.env("PORT", "0"));
        let mut lines = std::iter::from_fn(|| process.line());
        let listening = lines.find(|it| it.starts_with("Listening")).expect("the service starts");
        Self { address: listening.rsplit(' ').next().unwrap().to_owned(), process }
    }

    /// Returns the response's status.
    pub fn post(&self, path: &str, json: &str) -> u16 {
        self.send("POST", path, json).0
    }

    /// Returns the response's status and its body.
    pub fn send(&self, method: &str, path: &str, json: &str) -> (u16, String) {
        let mut response = String::new();
        self.begin(method, path, json).read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    /// Sends a request, and does not wait for its response.
    pub fn begin(&self, method: &str, path: &str, json: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let headers = "host: test\r\nconnection: close\r\ncontent-type: application/json";
        let length = json.len();
        write!(
            stream,
            "{method} {path} HTTP/1.1\r\n{headers}\r\ncontent-length: {length}\r\n\r\n{json}"
        )
        .unwrap();
        stream
    }

    /// Returns once the service has dropped the request unanswered.
    pub fn hang_up(mut client: TcpStream) {
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap(), 0, "the request was answered");
    }

    pub fn stop(mut self) {
        self.process.signal(Signal::TERM);
        assert_eq!(self.process.line().unwrap(), "Stopped with no key held.");
        assert!(self.process.wait().success());
    }
}
