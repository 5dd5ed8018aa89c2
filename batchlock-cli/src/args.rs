//! The command line. Its doc comments are the text of `--help`.

use std::ffi::OsString;
use std::time::Duration;

use batchlock::{Builder, Locker};
use clap::{ArgGroup, Parser, Subcommand, ValueEnum};

use crate::failure::{Failure, USAGE};

const EXAMPLES: &str = "Examples:
  export REDIS_URL=redis://localhost
  batchlock run --wait 0s report -- ./report.sh    Skip it if it is running anywhere
  batchlock run --once-per 50s mail -- ./mail.sh   Skip it if it began anywhere in the last 50s
  batchlock list order:                            Who holds keys that start with \"order:\"?
  batchlock show order:7                           Who holds it, and who waits?
  batchlock release order:7                        Free a stuck key";

const RUN_NOTES: &str = "The command gets its fences in BATCHLOCK_FENCES, a JSON object by key, \
and with one key also in BATCHLOCK_FENCE. BATCHLOCK_FENCE_TOKEN is for batchlock_fence in SQL.

Signals are passed on to the command's process group, and Ctrl-Z is ignored. That whole group has \
ended before the keys can go to another holder: it gets SIGTERM \
and then SIGKILL if it outlasts the command, if the lease is not renewed, or if batchlock is killed.

Exit status:
  the command's, or 128 plus the signal that ended it or the wait
  75        a key was still busy, or a rate used up, when the wait ended
  69        Redis cannot be used
  70        the lock was lost, or --max-hold stopped the command
  126, 127  the command cannot be run, or was not found
  2         the arguments are not valid
  71        a system call failed

Examples:
  batchlock run account:1 account:2 -- ./transfer.sh 1 2
  batchlock run --shared tenant:7 --permit backups --limit 3 -- ./backup.sh 7
  batchlock run --permit partner --limit 100 --per 1m --weight 5 -- ./five-calls.sh";

const RELEASE_NOTES: &str = "A live holder goes on working until its next renewal, within a third \
of its lease. Stop it first if you can.";

const CHECK_NOTES: &str =
    "Exit status: 0 if all is well, 1 after a warning, and 69 if Redis cannot be used.";

const SQL_NOTES: &str = "It needs no Redis, and the migration is safe to run again.

Examples:
  batchlock sql postgres | psql shop
  batchlock sql mysql > migrations/7_batchlock.sql";

/// Takes, shows and frees batchlock's locks in Redis
#[derive(Parser)]
#[command(name = "batchlock", version, after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub server: Server,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command while holding keys, as flock does
    #[command(after_help = RUN_NOTES)]
    Run(Run),
    /// List the held keys, and their holders
    List {
        /// Only the keys that start with this text
        #[arg(value_name = "PREFIX", default_value = "", hide_default_value = true)]
        start: String,
        /// The most keys to list
        #[arg(long, value_name = "N", default_value_t = 1000)]
        limit: usize,
        /// Print JSON in place of a table
        #[arg(long)]
        json: bool,
    },
    /// Show one key's holders, and the first waiter in each process
    Show {
        /// The key, without --prefix
        key: String,
        /// Print JSON in place of tables
        #[arg(long)]
        json: bool,
    },
    /// Free keys whoever holds them, and say whose they were
    #[command(after_help = RELEASE_NOTES)]
    Release {
        /// The keys, without --prefix
        #[arg(value_name = "KEY", required = true)]
        keys: Vec<String>,
    },
    /// Try a lock, and name each unsafe or missing setting, with its fix
    #[command(after_help = CHECK_NOTES)]
    Check,
    /// Print the migration that adds batchlock_fence to a database
    #[command(after_help = SQL_NOTES)]
    Sql {
        #[arg(ignore_case = true)]
        database: Database,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Database {
    /// PostgreSQL
    #[value(alias = "postgresql")]
    Postgres,
    /// MySQL or MariaDB
    #[value(alias = "mariadb")]
    Mysql,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("batch").args(["keys", "shared", "permit"]).required(true).multiple(true))]
pub struct Run {
    /// The keys to hold exclusively. With the others, they are taken at once or not at all
    #[arg(value_name = "KEY")]
    pub keys: Vec<String>,
    /// A key to hold beside other readers. May be repeated
    #[arg(long, value_name = "KEY")]
    pub shared: Vec<String>,
    /// A key that up to --limit may hold at once
    #[arg(long, value_name = "KEY", requires = "limit")]
    pub permit: Option<String>,
    /// The most that the weights of the --permit key's holders may add up to
    #[arg(long, value_name = "N", requires = "permit")]
    pub limit: Option<u32>,
    /// How much of the --limit this run takes [default: 1]
    #[arg(long, value_name = "N", requires = "permit")]
    pub weight: Option<u32>,
    /// Makes the --permit a rate: it returns this long after the run began, even if that has not ended
    #[arg(long, value_name = "TIME", requires = "permit", value_parser = duration)]
    pub per: Option<Duration>,
    /// Be busy if a run with the same keys and this option began less than this long ago, on any
    /// host. For cron, choose a little less than the time between ticks
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub once_per: Option<Duration>,
    /// How long to wait for busy keys, such as 0s, 250ms, 5m or forever. If it is given, a Redis that
    /// is down is waited for too [default: 30s, or 0s with --once-per]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub wait: Option<Duration>,
    /// How long the keys outlive a crash. They are renewed while the command runs. On a quorum
    /// whose services have a lease above 10s, give theirs
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub lease: Duration,
    /// The longest that the keys are held. The command is stopped before then
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub max_hold: Option<Duration>,
    /// How long the command has between SIGTERM and SIGKILL, unless the lease ends first
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration)]
    pub kill_after: Duration,
    /// What others see as the holder [default: the command's name]
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// The command and its arguments, after --
    #[arg(value_name = "COMMAND", last = true, required = true)]
    pub command: Vec<OsString>,
}

impl Run {
    /// How long before its keys end the command gets `SIGTERM`.
    pub fn notice(&self) -> Duration {
        self.kill_after.min(self.lease / 4).min(self.max_hold.unwrap_or(Duration::MAX) / 4)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct Server {
    /// redis://user:password@host:6379/0, redis+cluster://host1:6379,host2:6379,
    /// redis+sentinel://host1:26379,host2:26379/name or unix:///path. Write rediss for TLS.
    /// For a quorum, repeat it for each server, or put spaces between the URLs
    #[arg(long, global = true, env = "REDIS_URL", hide_env_values = true)]
    url: Vec<String>,
    /// The text before every key in Redis. It must be the same as your services'
    #[arg(long, global = true, value_name = "TEXT", default_value = "lock:")]
    prefix: String,
    /// How many replicas must confirm a lock
    #[arg(long, global = true, value_name = "N", default_value_t = 0)]
    min_replicas: u32,
    #[cfg(feature = "tls")]
    #[command(flatten)]
    tls: crate::tls::Tls,
}

impl Server {
    /// Makes a locker that neither waits for a grace nor starts one, for looking at locks.
    pub async fn connect(&self) -> Result<Locker, Failure> {
        self.connect_with(self.builder()?.grace(Duration::ZERO)).await
    }

    pub async fn connect_with(&self, builder: Builder) -> Result<Locker, Failure> {
        Ok(match self.urls()?[..] {
            [url] => builder.connect(url).await?,
            ref urls => builder.connect_quorum(urls).await?,
        })
    }

    /// Makes a locker that connects as late as possible, so that a diagnosis can say why connecting
    /// fails.
    pub async fn connect_late(&self) -> Result<Locker, Failure> {
        match self.urls()?[..] {
            [url] => Ok(self.builder()?.grace(Duration::ZERO).connect_lazy(url)?),
            _ => self.connect().await,
        }
    }

    pub fn builder(&self) -> Result<Builder, Failure> {
        let builder = Locker::builder().prefix(&self.prefix).min_replicas(self.min_replicas);
        #[cfg(feature = "tls")]
        let builder = self.tls.apply(builder)?;
        Ok(builder)
    }

    fn urls(&self) -> Result<Vec<&str>, Failure> {
        // clap drops the URLs before the subcommand if more follow it. Locking on only part of a
        // quorum would not be safe.
        let options = std::env::args_os().take_while(|word| word != "--");
        if options.filter(|it| it.as_encoded_bytes().starts_with(b"--url")).count() > self.url.len()
        {
            return Err(Failure::new(USAGE, "give every --url on the same side of the subcommand"));
        }
        let urls = Vec::from_iter(self.url.iter().flat_map(|url| url.split_ascii_whitespace()));
        let missing = "no server is named; give --url redis://host, or set REDIS_URL";
        if urls.is_empty() { Err(Failure::new(USAGE, missing)) } else { Ok(urls) }
    }
}

fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    if text == "forever" { Ok(Duration::MAX) } else { humantime::parse_duration(text) }
}
