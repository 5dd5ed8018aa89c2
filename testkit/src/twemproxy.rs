use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;

use crate::{Port, Process, Server, wait_until};

/// A sharding proxy in front of two servers. It sends a script to the shard of its first key.
pub struct Twemproxy {
    _process: Process,
    pub shards: [Server; 2],
    /// The proxy's port, and the port for its statistics.
    ports: [Port; 2],
    _folder: TempDir,
}

impl Twemproxy {
    pub fn start() -> Self {
        let (shards, ports) =
            ([(); 2].map(|()| Server::start()), [(); 2].map(|()| Port::reserve()));
        let ([port, stats], folder) =
            (ports.each_ref().map(|it| it.number), tempfile::tempdir().unwrap());
        let mut config = format!("pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  servers:\n");
        for (name, shard) in ["one", "two"].iter().zip(&shards) {
            config += &format!("    - 127.0.0.1:{}:1 {name}\n", shard.port());
        }
        std::fs::write(folder.path().join("config"), config).unwrap();
        let mut command =
            Command::new(std::env::var_os("TWEMPROXY").unwrap_or("nutcracker".into()));
        command.current_dir(&folder).args(["-c", "config", "-o", "log", "-a", "127.0.0.1"]);
        let process = Process::spawn(command.args(["-s", &stats.to_string()]));
        wait_until("the proxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { _process: process, shards, ports, _folder: folder }
    }

    pub fn port(&self) -> u16 {
        self.ports[0].number
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }
}
