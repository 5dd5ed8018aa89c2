use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use batchlock::ErrorKind::{self, Busy, InvalidInput, Lost, NotConfigured};
use batchlock::{Holder, Locker, MemoryStore, Result, global, locked};

use super::{assert_send, isolated, locked_now};
use crate::support::*;

mod facade {
    pub use batchlock as locks;
}

#[locked(keys = "a", wait = "0s", lease = "1m 30s")]
async fn try_once() -> Result<Holder> {
    Ok(global()?.holders(["a"]).await?.remove(0))
}

#[tokio::test]
async fn durations_are_text_or_expressions() {
    #[locked(keys = "a", wait = wait, lease = 2 * wait, max_hold = "forever", crate = facade::locks)]
    async fn computed(wait: Duration) -> Result<()> {
        Ok(())
    }
    #[locked(keys = "a", wait = "forever", max_hold = "500ms")]
    async fn stuck() -> Result<()> {
        pending().await
    }
    isolated(async {
        let holder = try_once().await.unwrap();
        assert!((50 * SECOND..=90 * SECOND).contains(&holder.ttl().unwrap()));
        assert_eq!(holder.label(), Some("suite::attribute::options::try_once"));
        assert_eq!(kind(stuck().await), Lost);
        assert_eq!(kind(computed(MS).await), InvalidInput);
        let _guard = global().unwrap().lock(["a"]).await.unwrap();
        assert_eq!((kind(try_once().await), kind(computed(50 * MS).await)), (Busy, Busy));
    })
    .await;
}

#[tokio::test]
async fn on_lost_cancels_or_finishes() {
    #[locked(keys = "a", on_lost = cancel)]
    async fn cancelled() -> Result<()> {
        global()?.force_release(["a"]).await?;
        pending().await
    }
    #[locked(keys = "a", on_lost = finish, held = held)]
    async fn finished() -> Result<Option<u64>> {
        global()?.force_release(["a"]).await?;
        held.lost().await;
        Ok(held.fence("a"))
    }
    isolated(async {
        assert_eq!(kind(cancelled().await), Lost);
        assert!(finished().await.unwrap().is_some());
    })
    .await;
}

#[tokio::test]
async fn on_lost_fail_minds_a_loss_after_the_last_await() {
    #[locked(keys = "a", on_lost = fail, locker = locker)]
    async fn robbed(locker: &Locker, store: &MemoryStore) -> Result<()> {
        store.clear();
        Ok(())
    }
    let store = MemoryStore::new();
    assert_eq!(kind(robbed(&paused_on(&store), &store).await), Lost);
}

#[tokio::test]
async fn a_label_is_a_template_or_a_value() {
    struct Order {
        id: u32,
    }
    #[locked(keys = "a", label = "order {order.id} for {name}")]
    #[locked(keys = "b", label = name)]
    async fn place(order: &Order, name: &str) -> Result<Vec<Holder>> {
        global()?.holders(["a", "b"]).await
    }
    isolated(async {
        let holders = place(&Order { id: 7 }, "Ann").await.unwrap();
        assert_eq!(
            [holders[0].label(), holders[1].label()],
            [Some("order 7 for Ann"), Some("Ann")]
        );
        assert_eq!(kind(place(&Order { id: 7 }, &"x".repeat(5000)).await), InvalidInput);
    })
    .await;
}

#[tokio::test]
async fn on_error_makes_the_return_value() {
    #[locked(keys = "a", on_error = |error| (id, Some(error.kind())))]
    async fn plain(id: u8) -> (u8, Option<ErrorKind>) {
        (id, None)
    }
    #[locked(keys = "a", on_error = drop)]
    async fn unit(ran: &mut bool) {
        *ran = true;
    }
    let mut ran = false;
    unit(&mut ran).await;
    assert_eq!((ran, plain(1).await), (false, (1, Some(NotConfigured))));
    isolated(async { assert_eq!(plain(2).await, (2, None)) }).await;
}

#[tokio::test]
async fn a_locker_is_owned_borrowed_or_shared() {
    struct Service {
        locks: Locker,
    }
    impl Service {
        #[locked(keys = "a", locker = self.locks)]
        #[locked(keys = "b", locker = borrowed)]
        #[locked(keys = "c", locker = shared)]
        #[locked(keys = "d", locker = shared.as_ref().clone())]
        async fn all(&mut self, borrowed: &Locker, shared: Arc<Locker>) -> Result<Vec<String>> {
            Ok(held_keys(&self.locks).await)
        }
    }
    let locks = builder().in_memory().unwrap();
    let held = Service { locks: locks.clone() }.all(&locks, Arc::new(locks.clone())).await;
    assert_eq!(held.unwrap(), ["a", "b", "c", "d"]);
}

#[tokio::test]
async fn a_background_release_needs_no_send_value_and_no_answer() {
    #[locked(keys = "a", locker = locker, release = background)]
    async fn local(locker: &Locker, relay: &testkit::Relay) -> Result<Rc<u8>> {
        relay.silence();
        Ok(Rc::new(1))
    }
    let server = testkit::Server::start();
    let relay = testkit::Relay::to(&server);
    let locker = builder().response_timeout(3600 * SECOND).connect(relay.url()).await.unwrap();
    assert_eq!(*testkit::soon(assert_send(local(&locker, &relay))).await.unwrap(), 1);
    relay.mend();
    locker.try_lock(["a"]).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_nested_call_on_another_locker_borrows_nothing() {
    #[locked(keys = "a", release = confirmed)]
    async fn outer() -> Result<String> {
        batchlock::with_locker(Locker::in_memory(), try_once()).await?;
        Ok(locked_now().await)
    }
    isolated(async { assert_eq!(outer().await.unwrap(), "a") }).await;
}
