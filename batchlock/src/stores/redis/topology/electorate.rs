//! Asks all the Sentinels of a primary whom they name, over connections that stay open.
//!
//! A majority must be of all the Sentinels, and a URL may list only some. The others are then found
//! through those. Each is counted by its id, because two addresses may lead to the same one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{Value, from_redis_value_ref};

use crate::stores::redis::connect::address::Address;
use crate::stores::redis::connect::dial::Dialer;
use crate::stores::redis::connect::link::Link;
use crate::stores::redis::connect::socket::pipeline;

pub(super) struct Electorate {
    dialer: Arc<Dialer>,
    master: String,
    listed: Vec<Address>,
    /// The Sentinels that a listed one last told of, if the listed ones are too few.
    found: Mutex<Vec<Address>>,
    links: Mutex<HashMap<Address, Arc<Link>>>,
    /// What each Sentinel last counted.
    counts: Mutex<HashMap<Address, Census>>,
}

#[derive(Clone, Copy, Default)]
struct Census {
    sentinels: usize,
    replicas: u32,
}

/// One Sentinel's answer.
struct Opinion {
    /// It is `None` if the Sentinel's ACL denies `SENTINEL MYID`.
    id: Option<String>,
    primary: Address,
}

impl Electorate {
    pub(super) fn new(dialer: Dialer, listed: Vec<Address>, master: String) -> Self {
        let (found, links, counts) = Default::default();
        Self { dialer: dialer.into(), master, listed, found, links, counts }
    }

    /// Records a Sentinel's reply to `SENTINEL MASTER`.
    pub(super) fn note(&self, sentinel: &Address, details: &HashMap<String, String>) {
        let count = |name| details.get(name).and_then(|count| count.parse().ok()).unwrap_or(0);
        let counts = Census {
            sentinels: count("num-other-sentinels") as usize + 1,
            replicas: count("num-slaves"),
        };
        self.counts.lock().insert(sentinel.clone(), counts);
    }

    /// The most replicas that any Sentinel last listed.
    pub(super) fn replica_count(&self) -> u32 {
        self.counts.lock().values().map(|counts| counts.replicas).max().unwrap_or(0)
    }

    pub(super) fn size(&self) -> usize {
        self.counts.lock().values().map(|counts| counts.sentinels).max().unwrap_or(1)
    }

    /// Whether a majority of all the Sentinels names `primary`.
    pub(super) async fn names(&self, primary: &Address) -> bool {
        let mut asked = self.listed.clone();
        let mut answers = FuturesUnordered::from_iter(asked.iter().cloned().map(|it| self.ask(it)));
        let mut ayes = std::collections::HashSet::new();
        loop {
            for other in self.found.lock().iter() {
                if !asked.contains(other) {
                    asked.push(other.clone());
                    answers.push(self.ask(other.clone()));
                }
            }
            let Some((sentinel, opinion)) = answers.next().await else { return false };
            ayes.extend(
                opinion.filter(|it| it.primary == *primary).map(|it| it.id.ok_or(sentinel)),
            );
            if 2 * ayes.len() > self.size() {
                return true;
            }
        }
    }

    async fn ask(&self, sentinel: Address) -> (Address, Option<Opinion>) {
        let opinion = self.opinion_of(&sentinel).await;
        (sentinel, opinion)
    }

    async fn opinion_of(&self, sentinel: &Address) -> Option<Opinion> {
        let is_listed = self.listed.contains(sentinel);
        let are_too_few = self.listed.len() < self.size();
        let about = |name| redis::cmd("SENTINEL").arg((name, &self.master)).take();
        let questions = [
            about("MASTER"),
            about("GET-MASTER-ADDR-BY-NAME"),
            redis::cmd("SENTINEL").arg("MYID").take(),
        ];
        let questions =
            pipeline(questions.into_iter().chain(are_too_few.then(|| about("SENTINELS"))));
        let replies = self.link(sentinel).await?.send_all(&questions, Duration::ZERO).await.ok()?;
        let [details, address, id, others @ ..] = &replies[..] else { return None };
        self.note(sentinel, &from_redis_value_ref(details).ok()?);
        let ((host, port), id) =
            (from_redis_value_ref(address).ok()?, from_redis_value_ref::<String>(id).ok());
        if let (true, Some(_), [others]) = (is_listed, &id, others) {
            self.note_others(others);
        }
        Some(Opinion { id, primary: Address::Tcp(host, port) })
    }

    /// Takes in a reply to `SENTINEL SENTINELS`, and forgets those that are no longer in it.
    fn note_others(&self, reply: &Value) {
        let Ok(others) = from_redis_value_ref::<Vec<HashMap<String, String>>>(reply) else {
            return;
        };
        let address = |it: &HashMap<String, String>| {
            Some(Address::Tcp(it.get("ip")?.clone(), it.get("port")?.parse().ok()?))
        };
        let found = Vec::from_iter(others.iter().filter_map(address));
        let is_known = |it: &Address| self.listed.contains(it) || found.contains(it);
        self.links.lock().retain(|it, _| is_known(it));
        self.counts.lock().retain(|it, _| is_known(it));
        *self.found.lock() = found;
    }

    async fn link(&self, sentinel: &Address) -> Option<Arc<Link>> {
        if let Some(link) = self.links.lock().get(sentinel).filter(|link| link.is_open()) {
            return Some(link.clone());
        }
        let opening = Link::open(self.dialer.clone(), sentinel.clone(), false, drop);
        let link = Arc::new(opening.await.ok()?);
        self.links.lock().insert(sentinel.clone(), link.clone());
        Some(link)
    }
}
