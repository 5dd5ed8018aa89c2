//! The fence counter, when something else has written to it.

use batchlock::ErrorKind::Rejected;
use testkit::Server;

use crate::support::*;

#[tokio::test]
async fn a_counter_that_cannot_grow_is_named_and_grants_nothing() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    for full in ["9007199254740991", "9007199254740992", "18446744073709551616", "1e300", "inf"] {
        let held = locker.lock(["held"]).await.unwrap();
        server.run(("SET", COUNTER, full));
        for mode in MODES {
            assert_fails(
                in_mode(&locker, "a", mode).await,
                Rejected,
                r#"delete the key "lock:\xfffence""#,
            );
        }
        held.release().await.unwrap();
        assert_eq!((server.get::<String>(("GET", COUNTER)), server.keys()), (full.into(), vec![]));
        server.run(("DEL", COUNTER));
    }
    server.run(("SET", COUNTER, "9007199254740990"));
    assert_eq!(locker.lock(["a"]).await.unwrap().fence("a"), Some((1 << 53) - 1));
}
