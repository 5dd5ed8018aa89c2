use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::api::locker::Defaults;
use crate::api::metrics;
use crate::api::reporter::Reporter;
use crate::driver::{self, Clock, InProcess, Store};
use crate::engine::{self, Engine, Settings};
use crate::input::{limits, quorum};
use crate::store::record::Identity;
use crate::store::redis::{Backends, ConnectOptions, Login, Provider, Setup};
use crate::store::{Quorum, since_1970};
use crate::{Backoff, Error, Locker, MemoryStore, Result};

const MEMORY_URL: &str = "memory://";

/// Configures a [`Locker`]. Made by [`Locker::builder`].
///
/// ```
/// use std::time::Duration;
///
/// # #[tokio::main] async fn main() -> batchlock::Result<()> {
/// let locker = batchlock::Locker::builder()
///     .prefix("shop:lock:")
///     .wait(Duration::from_secs(2))
///     .connect("memory://")
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    prefix: String,
    defaults: Defaults,
    response_timeout: Duration,
    backoff: Backoff,
    clock: Clock,
    redis: ConnectOptions,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            prefix: "lock:".to_owned(),
            defaults: Defaults {
                lease: Duration::from_secs(10),
                wait: Duration::from_secs(30),
                keep: Duration::ZERO,
                max_keys: 10_000,
                quorum: Quorum::ONE,
            },
            response_timeout: Duration::from_secs(3),
            backoff: Backoff::default(),
            clock: Clock(None),
            redis: ConnectOptions::default(),
        }
    }

    /// The text put before every key in Redis. The default is `"lock:"`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// How long keys outlive a holder that crashed. The default is 10 s, and the least 100 ms.
    ///
    /// A live holder's keys are renewed, so the lease does not limit how long it may work. All the
    /// lockers of a [quorum](Self::connect_quorum) must have the same.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.defaults.lease = lease;
        self
    }

    /// How long a request waits for busy keys. The default is 30 s; [`Duration::MAX`] is for ever.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.defaults.wait = wait;
        self
    }

    /// How long keys stay with this locker for its next requests. The default is zero.
    ///
    /// It is cut to a third of each request's lease. Read what [`Request::keep`](crate::Request::keep)
    /// trades before you set it.
    pub fn keep(mut self, keep: Duration) -> Self {
        self.defaults.keep = keep;
        self
    }

    /// How long a server may give no usable answer before the requests that need it fail with
    /// [`Unavailable`](crate::ErrorKind::Unavailable). The default is 3 s.
    ///
    /// The locker reconnects and resends meanwhile. Time spent behind other work does not count.
    /// A request that already waits for a holder keeps its place, and fails only if its
    /// [`wait`](Self::wait) ends first.
    pub fn response_timeout(mut self, timeout: Duration) -> Self {
        self.response_timeout = timeout;
        self
    }

    /// The most distinct keys in one batch. The default is 10,000.
    ///
    /// Redis serves nobody else while it takes a batch, for a few microseconds a key.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.defaults.max_keys = max_keys;
        self
    }

    /// The pause between attempts when no wake-up can come.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.backoff = backoff;
        self
    }

    /// How many replicas must confirm a grant or a renewal before it counts. The default is 0.
    ///
    /// A lock survives a failover only if the promoted replica has it. The replicas have up to
    /// three quarters of the [response timeout](Self::response_timeout), and at most half the
    /// lease (a third, to renew). If too few confirm, that is an outage: a request fails with
    /// [`Unavailable`](crate::ErrorKind::Unavailable), and a holder loses its lock when its lease
    /// ends.
    pub fn min_replicas(mut self, replicas: u32) -> Self {
        self.redis.min_replicas = replicas;
        self
    }

    /// Runs the locker on this runtime, which needs its I/O and time drivers, and not on a thread
    /// of its own.
    ///
    /// That saves a thread hop for each lock. In return, blocking the runtime stops renewal, and
    /// shutting it down closes the locker.
    ///
    /// In a test under `start_paused`, pass `Handle::current()` to an in-memory locker, which then
    /// follows the paused clock.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.clock = Clock(Some(runtime));
        self
    }

    /// The login for Redis, in place of the URL's. With only a password, leave `username` empty.
    pub fn credentials(mut self, username: impl Into<String>, password: impl Into<String>) -> Self {
        self.redis.login = Some(Login { username: username.into(), password: password.into() });
        self.redis.provider = None;
        self
    }

    /// Asks `provider` for the username and password before each new connection to Redis, in place
    /// of a fixed login. This is for short-lived tokens.
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// let locker = batchlock::Locker::builder()
    ///     .credentials_provider(|| async {
    ///         let token = std::fs::read_to_string("/run/secrets/redis-token")?;
    ///         Ok::<_, std::io::Error>(("app".to_owned(), token))
    ///     })
    ///     .connect("redis://localhost")
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// It runs on threads and a tokio runtime of its own, so it may block without delaying any
    /// renewal. If it fails, panics, takes over half the [response
    /// timeout](Self::response_timeout) or gives a login that is refused, that counts as an outage.
    /// It is then asked again many times a second, so it should cache its token.
    pub fn credentials_provider<F, E>(
        mut self,
        provider: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: Display,
    {
        self.redis.provider = Some(Provider::new(provider));
        self
    }

    /// The login for the Sentinels themselves, in place of the URL's `sentinel_user` and
    /// `sentinel_pass`.
    #[cfg(feature = "sentinel")]
    pub fn sentinel_credentials(
        mut self,
        username: impl Into<String>,
        password: impl Into<String>,
    ) -> Self {
        self.redis.sentinel_login =
            Some(Login { username: username.into(), password: password.into() });
        self
    }

    /// The certificates to trust, in PEM form, in place of the system's roots. One may be a server's
    /// own, self-signed certificate.
    #[cfg(feature = "tls")]
    pub fn tls_roots(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.redis.tls.roots = Some(pem.into());
        self
    }

    /// A client certificate chain and its private key, in PEM form.
    #[cfg(feature = "tls")]
    pub fn tls_identity(
        mut self,
        chain_pem: impl Into<Vec<u8>>,
        key_pem: impl Into<Vec<u8>>,
    ) -> Self {
        self.redis.tls.identity = Some((chain_pem.into(), key_pem.into()));
        self
    }

    /// The name that every server's certificate must have, in place of the host that it is reached
    /// by. This is for cluster nodes and Sentinels that announce IP addresses.
    #[cfg(feature = "tls")]
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.redis.tls.server_name = Some(name.into());
        self
    }

    /// Trusts any certificate, as `#insecure` or `?ssl_cert_reqs=none` in the URL does.
    ///
    /// Whoever can intercept the connection can then read the password, and grant any lock.
    #[cfg(feature = "tls")]
    pub fn tls_insecure(mut self) -> Self {
        self.redis.tls.is_insecure = true;
        self
    }

    /// Connects, and checks that Redis can be used. [`Locker::connect`] lists the forms of URL.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a bad URL or setting, `Unavailable` if Redis cannot be reached, and
    /// `Rejected` if it refuses the login, the certificate or the scripts, or is a replica, a
    /// sharding proxy or older than Redis 6.2. A server that says "not now" is given the response
    /// timeout to recover.
    pub async fn connect(self, url: impl AsRef<str>) -> Result<Locker> {
        reach(self.connect_lazy(url)?).await
    }

    /// Connects to three or more independent servers, and holds a key while a majority of all of
    /// them says so. While a minority is slow, dead or restarted empty, no leases overlap, requests
    /// go on, and holds survive.
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// let urls = ["redis://locks-a", "redis://locks-b", "redis://locks-c"];
    /// let locker = batchlock::Locker::builder().connect_quorum(urls).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// **Every locker of a quorum must have the same [`lease`](Self::lease)**, since that is how
    /// long a server that has restarted is distrusted. A request may have a shorter one. A locker
    /// on just one of the servers does not exclude a quorum.
    ///
    /// A quorum has exclusive keys only. The other modes, `lock_any`, `detach`, `resume`, `try_set`
    /// and a request's `keep` are `InvalidInput`, and this builder's [`keep`](Self::keep) is unused.
    ///
    /// # Errors
    ///
    /// - `InvalidInput`: fewer than 3 URLs or more than 32, one server named twice, a cluster, a
    ///   Sentinel, [`min_replicas`](Self::min_replicas), or a bad URL or setting.
    /// - `Unavailable`: no majority can be reached.
    /// - `Rejected`: any server says no, as for [`connect`](Self::connect), or denies `INFO`.
    pub async fn connect_quorum(
        mut self,
        urls: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Locker> {
        let urls = Vec::from_iter(urls.into_iter().map(|url| url.as_ref().to_owned()));
        quorum::check_urls(&urls)?;
        self.defaults.quorum = Quorum::new(urls.len(), self.defaults.lease);
        self.defaults.keep = Duration::ZERO;
        reach(self.on_redis(&urls)?).await
    }

    /// Makes a locker that connects when it is first used. It needs no runtime to be made.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a bad URL or setting.
    pub fn connect_lazy(self, url: impl AsRef<str>) -> Result<Locker> {
        if url.as_ref().trim_ascii() == MEMORY_URL {
            self.in_memory()
        } else {
            self.on_redis(&[url])
        }
    }

    /// Makes a locker with a store of its own in this process, as [`Locker::in_memory`] does.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a bad setting.
    pub fn in_memory(self) -> Result<Locker> {
        self.memory_store(&MemoryStore::new())
    }

    /// Makes a locker on `store`. To the other lockers there it is another process, and as on Redis
    /// it meets only those with the same prefix.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a bad setting.
    pub fn memory_store(self, store: &MemoryStore) -> Result<Locker> {
        self.start(|Setup { prefix, identity, signals, .. }| {
            Ok(Store::Memory(InProcess::new(store.0.clone(), identity, &prefix, signals)))
        })
    }

    fn on_redis(self, urls: &[impl AsRef<str>]) -> Result<Locker> {
        let quorum = self.defaults.quorum;
        self.start(|setup| Ok(Store::Redis(Arc::new(Backends::new(urls, quorum, &setup)?))))
    }

    fn start(self, open: impl FnOnce(Setup) -> Result<Store>) -> Result<Locker> {
        self.check()?;
        let Self { prefix, defaults, response_timeout, backoff, clock, redis } = self;
        let mut id = [0; 12];
        getrandom::fill(&mut id).map_err(Error::no_randomness)?;
        let (identity, reporter) = (Arc::new(Identity::new(id)), Reporter::new());
        let (report, signals) = mpsc::unbounded_channel();
        let store = open(Setup {
            prefix: prefix.clone(),
            options: redis,
            response_timeout,
            identity: identity.clone(),
            signals: report,
            reporter: reporter.clone(),
        })?;
        let now = clock.now();
        let settings = Settings {
            identity: identity.clone(),
            prefix,
            quorum: defaults.quorum,
            response_timeout,
            window: engine::WINDOW,
            beat: engine::BEAT,
            least_stay: engine::BEAT,
            backoff,
            server_time: match &store {
                Store::Memory(memory) => memory.time(now),
                Store::Redis(_) => since_1970(),
            },
            seed: fastrand::u64(..),
        };
        metrics::describe();
        let engine = driver::start(Engine::new(settings, now), store, signals, clock, reporter)?;
        Ok(Locker::new(engine, identity, defaults))
    }

    fn check(&self) -> Result<()> {
        if self.defaults.max_keys == 0 {
            return Err(Error::invalid("max_keys is 0, but must be at least 1"));
        }
        limits::check_length("prefix", &self.prefix)?;
        limits::check_lease(self.defaults.lease)?;
        limits::check_span("response_timeout", self.response_timeout)
    }
}

async fn reach(locker: Locker) -> Result<Locker> {
    locker.engine().reach().receive().await?;
    locker.ping().await?;
    Ok(locker)
}
