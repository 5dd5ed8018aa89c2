//! Ten-key batches on the same three servers as rslock, and with one of them silent.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use testkit::{Quorum, Relay};

use crate::contenders::{Contender, client};
use crate::sample::{Sample, turns};
use crate::speed::{ROUNDS, Workload, drain, slice};

const LEASE: Duration = Duration::from_secs(10);
const FROZEN: &str = "batchlock, a server freezes as the slice begins";

pub async fn run() -> Result<()> {
    let quorum = Quorum::start(3);
    quorum.wait_out(LEASE);
    let ours = async |urls: Vec<String>| {
        let locker = batchlock::Locker::builder().lease(LEASE).connect_quorum(urls).await?;
        anyhow::Ok(Contender::Confirmed(locker))
    };
    let rslock = || {
        let clients = quorum.urls().iter().map(|url| client(url)).collect::<Result<_>>();
        clients.map(rslock::LockManager::from_clients)
    };
    let (relay, mut relayed) = (Relay::to(&quorum.servers[2]), quorum.urls());
    relayed[2] = relay.url();
    let contenders = [
        ("batchlock", ours(quorum.urls()).await?),
        ("rslock", Contender::Rslock(rslock()?)),
        ("rslock, all keys at once", Contender::RslockAtOnce(rslock()?)),
        ("batchlock, a server is silent", ours(relayed).await?),
        (FROZEN, ours(quorum.urls()).await?),
    ];
    let contenders = contenders.map(|(name, contender)| (name, Arc::new(contender)));
    relay.silence();

    println!("| Workload | Contender | Cycles/s | × rslock | × batchlock |\n|---|---|---|---|---|");
    for workload in [Workload::direct(1, 10), Workload::direct(64, 10)] {
        let mut rates = vec![Sample::default(); contenders.len()];
        for round in 0..=ROUNDS {
            for index in turns(round, contenders.len()) {
                let ((name, contender), third) = (&contenders[index], &quorum.servers[2].process);
                if *name == FROZEN {
                    third.freeze();
                }
                let (cycles, time) =
                    slice(contender, workload, &format!("{round}:{index}")).await?;
                third.thaw();
                for server in &quorum.servers {
                    drain(server).await;
                }
                // The first round warms up.
                if round > 0 {
                    rates[index].push(cycles / time.as_secs_f64());
                }
            }
        }
        for ((name, _), rate) in contenders.iter().zip(&rates) {
            let (peer, healthy) = (rate.over(&rates[1]), rate.over(&rates[0]));
            println!("| {} | {name} | {rate} | {peer:.1} | {healthy:.2} |", workload.name());
        }
    }
    Ok(())
}
