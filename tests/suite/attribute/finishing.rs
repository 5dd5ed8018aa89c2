//! `on_cancel = finish`, and `Request::spawn`, which it stands for.

use std::future::pending;
use std::sync::Arc;

use batchlock::ErrorKind::{Busy, Closed, Lost};
use batchlock::{Locker, OnLost, Result, global, locked, with_locker};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use testkit::{Server, eventually, soon};
use tokio::sync::oneshot;
use tracing::Instrument;

use super::{assert_send, isolated, locked_now};
use crate::support::*;

type Work<T> = BoxFuture<'static, T>;
type Call = fn(Work<()>) -> Work<Result<()>>;

#[locked(keys = "a", on_cancel = finish)]
async fn finishing(work: Work<()>) -> Result<()> {
    work.await;
    Ok(())
}

#[locked(keys = "a", on_cancel = finish, release = background)]
async fn releasing_in_background(work: Work<()>) -> Result<()> {
    work.await;
    Ok(())
}

/// Each way to run some work under the key "a", so that it finishes.
const CALLS: [Call; 3] = [
    |work| finishing(work).boxed(),
    |work| releasing_in_background(work).boxed(),
    |work| async { global()?.lock(["a"]).spawn(async move |_| work.await).await }.boxed(),
];

/// A body whose caller has gone. It does the rest of its work when it is told to.
struct Orphan<T> {
    go_on: oneshot::Sender<()>,
    value: oneshot::Receiver<T>,
}

impl<T: Send + 'static> Orphan<T> {
    async fn of(call: Call, rest: impl Future<Output = T> + Send + 'static) -> Self {
        let ((start, started), (go_on, told)) = (oneshot::channel(), oneshot::channel());
        let (report, value) = oneshot::channel();
        let work = async {
            start.send(()).unwrap();
            told.await.unwrap();
            let _ = report.send(rest.await);
        };
        let result = futures_util::future::select(call(work.boxed()), started).await;
        assert!(matches!(result, futures_util::future::Either::Right((Ok(()), _))));
        Self { go_on, value }
    }

    /// Returns `None` if the body was dropped first.
    async fn finish(self) -> Option<T> {
        self.go_on.send(()).ok()?;
        self.value.await.ok()
    }
}

async fn until_free(key: &str) {
    global().unwrap().lock([key]).await.unwrap().release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_started_body_runs_on_with_its_keys_held() {
    let server = Server::start();
    let [ours, theirs] = lockers(server.url()).await;
    for call in CALLS {
        let orphan = with_locker(ours.clone(), Orphan::of(call, locked_now())).await;
        ours.ping().await.unwrap();
        assert_eq!(kind(theirs.try_lock(["a"]).await), Busy);
        assert_eq!(soon(orphan.finish()).await.as_deref(), Some("a"));
        soon(with_locker(theirs.clone(), until_free("a"))).await;
    }
}

#[tokio::test]
async fn by_default_a_body_is_dropped_with_its_caller() {
    #[locked(keys = "a", on_cancel = cancel)]
    async fn cancelled(work: Work<()>) -> Result<()> {
        work.await;
        Ok(())
    }
    isolated(async {
        assert_eq!(Orphan::of(|it| cancelled(it).boxed(), async {}).await.finish().await, None);
    })
    .await;
}

#[tokio::test]
async fn a_call_that_is_still_waiting_is_cancelled() {
    isolated(async {
        let locker = global().unwrap();
        for (call, is_granted) in CALLS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let (guard, (start, started)) = (locker.lock(["a"]).await.unwrap(), oneshot::channel());
            let mut call = call(async { start.send(()).unwrap() }.boxed());
            assert!((&mut call).now_or_never().is_none() && locker.stats().waiting() == 1);
            // A grant that its caller never saw starts no body either.
            let _guard = (!is_granted).then_some(guard);
            drop(call);
            assert!(started.await.is_err() && locker.stats().waiting() == 0);
        }
    })
    .await;
}

#[tokio::test]
async fn a_caller_that_stays_gets_the_value_the_error_or_the_panic() {
    isolated(async {
        for call in CALLS {
            call(tokio::task::yield_now().boxed()).await.unwrap();
            let robbed = async { drop(global().unwrap().force_release(["a"]).await) };
            assert_eq!(kind(call(robbed.boxed()).await), Lost);
            let panics =
                std::panic::AssertUnwindSafe(call(async { panic!("in the body") }.boxed()));
            assert_eq!(
                panics.catch_unwind().await.unwrap_err().downcast_ref(),
                Some(&"in the body")
            );
            assert_eq!(locked_now().await, "");
        }
    })
    .await;
}

#[tokio::test]
async fn a_panic_with_no_caller_frees_the_keys() {
    isolated(async {
        for call in CALLS {
            let orphan = Orphan::<()>::of(call, async { panic!("in the body") }).await;
            assert_eq!(orphan.finish().await, None);
            until_free("a").await;
        }
    })
    .await;
}

#[tokio::test]
async fn on_lost_and_max_hold_still_apply() {
    for call in CALLS {
        for (on_lost, expected) in [(OnLost::Cancel, None), (OnLost::Finish, Some(()))] {
            let locker = builder().on_lost(on_lost).in_memory().unwrap();
            let orphan = with_locker(locker.clone(), Orphan::of(call, async {})).await;
            locker.force_release(["a"]).await.unwrap();
            assert_eq!(soon(orphan.finish()).await, expected);
        }
        let locker = builder().max_hold(SHORT_LEASE).in_memory().unwrap();
        let orphan = with_locker(locker.clone(), Orphan::of(call, pending::<()>())).await;
        assert_eq!(soon(orphan.finish()).await, None);
        soon(locker.close()).await;
    }
}

#[tokio::test]
async fn close_waits_for_it_and_serves_its_nested_calls() {
    #[locked(keys = ["a", "b"], wait = "0s")]
    async fn nested() -> Result<bool> {
        Ok(global()?.enclosing("b").is_some())
    }
    for call in CALLS {
        let locker = builder().in_memory().unwrap();
        let orphan = with_locker(locker.clone(), Orphan::of(call, nested())).await;
        let mut closing = Box::pin(locker.close());
        assert!((&mut closing).now_or_never().is_none());
        assert_eq!(kind(locker.lock(["c"]).await), Closed);
        assert!((&mut closing).now_or_never().is_none());
        assert!(soon(orphan.finish()).await.unwrap().unwrap());
        soon(closing).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_keeps_its_span() {
    let _subscribed = tracing::subscriber::set_default(tracing_subscriber::registry());
    isolated(async {
        for call in CALLS {
            let name = async { tracing::Span::current().metadata().map(|it| it.name()) };
            let orphan = Orphan::of(call, name).instrument(tracing::info_span!("request")).await;
            assert_eq!(orphan.finish().await, Some(Some("request")));
            until_free("a").await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_borrowed_key_stays_held_after_its_lender_is_cancelled() {
    isolated(async {
        let locker = global().unwrap();
        for call in CALLS {
            let sees_the_lender = async { global().unwrap().enclosing("outer").is_some() };
            let outer =
                locker.lock(["a", "outer"]).run(async |_| Orphan::of(call, sees_the_lender).await);
            let orphan = outer.await.unwrap();
            assert_eq!(locked_now().await, "a");
            assert_eq!(orphan.finish().await, Some(false));
            until_free("a").await;
        }
    })
    .await;
}

#[tokio::test]
async fn while_its_caller_stays_it_borrows_from_the_bodies_around_it() {
    isolated(async {
        for call in CALLS {
            let borrow = async { drop(global().unwrap().try_lock(["outer"]).await.unwrap()) };
            let outer = global().unwrap().lock(["outer"]).run(async |_| call(borrow.boxed()).await);
            outer.await.unwrap().unwrap();
        }
    })
    .await;
}

#[test]
fn it_finishes_outside_tokio_too() {
    for call in CALLS {
        let locker = builder().in_memory().unwrap();
        let orphan =
            pollster::block_on(with_locker(locker.clone(), Orphan::of(call, locked_now())));
        assert_eq!(pollster::block_on(orphan.finish()).as_deref(), Some("a"));
        locker.lock(["a"]).blocking().unwrap().release_blocking().unwrap();
    }
}

#[test]
fn a_runtime_that_shuts_down_frees_its_keys() {
    for call in CALLS {
        let (locker, runtime) =
            (builder().in_memory().unwrap(), tokio::runtime::Runtime::new().unwrap());
        let _orphan = runtime.block_on(with_locker(locker.clone(), Orphan::of(call, async {})));
        // This one's caller is dropped by the shutdown itself.
        let (start, started) = oneshot::channel();
        let body = async |_| {
            start.send(()).unwrap();
            pending::<()>().await;
        };
        runtime.spawn(locker.lock(["b"]).spawn(body));
        started.blocking_recv().unwrap();
        drop(runtime);
        locker.try_lock(["a", "b"]).blocking().unwrap().release_blocking().unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_thousands_of_cancelled_calls_each_runs_whole_or_not_at_all() {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    #[locked(keys = "key:{ids[..]}", on_cancel = finish, locker = locker)]
    async fn count(locker: Locker, ids: [u32; 2], counts: Arc<[AtomicU32; 2]>) -> Result<()> {
        counts[0].fetch_add(1, SeqCst);
        tokio::time::sleep(5 * MS).await;
        counts[1].fetch_add(1, SeqCst);
        Ok(())
    }
    let (server, counts) = (Server::start(), Arc::<[AtomicU32; 2]>::default());
    let locker = connect(server.url()).await;
    let call = |id: u32| tokio::spawn(count(locker.clone(), [id % 500, id % 499], counts.clone()));
    let tasks = Vec::from_iter((0..5000).map(call));
    eventually("some bodies start", || counts[0].load(SeqCst) > 100).await;
    tasks.iter().for_each(|task| task.abort());
    soon(locker.close()).await;
    assert_eq!((counts[0].load(SeqCst), server.keys()), (counts[1].load(SeqCst), vec![]));
}

#[tokio::test]
async fn it_goes_on_any_function_that_owns_its_arguments() {
    struct Shop(Locker);

    #[async_trait::async_trait]
    trait Sell {
        async fn sell(self: Arc<Self>, ids: Vec<u8>) -> Result<usize>;
    }

    #[async_trait::async_trait]
    impl Sell for Shop {
        #[locked(keys = "sku:{ids[..]}", locker = self.0, on_cancel = finish, held = held)]
        async fn sell(self: Arc<Self>, ids: Vec<u8>) -> Result<usize> {
            Ok(held.keys().len())
        }
    }

    impl Shop {
        #[locked(keys = "{name}", shared = "shop", on_cancel = finish, on_error = |_| None)]
        #[tracing::instrument(skip_all)]
        async fn label<T: Send + 'static>(
            self,
            name: &'static str,
            (value, _): (T, u8),
            shout: impl Fn(&str) -> String + Send + 'static,
            trim: fn(&str) -> &str,
            #[cfg(any())] absent: NoSuchType,
        ) -> Option<(String, T)> {
            Some((shout(trim(name)), value))
        }
    }

    let shop = || Shop(Locker::in_memory());
    assert_eq!(Arc::new(shop()).sell(vec![1, 2]).await.unwrap(), 2);
    isolated(async {
        let label = assert_send(shop().label(" tea ", (7, 0), str::to_uppercase, str::trim));
        assert_eq!(label.await, Some(("TEA".into(), 7)));
    })
    .await;
}
