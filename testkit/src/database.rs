use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Port, Process, Signal, wait_until};

/// The user and group of a server that root starts. PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Postgres,
    /// MariaDB, or the MySQL whose `mysqld` is named by `MYSQL_SERVER`.
    Mysql,
}

impl Dialect {
    /// The statement that begins a fenced transaction. Its one parameter is the token.
    pub fn fence(self) -> &'static str {
        match self {
            Self::Postgres => "SELECT batchlock_fence($1)",
            Self::Mysql => "CALL batchlock_fence(?)",
        }
    }
}

/// An SQL server of its own, with one empty database. It does not wait for its disk.
pub struct Database {
    pub dialect: Dialect,
    process: Process,
    port: Port,
    folder: TempDir,
}

impl Database {
    pub fn start(dialect: Dialect) -> Self {
        let (port, folder) = (Port::reserve(), tempfile::tempdir().unwrap());
        let process = match dialect {
            Dialect::Postgres => start_postgres(folder.path(), port.number),
            Dialect::Mysql => start_mysql(folder.path(), port.number),
        };
        let mut database = Self { dialect, process, port, folder };
        wait_until("the database answers", || {
            let log = || std::fs::read_to_string(database.folder.path().join("log"));
            assert!(!database.process.has_exited(), "the database stopped: {:?}", log());
            TcpStream::connect(("127.0.0.1", database.port.number)).is_ok()
                && database.try_script("SELECT 1").is_ok()
        });
        database
    }

    pub fn url(&self) -> String {
        match self.dialect {
            Dialect::Postgres => format!("postgres://test@127.0.0.1:{}/postgres", self.port.number),
            Dialect::Mysql => format!("mysql://root@127.0.0.1:{}/test", self.port.number),
        }
    }

    /// The server's command-line client. It prints bare rows, and stops at the first error.
    pub fn client(&self) -> Command {
        let (program, options) = match self.dialect {
            Dialect::Postgres => {
                ("psql".into(), format!("-XqtA -v ON_ERROR_STOP=1 {}", self.url()))
            }
            Dialect::Mysql => (
                mysql_server().map_or("mariadb".into(), |it| it.with_file_name("mysql")),
                format!("--no-defaults -BN -u root -h 127.0.0.1 -P {} test", self.port.number),
            ),
        };
        let mut command = Command::new::<PathBuf>(program);
        command.args(options.split(' '));
        command
    }

    /// Runs a script in the command-line client, and returns what it prints.
    #[track_caller]
    pub fn script(&self, text: &str) -> String {
        self.try_script(text).unwrap()
    }

    pub fn try_script(&self, text: &str) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        output(self.client().stdin(file.reopen().unwrap()))
    }
}

impl Drop for Database {
    /// A PostgreSQL that is killed leaves its shared memory behind.
    fn drop(&mut self) {
        if self.dialect == Dialect::Postgres && !self.process.has_exited() {
            self.process.signal(Signal::QUIT);
            self.process.wait();
        }
    }
}

fn start_postgres(folder: &Path, port: u16) -> Process {
    let is_root = rustix::process::getuid().is_root();
    if is_root {
        std::os::unix::fs::chown(folder, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let command = |program: &str, options: &str| {
        let mut command = Command::new(program);
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(folder).args(options.split(' '));
        command
    };
    output(&mut command("initdb", "-D data -U test -A trust -E UTF8 --no-locale --no-sync"))
        .unwrap();
    let options = format!("-D data -h 127.0.0.1 -p {port} -F -c unix_socket_directories=");
    Process::spawn(command("postgres", &options).stderr(log(folder)))
}

fn start_mysql(folder: &Path, port: u16) -> Process {
    let command = |program: &Path| {
        let mut command = Command::new(program);
        command.current_dir(folder).arg("--no-defaults");
        command.arg(format!("--datadir={}", folder.join("data").display()));
        command.arg(format!("--tmpdir={}", folder.display()));
        command.args(rustix::process::getuid().is_root().then_some("--user=root"));
        command
    };
    let (mut install, mut server);
    if let Some(mysqld) = mysql_server() {
        (install, server) = (command(&mysqld), command(&mysqld));
        install.arg("--initialize-insecure");
        server.args(["--mysqlx=0", "--skip-log-bin"]);
    } else {
        (install, server) = (command("mariadb-install-db".as_ref()), command("mariadbd".as_ref()));
        install.args(["--auth-root-authentication-method=normal", "--skip-test-db"]);
    }
    output(&mut install).unwrap();
    let first_statement = folder.join("init.sql");
    std::fs::write(&first_statement, "CREATE DATABASE test;\n").unwrap();
    server.arg("--init-file").arg(first_statement).arg(format!("--port={port}"));
    server.args(["--bind-address=127.0.0.1", "--innodb-flush-log-at-trx-commit=0"]);
    Process::spawn(server.arg("--socket").arg(folder.join("socket")).stderr(log(folder)))
}

fn mysql_server() -> Option<PathBuf> {
    std::env::var_os("MYSQL_SERVER").map(PathBuf::from)
}

fn log(folder: &Path) -> std::fs::File {
    std::fs::File::create(folder.join("log")).unwrap()
}

/// What the command prints, or its complaint if it fails.
fn output(command: &mut Command) -> Result<String, String> {
    let output =
        command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
