use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::input::limits;
use super::locker::Locker;
use super::memory_store::MemoryStore;
use super::on_lost::OnLost;
use super::shared_locker::Defaults;
use crate::driver::{self, Clock, Stores};
use crate::engine::Engine;
use crate::manager::{Backoff, Options};
use crate::protocol::{Error, Feature, Identity, Result, SignalSender, Store, StoreId};
use crate::replication::Quorum;
use crate::stores::{
    ConnectOptions, Login, MemoryConnection, Provider, RecoveryOptions, StoreSettings, open_redis,
};
use crate::support::{Reporter, Roaming, metrics};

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
    recovery: RecoveryOptions,
    redis: ConnectOptions,
}

impl Locker {
    /// Connects with the default settings, and checks that Redis can be used.
    ///
    /// | URL | Connects to |
    /// |---|---|
    /// | `redis://user:password@host:6379/0` | one server, or the cluster that it belongs to |
    /// | `redis+cluster://host1:6379,host2:6379` | a cluster |
    /// | `redis+sentinel://host1:26379,host2:26379/name/0` | the primary called `name` |
    /// | `unix:///run/redis.sock?db=0&user=u&pass=p` | one server, by socket |
    /// | `memory://` | nothing: see [`in_memory`](Self::in_memory) |
    ///
    /// Write `rediss` for TLS, which needs the `tls` feature. `valkey` and `valkeys` mean the same
    /// as `redis` and `rediss`. For several independent servers, see [`Builder::connect_quorum`].
    ///
    /// # Errors
    ///
    /// As for [`Builder::connect`].
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(url).await
    }

    /// A locker with a store of its own in this process, for tests.
    ///
    /// It behaves as one on Redis does, but excludes only its own clones. To play several processes
    /// or an outage, use a [`MemoryStore`].
    ///
    /// # Panics
    ///
    /// If the system cannot start a thread. [`Builder::in_memory`] returns that as an error.
    pub fn in_memory() -> Self {
        Self::builder().in_memory().expect("the default settings are valid")
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl Builder {
    fn new() -> Self {
        Self {
            prefix: "lock:".to_owned(),
            defaults: Defaults {
                options: Options {
                    lease: Duration::from_secs(10),
                    wait: Duration::from_secs(30),
                    max_hold: None,
                    keep: Duration::ZERO,
                    label: "".into(),
                },
                on_lost: OnLost::default(),
                max_keys: 10_000,
            },
            response_timeout: Duration::from_secs(3),
            backoff: Backoff::default(),
            clock: Clock(None),
            recovery: RecoveryOptions::default(),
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
    /// lockers of a [quorum](Self::connect_quorum) must have the same lease.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.defaults.options.lease = lease;
        self
    }

    /// How long new locks pause after Redis may have forgotten some, through a restart, a failover
    /// or an eviction. The default is 10 s, or on a [quorum](Self::connect_quorum) the
    /// [`lease`](Self::lease). This takes precedence over `?grace=10s` in the URL.
    ///
    /// Holders put their keys back meanwhile, and go on. One that cannot reach Redis loses its lock
    /// when its lease ends, so **set this to the longest lease that any locker uses**. A request
    /// waits through the pause, or fails with [`Unavailable`](crate::ErrorKind::Unavailable) when
    /// both its [`wait`](Self::wait) and the [response timeout](Self::response_timeout) are up.
    ///
    /// With zero, this locker ignores every pause, and can take a key that someone still holds.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.recovery.grace = Some(grace);
        self
    }

    /// Goes on granting locks on a server that is evicting keys, as `?eviction=allow` in the URL
    /// does. An evicted lock can then have a second holder until the first notices.
    ///
    /// By default each eviction starts a [`grace`](Self::grace), so a server that keeps evicting
    /// grants nothing.
    pub fn allow_eviction(mut self) -> Self {
        self.recovery.allows_eviction = true;
        self
    }

    /// How long a request waits for busy keys. The default is 30 s. [`Duration::MAX`] waits for ever,
    /// also through an outage.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.defaults.options.wait = wait;
        self
    }

    /// What happens to a running body when its lock is lost, unless its request says otherwise. The
    /// default is [`OnLost::Cancel`].
    pub fn on_lost(mut self, on_lost: OnLost) -> Self {
        self.defaults.on_lost = on_lost;
        self
    }

    /// The [`max_hold`](crate::Request::max_hold) of every request that sets none, so that a body
    /// which hangs cannot keep its keys for ever. By default there is no limit.
    ///
    /// A holder that is meant to last, such as a leader, then needs `max_hold = "forever"`, or
    /// [`Duration::MAX`]. Any limit also turns [`keep`](Self::keep) off, so a request that is to keep
    /// its keys needs the same.
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.defaults.options.set_max_hold(max_hold);
        self
    }

    /// How long keys stay with this locker for its next requests. The default is zero.
    ///
    /// It is cut to a third of each request's lease. Read what
    /// [`Request::keep`](crate::Request::keep) trades before you set it.
    pub fn keep(mut self, keep: Duration) -> Self {
        self.defaults.options.keep = keep;
        self
    }

    /// How long a server may give no usable answer before the requests that need it fail with
    /// [`Unavailable`](crate::ErrorKind::Unavailable). The default is 3 s.
    ///
    /// The locker reconnects and resends meanwhile. Time spent behind other work does not count.
    /// A request that already waits for a holder, or that waits for ever, keeps its place. It fails
    /// only if its [`wait`](Self::wait) ends first. The same is true of this locker's requests that
    /// are queued behind it for the same key.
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
    /// The [`grace`](Self::grace) keeps a failover safe without this. It adds safety against rivals
    /// that ignore the grace, and keeps [`try_set`](Locker::try_set) keys through a failover.
    ///
    /// The replicas have up to three quarters of the [response timeout](Self::response_timeout), and
    /// at most half the lease (a third, to renew). If too few confirm, that is an outage: a request
    /// fails with [`Unavailable`](crate::ErrorKind::Unavailable), and a holder loses its lock when
    /// its lease ends.
    pub fn min_replicas(mut self, replicas: u32) -> Self {
        self.redis.min_replicas = replicas;
        self
    }

    /// Runs the locker on this runtime, which needs its I/O and time drivers, and not on a thread
    /// of its own.
    ///
    /// That saves a thread, and a hop between threads for a lock that is taken only now and then. In
    /// return, blocking the runtime stops renewal, and shutting it down closes the locker.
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
    /// The provider runs on threads and a tokio runtime of its own, so it may block without
    /// delaying any renewal. If it fails, panics, takes over half the [response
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

    /// The certificates to trust, in PEM form, in place of the system's roots. One may be a
    /// server's own, self-signed certificate.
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
    /// If a [`grace`](Self::grace) is running, this waits for its end, so that a first request does
    /// not fail. For a new server on this machine that takes half a second.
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

    /// Connects to three or more independent servers, and holds a key while a majority of all those
    /// servers has granted it. While a minority is slow, dead or restarted empty, no leases
    /// overlap, requests go on, and holds survive.
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// let urls = ["redis://locks-a", "redis://locks-b", "redis://locks-c"];
    /// let locker = batchlock::Locker::builder().connect_quorum(urls).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// **Every locker of a quorum must have the same [`lease`](Self::lease)**, since that is also
    /// the [`grace`](Self::grace) of a server that restarts, unless you set one. A request may have
    /// a shorter lease. A locker on just one of the servers does not exclude a quorum.
    ///
    /// A quorum has exclusive keys only. The other modes, `lock_any`, `detach`, `resume`, `try_set`
    /// and a request's `keep` are `InvalidInput`, and this builder's [`keep`](Self::keep) is
    /// unused.
    ///
    /// # Errors
    ///
    /// - `InvalidInput`: fewer than 3 URLs or more than 32, one server named twice, a cluster, a
    ///   Sentinel, [`min_replicas`](Self::min_replicas), or a bad URL or setting.
    /// - `Unavailable`: no majority can be reached.
    /// - `Rejected`: any server says no, as for [`connect`](Self::connect), or denies `INFO`.
    pub async fn connect_quorum(self, urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Locker> {
        reach(self.connect_quorum_lazy(urls)?).await
    }

    /// Makes a locker on a [quorum](Self::connect_quorum) that connects when it is first used.
    ///
    /// A server that then turns out unfit has no vote, which shows only once too few are left.
    /// `connect_quorum` and `batchlock check` name it at once.
    ///
    /// # Errors
    ///
    /// Each `InvalidInput` of `connect_quorum` that shows in the URLs and settings.
    pub fn connect_quorum_lazy(self, urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Locker> {
        let urls = Vec::from_iter(urls.into_iter().map(|url| url.as_ref().to_owned()));
        Quorum::check_size(urls.len())?;
        if urls.iter().any(|url| url.trim_ascii().starts_with("memory:")) {
            return Err(Error::invalid(
                "a quorum cannot include the memory store; name Redis servers",
            ));
        }
        self.on_redis(&urls)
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
            self.on_redis(&[url.as_ref().to_owned()])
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
        self.start(|settings, _, signals| {
            Ok(vec![Box::new(MemoryConnection::new(store.0.clone(), settings, signals(0)))])
        })
    }

    fn on_redis(self, urls: &[String]) -> Result<Locker> {
        self.start(|settings, options, signals| open_redis(urls, &settings, options, signals))
    }

    /// `open` makes the stores. It is given the signal channel for the store at each position.
    fn start(
        self,
        open: impl FnOnce(
            StoreSettings,
            &ConnectOptions,
            &dyn Fn(usize) -> SignalSender,
        ) -> Result<Vec<Box<dyn Store>>>,
    ) -> Result<Locker> {
        self.check()?;
        let Self { prefix, mut defaults, response_timeout, backoff, clock, recovery, redis } = self;
        let mut id = [0; 12];
        getrandom::fill(&mut id).map_err(Error::no_randomness)?;
        let (identity, reporter) = (Arc::new(Identity::new(id)), Reporter::new());
        let (channel, signals) = mpsc::unbounded_channel();
        let sender =
            |position| SignalSender { store: StoreId(position as u8), channel: channel.clone() };
        let roaming = Roaming::new(clock.0.is_none());
        let settings = StoreSettings {
            prefix: prefix.clone(),
            lease: defaults.options.lease,
            recovery,
            response_timeout,
            identity: identity.clone(),
            reporter: reporter.clone(),
            roaming: roaming.clone(),
        };
        let stores = Stores::new(open(settings, &redis, &sender)?);
        let (capabilities, now) = (stores.capabilities(defaults.options.lease), clock.now());
        if capabilities.require(Feature::Keep).is_err() {
            defaults.options.keep = Duration::ZERO;
        }
        let mut settings = stores.engine_settings(identity.clone(), response_timeout, now);
        settings.dispatch.prefix = prefix.clone();
        (settings.manager.backoff, settings.manager.seed) = (backoff, fastrand::u64(..));
        metrics::describe();
        let engine = Engine::new(settings, now);
        let engine = driver::start(engine, stores, signals, clock, reporter, roaming)?;
        Ok(Locker::new(engine, identity, prefix, defaults, capabilities))
    }

    fn check(&self) -> Result<()> {
        if self.defaults.max_keys == 0 {
            return Err(Error::invalid("max_keys is 0, but must be at least 1"));
        }
        limits::check_length("prefix", &self.prefix)?;
        limits::check_lease(self.defaults.options.lease)?;
        self.defaults.options.max_hold.map_or(Ok(()), limits::check_max_hold)?;
        limits::check_span("response_timeout", self.response_timeout)
    }
}

async fn reach(locker: Locker) -> Result<Locker> {
    locker.engine().reach().receive().await?;
    locker.ping().await?;
    locker.engine().wait_out_grace().receive().await?;
    Ok(locker)
}
