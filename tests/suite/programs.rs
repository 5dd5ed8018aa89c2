//! Runs each example, on the memory store and on Redis.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use testkit::{Process, Server};

/// `cargo test` builds the examples, unless it is given `--test`.
fn example(name: &str, server: Option<&Server>) -> Command {
    let mut command =
        Command::new(Path::new(env!("CARGO_BIN_EXE_worker")).with_file_name("examples").join(name));
    command.env_remove("REDIS_URL").envs(server.map(|server| ("REDIS_URL", server.url())));
    command
}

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
    });
    assert!(server.keys().is_empty());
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

fn order(address: &str, id: u32, items: &str) -> u16 {
    post(address, &format!("/acme/orders/{id}"), items)
}

fn post(address: &str, path: &str, items: &str) -> u16 {
    send(address, "POST", path, items).split(' ').nth(1).unwrap().parse().unwrap()
}

fn send(address: &str, method: &str, path: &str, items: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    let headers = format!(
        "host: test\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {}",
        items.len()
    );
    write!(stream, "{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n{items}").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn inventory() {
    let server = Server::start();
    for server in [None, Some(&server)] {
        let mut service = Process::spawn(example("inventory", server).env("PORT", "0"));
        let listening = service.line().and(service.line()).unwrap();
        let address = listening.rsplit(' ').next().unwrap();
        let items = r#"[{"sku": "tea", "count": 3}, {"sku": "jam", "count": 1}]"#;
        let mut statuses = std::thread::scope(|scope| {
            let orders = [1, 2, 3, 4, 5].map(|id| scope.spawn(move || order(address, id, items)));
            orders.map(|order| order.join().unwrap())
        });
        statuses.sort();
        assert_eq!(statuses, [200, 200, 200, 422, 422]);
        assert_eq!((post(address, "/acme/restock", ""), order(address, 6, items)), (200, 200));
        if let Some(server) = server {
            let reader = "batchlock/2 shared 1800000600000\nother-1 1 1 web-2  1800000600000\n";
            server.run(("SET", "batchlock-example:tenant:acme", reader, "EX", 600));
            assert_eq!((order(address, 7, items), post(address, "/acme/restock", "")), (200, 409));
            server.run(("SET", "batchlock-example:sku:acme:jam", "another instance"));
            assert_eq!(order(address, 8, items), 409);
        }
        let metrics = send(address, "GET", "/metrics", "");
        let waits = |part: &str| -> f64 {
            let series =
                format!("batchlock_wait_seconds_{part}{{function=\"inventory::reserve\"}} ");
            metrics.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok()).unwrap()
        };
        // The order that was busy waited its two seconds.
        let (count, least) = if server.is_some() { (8.0, 2.0) } else { (6.0, 0.0) };
        assert!(waits("count") == count && waits("sum") > least, "{metrics}");
        service.interrupt();
        assert_eq!(service.line().unwrap(), "Stopped with no key held.");
        assert!(service.wait().success());
    }
}
