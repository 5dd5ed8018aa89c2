//! The set-ups, under the first release's documented ACL, and a locker of either release.

use std::time::Duration;

use testkit::{Cluster, PATIENCE, Server, as_user};

pub const HOUR: Duration = Duration::from_secs(3600);

/// Makes a test for each set-up from each named `async fn(&Redis)`.
macro_rules! on_each_set_up {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::support::Redis;

            #[tokio::test]
            async fn on_one_server() {
                testkit::soon(super::$test(&Redis::one_server(true))).await;
            }

            #[tokio::test]
            async fn with_the_least_rights() {
                testkit::soon(super::$test(&Redis::one_server(false))).await;
            }

            #[tokio::test]
            async fn on_a_cluster() {
                testkit::soon(super::$test(&Redis::cluster())).await;
            }
        }
    )*};
}
pub(crate) use on_each_set_up;

pub struct Redis {
    pub url: String,
    nodes: Vec<Server>,
}

impl Redis {
    pub fn one_server(has_optional_rights: bool) -> Self {
        let server = Server::start();
        server.add_user(has_optional_rights);
        Self { url: as_user(&server.url()), nodes: vec![server] }
    }

    pub fn cluster() -> Self {
        let cluster = Cluster::start();
        cluster.nodes.iter().for_each(|node| node.add_user(true));
        Self { url: as_user(&cluster.url()), nodes: cluster.nodes }
    }

    pub async fn today(&self) -> batchlock::Locker {
        self.keeping(Duration::ZERO).await
    }

    pub async fn keeping(&self, keep: Duration) -> batchlock::Locker {
        let builder = batchlock::Locker::builder().lease(HOUR).wait(PATIENCE).keep(keep);
        builder.response_timeout(PATIENCE).connect(&self.url).await.unwrap()
    }

    pub async fn released(&self) -> released::Locker {
        released_builder().connect(&self.url).await.unwrap()
    }

    /// Today's and the release's by turns.
    pub async fn lockers(&self, count: usize) -> Vec<Locker> {
        let mut lockers = Vec::new();
        for index in 0..count {
            lockers.push(match index % 2 {
                0 => Locker::Today(self.today().await),
                _ => Locker::Released(self.released().await),
            });
        }
        lockers
    }

    /// Each helper key with this role, and the node that has it.
    pub fn helpers(&self, role: &str) -> Vec<(&Server, Vec<u8>)> {
        let pattern = [b"lock:\xff", role.as_bytes(), b"*"].concat();
        let names = |node: &Server| node.get::<Vec<Vec<u8>>>(("KEYS", &pattern));
        self.nodes
            .iter()
            .flat_map(|node| names(node).into_iter().map(move |it| (node, it)))
            .collect()
    }

    /// The heartbeats beside the queues.
    pub fn heartbeats(&self) -> Vec<Vec<u8>> {
        let fields =
            |(node, name): (&Server, _)| node.get::<Vec<(Vec<u8>, Vec<u8>)>>(("HGETALL", name));
        let fields = self.helpers("lines").into_iter().flat_map(fields);
        fields.filter(|(name, _)| name[0] == 0xff).map(|(_, value)| value).collect()
    }

    /// The rows of a key's queue.
    pub fn rows(&self, key: &str) -> Vec<String> {
        let queue = self.helpers("lines").into_iter().find_map(|(node, name)| {
            node.get::<Option<String>>(("HGET", name, format!("lock:{key}")))
        });
        queue.unwrap_or_default().lines().map(String::from).collect()
    }
}

pub fn released_builder() -> released::Builder {
    released::Locker::builder().lease(HOUR).wait(PATIENCE).response_timeout(PATIENCE)
}

pub enum Locker {
    Today(batchlock::Locker),
    Released(released::Locker),
}

impl Locker {
    /// Runs `body` under the lock, and gives it each key's fence.
    pub async fn run(&self, keys: &[&str], body: impl AsyncFnOnce(Vec<Option<u64>>)) {
        macro_rules! run {
            ($locker:ident) => {{
                let guard = $locker.lock(keys).await.unwrap();
                body(keys.iter().map(|key| guard.fence(key)).collect()).await;
                guard.release().await.unwrap();
            }};
        }
        match self {
            Self::Today(locker) => run!(locker),
            Self::Released(locker) => run!(locker),
        }
    }
}
