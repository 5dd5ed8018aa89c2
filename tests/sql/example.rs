//! Runs the `bank` example.

use testkit::{Dialect, Server, Service, eventually, example};

use crate::support::*;

fn order(from: u8, to: u8, cents: u32) -> String {
    format!(r#"{{"from": {from}, "to": {to}, "cents": {cents}}}"#)
}

#[tokio::test(flavor = "multi_thread")]
async fn three_instances_keep_the_total_and_finish_a_transfer_whose_client_hangs_up() {
    let (it, redis) = (Fenced::start(Dialect::Postgres).await, Server::start());
    let start =
        |()| Service::start(example("bank", Some(&redis)).env("DATABASE_URL", it.database.url()));
    let banks = [(); 3].map(start);
    let balances = || banks[0].send("GET", "/balances", "").1;
    std::thread::scope(|scope| {
        for (number, bank) in (1..).zip(&banks) {
            // Each id is sent twice.
            let ids = (0..40).map(move |round| 100 * u32::from(number) + round / 2);
            let pay = move |id| {
                bank.post(
                    &format!("/transfers/{id}"),
                    &order(number, number % 3 + 1, number.into()),
                )
            };
            scope.spawn(move || ids.for_each(|id| assert_eq!(pay(id), 200)));
        }
    });
    assert_eq!(balances(), "[140,80,80]");
    let declined = [order(1, 2, 141), order(1, 4, 1)].map(|it| banks[0].post("/transfers/1", &it));
    assert_eq!((declined, banks[0].post("/transfers/1", &order(1, 1, 5))), ([422; 2], 200));

    // An earlier holder's transaction is still open, so the body waits in the fence.
    let earlier = batchlock::Locker::builder()
        .prefix("batchlock-example:")
        .connect(redis.url())
        .await
        .unwrap();
    let open = it.enter(&token(earlier.lock(["account:1"])).await).await.unwrap();
    let client = banks[1].begin("POST", "/transfers/2", &order(1, 2, 40));
    it.until_waiting(1).await;
    Service::hang_up(client);
    assert_eq!(redis.keys().len(), 2);
    open.commit().await.unwrap();
    eventually("the transfer is made", || balances() == "[100,120,80]").await;
    banks.into_iter().for_each(Service::stop);
    assert!(redis.keys().is_empty());
}
