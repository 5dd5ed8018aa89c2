//! A hot key changes lockers within its release, if the next locker has left a bid.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use batchlock::Locker;
use futures_util::future::{join_all, try_join_all};
use testkit::{Cluster, PATIENCE, Quorum, Relay, SentinelSet, Server, eventually, soon};

use crate::support::*;

/// Another locker, with the oldest row for the key "hot". Its bid never expires.
const RIVAL: &str = "fe28b8a40de5c81dc0f0ff14";
const ROW: &str = "1698714629401867 fe28b8a40de5c81dc0f0ff14 +8798714639506002\n";
const RECORD: &str = "batchlock/1 fe28b8a40de5c81dc0f0ff14-7 1698714629401 31089 vm shop::pay";
const BID: &str = "1698714629401867 600000 \
    batchlock/1 fe28b8a40de5c81dc0f0ff14-7 1698714629401 31089 vm shop::pay 8798714639506002\n";

/// Hears what a server publishes to lockers.
struct Eavesdropper<'a>(&'a Server, redis::Connection);

impl<'a> Eavesdropper<'a> {
    fn on(server: &'a Server) -> Self {
        let mut connection = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        redis::cmd("PSUBSCRIBE").arg("lock:wake:*").exec(&mut connection).unwrap();
        Self(server, connection)
    }

    /// The news of each bid that has won since the last call.
    fn wins(&mut self) -> Vec<String> {
        self.0.run(("PUBLISH", "lock:wake:", "end"));
        let message = || redis::Msg::from_value(&self.1.recv_response().unwrap()).unwrap();
        let texts = std::iter::repeat_with(message).map(|it| it.get_payload::<String>().unwrap());
        let is_win = |text: &String| text.split(' ').next().unwrap().contains(':');
        texts.take_while(|text| text != "end").filter(is_win).collect()
    }
}

/// Three callers of each locker take one key so many times, and check that they have it alone.
async fn contend(lockers: &[Locker], rounds: usize) {
    let (is_held, last_fence) = (AtomicBool::new(false), AtomicU64::new(0));
    let call = async |locker: &Locker| {
        for _ in 0..rounds {
            let guard = locker.lock(["hot"]).await.unwrap();
            let fence = guard.fence("hot").unwrap();
            assert!(!is_held.swap(true, SeqCst) && last_fence.swap(fence, SeqCst) < fence);
            tokio::task::yield_now().await;
            is_held.store(false, SeqCst);
            guard.release().await.unwrap();
        }
    };
    join_all(lockers.iter().flat_map(|locker| [locker; 3]).map(call)).await;
}

/// Repeats `work` until so many bids have won.
async fn until_bids_win(server: &Server, count: usize, mut work: impl AsyncFnMut()) {
    let (mut eavesdropper, mut wins) = (Eavesdropper::on(server), 0);
    while wins < count {
        work().await;
        wins += eavesdropper.wins().len();
    }
    eventually("no key is left", || server.keys().is_empty()).await;
}

/// A locker frees "hot" while it has a waiter of its own, and [`RIVAL`] is ahead with `bid`. Returns
/// the key's value, and the bid that the locker left. A locker leaves none in a call with which it
/// also checks on the server.
async fn release_to(bid: &str, server: &Server) -> (Option<String>, Option<String>) {
    let relay = Relay::to(server);
    let locker = connect(relay.url()).await;
    let guard = locker.lock(["hot"]).label("own").await.unwrap();
    let waiter = enqueue(&locker, locker.lock(["hot"]).label("next")).await;
    let own_id = server.get::<String>(("GET", "lock:hot"))["batchlock/1 ".len()..][..24].to_owned();
    let field = |locker: &str| [b"\xff", locker.as_bytes(), b" lock:hot"].concat();
    server.run(("HSET", QUEUES, "lock:hot", ROW, field(RIVAL), bid));
    // Until it hears its refusal, the locker cannot withdraw its bid.
    relay.hold_replies();
    drop(guard);
    let value = || server.get::<Option<String>>(("GET", "lock:hot"));
    eventually("it is released", || value().is_none_or(|it| !it.ends_with(" own"))).await;
    let found = (value(), server.get(("HGET", QUEUES, field(&own_id))));
    relay.mend();
    waiter.abort();
    locker.close().await;
    server.run(("DEL", QUEUES, "lock:hot"));
    found
}

async fn trade_bids(bid: &str, server: &Server) -> (Option<String>, String) {
    loop {
        if let (value, Some(own_bid)) = release_to(bid, server).await {
            return (value, own_bid);
        }
    }
}

#[tokio::test]
async fn bids_and_the_news_of_a_win_have_the_documented_form() {
    let server = Server::start();
    let mut eavesdropper = Eavesdropper::on(&server);
    let (value, own_bid) = soon(trade_bids(BID, &server)).await;
    assert_eq!(value.as_deref(), Some(RECORD));
    let fence: String = server.get(("GET", COUNTER));
    assert_eq!(eavesdropper.wins(), [format!("{RIVAL}-7:{fence} lock:hot")]);

    let words = Vec::from_iter(own_bid.strip_suffix('\n').unwrap().split(' '));
    let [priority, "3600000", "batchlock/1", _, _, _, _, "next", expiry] = words[..] else {
        panic!("{own_bid}")
    };
    let [priority, fence, expiry] = [priority, &fence, expiry].map(|it| it.parse::<u64>().unwrap());
    assert!(priority.to_string().len() == 16 && expiry == fence + 10_000, "{own_bid}");
}

#[tokio::test]
async fn a_bid_does_not_win_if_its_process_has_died() {
    let server = Server::start();
    assert_eq!(soon(trade_bids(BID, &server)).await.0, None);
}

#[tokio::test]
async fn a_bid_does_not_win_if_it_has_expired_or_is_for_another_waiter() {
    let server = Server::start();
    let mut eavesdropper = Eavesdropper::on(&server);
    for bid in [BID.replace(" 8798", " 1698"), BID.replace("401867", "401868")] {
        assert_eq!(soon(trade_bids(&bid, &server)).await.0, None, "{bid}");
        assert!(eavesdropper.wins().is_empty());
    }
}

#[tokio::test]
async fn a_key_that_is_handed_over_has_one_holder_and_a_growing_fence() {
    let (server, cluster) = (Server::start(), Cluster::start());
    let owner = &cluster.nodes[cluster.owner("lock:hot")];
    for (url, server) in [(server.url(), &server), (cluster.url(), owner)] {
        let lockers = lockers::<3>(url).await;
        soon(until_bids_win(server, 200, async || contend(&lockers, 20).await)).await;
    }
}

/// The lease is an hour, so a key that was left with a bid would stop the test.
#[tokio::test]
async fn a_bid_that_wins_unheard_gives_its_key_back() {
    let server = Server::start();
    let relay = Relay::to(&server);
    relay.reword("message", "garbage");
    let (deaf, other) = (connect(relay.url()).await, connect(server.url()).await);
    let work = async || {
        let guard = deaf.lock(["hot"]).await.unwrap();
        let mut waiters = Vec::new();
        for locker in [&other, &deaf, &other] {
            let request = locker.lock(["hot"]);
            let before = locker.stats().waiting();
            waiters.push(tokio::spawn(request.run(async |_| ())));
            eventually("it waits", || locker.stats().waiting() > before).await;
        }
        eventually("both listen", || subscribers(&server) >= 1 && rows(&server, "hot") > 0).await;
        drop(guard);
        try_join_all(waiters).await.unwrap().into_iter().for_each(Result::unwrap);
    };
    soon(until_bids_win(&server, 2, work)).await;
}

#[tokio::test]
async fn bidders_that_are_cancelled_leave_no_key() {
    let server = Server::start();
    let lockers = lockers::<3>(server.url()).await;
    let give_up = async |(number, locker): (usize, &Locker)| {
        for round in 0..30 {
            let patience = (number + round) as u32 % 4 * MS;
            let _ = tokio::time::timeout(patience, locker.lock(["hot"])).await;
        }
    };
    let work = async || {
        tokio::join!(contend(&lockers, 10), join_all(lockers.iter().enumerate().map(give_up)));
    };
    soon(until_bids_win(&server, 200, work)).await;
}

/// A bid's grant is a call of another locker, which the winner could not confirm.
#[tokio::test]
async fn nobody_bids_where_a_grant_must_be_confirmed() {
    let (evicting, primary) =
        (Server::with("maxmemory 1gb\nmaxmemory-policy volatile-lru"), Server::start());
    let (_replica, set, quorum) =
        (Server::replica_of(primary.port()), SentinelSet::start(), Quorum::start(3));
    quorum.wait_out(SHORT_LEASE);
    let replicated = |()| builder().min_replicas(1).connect(primary.url());
    let mut cases = vec![
        (lockers::<3>(evicting.url()).await.into(), &evicting),
        (lockers::<3>(set.url()).await.into(), &set.servers[set.primary().unwrap()]),
        (try_join_all([(); 3].map(replicated)).await.unwrap(), &primary),
    ];
    let join = |()| builder().lease(SHORT_LEASE).connect_quorum(quorum.urls());
    cases.push((try_join_all([(); 3].map(join)).await.unwrap(), &quorum.servers[0]));
    for (lockers, server) in cases {
        let mut eavesdropper = Eavesdropper::on(server);
        contend(&lockers, 20).await;
        assert_eq!(eavesdropper.wins(), [""; 0], "{lockers:?}");
    }
}
