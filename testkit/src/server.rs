use std::path::{Path, PathBuf};
use std::process::Command;

use redis::{FromRedisValue, InfoDict, RedisResult, ToRedisArgs, Value};
use tempfile::TempDir;

use crate::{PATIENCE, Port, Process, wait_until};

/// The least rights that a locker needs. Users have granted these, so they must stay enough.
const LEAST_ACL: &str = "on >secret ~lock:* resetchannels -@all +evalsha +eval +time +exists +mget \
    +set +del +pexpire +pttl +hmget +hset +hdel +hrandfield +scan +asking +cluster|slots \
    +zadd +zrem +zrange +zscore +zcard";
const OPTIONAL_ACL: &str = "&lock:* +publish +subscribe +info +select +wait";

const CLOCK_LIBRARY: &str = "clock.so";

/// `url`, for the user that [`Server::add_user`] adds.
pub fn as_user(url: &str) -> String {
    url.replacen("://", "://app:secret@", 1)
}

/// A Redis server of its own, which saves nothing.
pub struct Server {
    pub process: Process,
    port: Port,
    is_sentinel: bool,
    folder: TempDir,
}

impl Server {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `config` is in the form of `redis.conf`.
    pub fn with(config: &str) -> Self {
        let defaults = "save \"\"\nrepl-diskless-sync-delay 0";
        Self::launch(Port::reserve(), &format!("{defaults}\n{config}"), false)
    }

    /// A replica of the server at `port`, once it has synced.
    pub fn replica_of(port: u16) -> Self {
        let replica = Self::with(&format!("replicaof 127.0.0.1 {port}"));
        wait_until("the replica syncs", || replica.is_synced_replica());
        replica
    }

    pub(crate) fn launch(port: Port, config: &str, is_sentinel: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (number, socket) = (port.number, folder.path().join("socket"));
        let basics = format!("bind 127.0.0.1\nport {number}\nunixsocket {socket:?}\nlogfile log");
        std::fs::write(folder.path().join("config"), format!("{basics}\n{config}\n")).unwrap();
        let mut server =
            Self { process: spawn(folder.path(), is_sentinel), port, is_sentinel, folder };
        server.wait_until_ready();
        server
    }

    /// Restarts the server, with its clock so many seconds ahead from now on. It needs Linux.
    pub fn set_clock_ahead(&mut self, seconds: u32) {
        let folder = self.folder.path();
        std::fs::write(folder.join("clock.c"), include_str!("clock.c")).unwrap();
        let mut compile = Command::new("cc");
        compile.current_dir(folder).args(["-shared", "-fPIC", "clock.c", "-o", CLOCK_LIBRARY]);
        assert!(compile.arg(format!("-DAHEAD={seconds}")).status().unwrap().success());
        self.restart();
    }

    /// Kills the server, and starts it again with no data.
    pub fn restart(&mut self) {
        self.process.kill();
        let _ = std::fs::remove_file(self.folder.path().join("dump.rdb"));
        self.restart_from_snapshot();
    }

    /// Kills the server, and starts it again with what it had at its last `SAVE`.
    pub fn restart_from_snapshot(&mut self) {
        self.process.kill();
        self.process = spawn(self.folder.path(), self.is_sentinel);
        self.wait_until_ready();
    }

    /// Stops a replica from getting anything more from its `primary`, or lets it catch up again.
    pub fn set_lagging(&self, primary: &Self, is_lagging: bool) {
        let (user, password) = if is_lagging { ("nobody", "wrong") } else { ("", "") };
        self.run(("CONFIG", "SET", "masterauth", password));
        self.run(("CONFIG", "SET", "masteruser", user));
        if is_lagging {
            primary.run(("CLIENT", "KILL", "TYPE", "replica"));
        } else {
            // A Sentinel that has promoted it meanwhile has saved the wrong login.
            self.run(("CONFIG", "REWRITE"));
        }
    }

    /// Makes a server whose policy can evict drop every key that it may, and gives it room again.
    pub fn evict(&self) {
        self.run(("CONFIG", "SET", "maxmemory", 1));
        self.run("PING");
        self.run(("CONFIG", "SET", "maxmemory", "1gb"));
    }

    fn wait_until_ready(&mut self) {
        wait_until("the server answers", || {
            if self.process.has_exited() {
                panic!(
                    "the server stopped: {:?}",
                    std::fs::read_to_string(self.folder.path().join("log"))
                );
            }
            self.try_run::<Value>("PING")
                .map_or_else(|error| error.code() == Some("NOAUTH"), |_| true)
        });
    }

    /// Adds a user with the documented rights. It outlasts a restart.
    pub fn add_user(&self, has_optional_rights: bool) {
        let optional = OPTIONAL_ACL.split(' ').filter(|_| has_optional_rights);
        self.run(("ACL", "SETUSER", "app", Vec::from_iter(LEAST_ACL.split(' ').chain(optional))));
        self.run(("CONFIG", "REWRITE"));
    }

    /// Makes a cluster of one, out of a server with `cluster-enabled yes`.
    pub fn serve_every_slot(&self) {
        self.run(("CLUSTER", "ADDSLOTS", Vec::from_iter(0..16384)));
        wait_until("it serves", || self.try_run::<u8>(("EXISTS", "a")).is_ok());
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port())
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    /// Runs a command given as a tuple, such as `("GET", key)`.
    #[track_caller]
    pub fn get<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> T {
        self.try_run(command).unwrap()
    }

    #[track_caller]
    pub fn run(&self, command: impl ToRedisArgs) {
        self.get::<Value>(command);
    }

    /// Goes by socket, so that the server's TCP connections are all the locker's.
    pub fn try_run<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> RedisResult<T> {
        let client = redis::Client::open(format!("unix://{}", self.socket().display()))?;
        let mut connection = client.get_connection()?;
        connection.set_read_timeout(Some(PATIENCE))?;
        redis::Cmd::new().arg(command).query(&mut connection)
    }

    pub fn info<T: FromRedisValue>(&self, field: &str) -> Option<T> {
        self.try_run::<InfoDict>(("INFO", "all")).ok()?.get(field)
    }

    /// How often a command has run, also from scripts.
    pub fn calls(&self, command: &str) -> u64 {
        let stats = self.info::<String>(&format!("cmdstat_{command}"));
        stats.map_or(0, |stats| stats.split([',', '=']).nth(1).unwrap().parse().unwrap())
    }

    pub fn script_calls(&self) -> u64 {
        self.calls("evalsha") + self.calls("eval")
    }

    /// Every key but batchlock's helpers, sorted.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<_> =
            self.raw_keys().into_iter().filter_map(|key| String::from_utf8(key).ok()).collect();
        keys.sort();
        keys
    }

    pub fn raw_keys(&self) -> Vec<Vec<u8>> {
        self.get(("KEYS", "*"))
    }

    /// One line of `CLIENT LIST` for each TCP connection.
    pub fn clients(&self) -> Vec<String> {
        let list: String = self.get(("CLIENT", "LIST"));
        list.lines().filter(|line| line.contains(" addr=127.")).map(String::from).collect()
    }

    pub fn is_primary(&self) -> bool {
        self.info::<String>("role").is_some_and(|role| role == "master")
    }

    pub fn is_synced_replica(&self) -> bool {
        self.info::<String>("master_link_status").is_some_and(|status| status == "up")
    }
}

fn spawn(folder: &Path, is_sentinel: bool) -> Process {
    let binary = std::env::var_os("REDIS_SERVER").unwrap_or_else(|| "redis-server".into());
    let (mut command, clock) = (Command::new(binary), folder.join(CLOCK_LIBRARY));
    command.envs(clock.exists().then_some(("LD_PRELOAD", clock)));
    Process::spawn(
        command.current_dir(folder).arg("config").args(is_sentinel.then_some("--sentinel")),
    )
}
