//! Runs each example, on the memory store and on Redis.

use std::process::Command;

use testkit::{Process, Server, Service, Signal, example, wait_until};

/// This runs the test that the guide ends with.
#[expect(dead_code, reason = "its `main` runs as the example")]
#[path = "../../examples/wallet.rs"]
mod guide;

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

fn on_both_stores(name: &str, check: impl Fn(&str)) -> Server {
    let server = Server::start();
    for (server, notice) in [(None, "in the memory store"), (Some(&server), "in the Redis")] {
        let text = output(&mut example(name, server));
        assert!(text.contains(notice), "{text}");
        check(&text);
    }
    assert!(server.script_calls() > 0);
    server
}

#[test]
fn the_guide_has_the_code_of_the_wallet() {
    let blocks = include_str!("../../docs/guide.md").split("```rust\n").skip(1);
    let code = Vec::from_iter(blocks.map(|block| block.split_once("```").unwrap().0)).join("\n");
    assert_eq!(code, include_str!("../../examples/wallet.rs").split_once("\n\n").unwrap().1);
}

#[test]
fn wallet() {
    let server = Server::start();
    for store in [None, Some(&server)] {
        let service = Service::start(&mut example("wallet", store));
        assert_eq!([(); 2].map(|()| service.post("/transfer/1/2/600", "")), [200, 422]);
        assert_eq!(service.post("/transfer/2/2/600", ""), 200);
        service.stop();
    }
    server.run(("SET", "lock:account:2", "someone else"));
    let service = Service::start(&mut example("wallet", Some(&server)));
    assert_eq!(service.post("/transfer/1/2/1", ""), 409);
    service.stop();
    assert_eq!(server.keys(), ["lock:account:2"]);
}

#[test]
fn transfer() {
    let server = on_both_stores("transfer", |text| {
        assert!(text.contains("off by -") && text.contains("With the lock: 10000 cents"), "{text}");
    });
    assert!(server.raw_keys().is_empty());
}

#[test]
fn bulk_import() {
    on_both_stores("bulk_import", |text| {
        assert!(text.contains("20000 of 20000 customers"), "{text}")
    });
}

#[test]
fn once_per_tick() {
    on_both_stores("once_per_tick", |text| {
        assert_eq!(text.matches("sends the report").count(), 5, "{text}")
    });
}

#[test]
fn fenced_writes() {
    on_both_stores("fenced_writes", |text| {
        assert!(
            text.contains("stale write was refused") && text.contains("says \"fresh\""),
            "{text}"
        );
    });
}

#[test]
fn worker_pool() {
    let server = on_both_stores("worker_pool", |text| {
        assert!(text.contains("500 of 500 jobs were done, with 500 calls"), "{text}");
        let most_at_once = text.split_whitespace().last().unwrap().parse().unwrap();
        assert!((2..=5).contains(&most_at_once), "{text}");
        let millis = text.split_once("That took ").unwrap().1.split(' ').next().unwrap();
        assert!(millis.parse::<u32>().unwrap() >= 2000, "500 calls need three windows: {text}");
    });
    assert!(server.keys().iter().all(|key| key.ends_with(":rate")));
}

#[test]
fn worker_pool_finishes_its_current_jobs_on_sigterm() {
    let server = Server::start();
    server.run(("SET", "batchlock-example:partner:acme", "busy"));
    let mut pool = Process::spawn(&mut example("worker_pool", Some(&server)));
    let queue = ("HEXISTS", b"batchlock-example:\xfflines", "batchlock-example:partner:acme");
    wait_until("a job waits for the partner", || server.get(queue));
    pool.signal(Signal::TERM);
    assert!(pool.line().and(pool.line()).unwrap().starts_with("Stopping"));
    server.run(("DEL", "batchlock-example:partner:acme"));
    let report = pool.line().unwrap();
    let is_report =
        |done| report.starts_with(&format!("{done} of 500 jobs were done, with {done} calls"));
    assert!((1..=8).any(is_report), "{report}");
    assert!(pool.wait().success() && server.keys().iter().all(|key| key.ends_with(":rate")));
}

#[test]
fn leader() {
    let server = Server::start();
    let expect = |instance: &Process, start: &str| {
        let line = instance.line().unwrap();
        assert!(line.starts_with(start), "{line}");
    };
    let start = |server| {
        let instance = Process::spawn(&mut example("leader", server));
        expect(&instance, "Locking in");
        expect(&instance, "Waiting to lead");
        instance
    };
    let stop = |mut instance: Process| {
        instance.interrupt();
        expect(&instance, "Stopped with no key held");
        assert!(instance.wait().success());
    };
    let [alone, first] = [None, Some(&server)].map(start);
    expect(&alone, "Leading");
    expect(&first, "Leading");
    let second = start(Some(&server));
    stop(start(Some(&server)));
    stop(alone);
    stop(first);
    expect(&second, "Leading");
    server.run("FLUSHALL");
    for line in ["Not leading, since the lock was lost", "Waiting", "Leading"] {
        expect(&second, line);
    }
    stop(second);
    assert!(server.keys().is_empty());
}

fn order(service: &Service, id: u32, items: &str) -> u16 {
    service.post(&format!("/acme/orders/{id}"), items)
}

/// The value of one series of a service's metrics.
fn metric(service: &Service, name: &str) -> Option<f64> {
    let series = format!("{name}{{function=\"inventory::reserve\"}} ");
    let (_, metrics) = service.send("GET", "/metrics", "");
    metrics.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}

#[test]
fn inventory() {
    let server = Server::start();
    for server in [None, Some(&server)] {
        let running = Service::start(&mut example("inventory", server));
        let service = &running;
        let items = r#"[{"sku": "tea", "count": 3}, {"sku": "jam", "count": 1}]"#;
        let mut statuses = std::thread::scope(|scope| {
            let orders = [1, 2, 3, 4, 5].map(|id| scope.spawn(move || order(service, id, items)));
            orders.map(|order| order.join().unwrap())
        });
        statuses.sort();
        assert_eq!(statuses, [200, 200, 200, 422, 422]);
        assert_eq!((service.post("/acme/restock", ""), order(service, 6, items)), (200, 200));
        if let Some(server) = server {
            let (tenant, reader) =
                ("batchlock-example:tenant:acme", (1_800_000_600_000u64, "other-1"));
            server.run(("ZADD", tenant, -1, "batchlock/3 shared", reader));
            server.run(("EXPIRE", tenant, 600));
            assert_eq!((order(service, 7, items), service.post("/acme/restock", "")), (200, 409));
            server.run(("SET", "batchlock-example:sku:acme:jam", "another instance"));
            assert_eq!(order(service, 8, items), 409);
        }
        // The order that was busy waited its two seconds.
        let (count, least) = if server.is_some() { (8.0, 2.0) } else { (6.0, 0.0) };
        assert_eq!(metric(service, "batchlock_wait_seconds_count"), Some(count));
        assert!(metric(service, "batchlock_wait_seconds_sum") > Some(least));
        running.stop();
    }
}

#[test]
fn inventory_finishes_an_order_whose_client_hangs_up() {
    let server = Server::start();
    let service = Service::start(&mut example("inventory", Some(&server)));
    // The body looks up each line, so this one takes some seconds.
    let lines = [r#"{"sku": "jam", "count": 0}"#; 2000].join(",");
    let items = format!(r#"[{{"sku": "tea", "count": 3}}, {lines}, {{"sku": "jam", "count": 1}}]"#);
    let client = service.begin("POST", "/acme/orders/1", &items);
    wait_until("the body starts", || metric(&service, "batchlock_held") == Some(1.0));
    Service::hang_up(client);
    let level = |sku| service.send("GET", &format!("/acme/stock/{sku}"), "").1;
    assert_eq!(["tea", "jam"].map(level), ["7", "9"]);
    service.stop();
    assert!(server.keys().is_empty());
}
