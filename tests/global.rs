//! The global locker, which can be set only once and so needs a process of its own.

use batchlock::{ErrorKind, Guard, Held, Locker, Request, Result, locked};
use testkit::Server;

#[locked(keys = "item:{id}")]
async fn call(id: usize) -> Result<usize> {
    Ok(id)
}

/// What `#[tokio::test]` does: a runtime that ends with the test.
fn on_a_new_runtime<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test)
}

#[test]
fn one_global_locker_serves_many_runtimes_on_one_connection() {
    let server = Server::start();
    assert_eq!(on_a_new_runtime(call(0)).unwrap_err().kind(), ErrorKind::NotConfigured);
    let builder = Locker::builder().response_timeout(testkit::PATIENCE);
    on_a_new_runtime(async { batchlock::init(builder.connect(server.url()).await?) }).unwrap();
    assert_eq!(batchlock::init(Locker::in_memory()).unwrap_err().kind(), ErrorKind::InvalidInput);

    for id in 0..20 {
        assert_eq!(on_a_new_runtime(call(id)).unwrap(), id);
    }
    on_a_new_runtime(futures_util::future::try_join_all((0..100).map(async |id| {
        for _ in 0..500 {
            call(id).await?;
        }
        Result::<()>::Ok(())
    })))
    .unwrap();
    assert_eq!(batchlock::global().unwrap().stats().granted(), 50_020);
    assert_eq!((server.clients().len(), server.keys().len()), (1, 0));
}

#[test]
fn public_types_cross_threads() {
    fn shareable<T: Send + Sync + 'static>() {}
    fn sendable(_: impl Send) {}
    shareable::<(
        Locker,
        Request,
        Guard,
        Held,
        batchlock::Holder,
        batchlock::Error,
        batchlock::Stats,
    )>();

    let (locker, local) = (Locker::in_memory(), std::rc::Rc::new("key"));
    sendable((locker.holders([&local]), locker.force_release([&local]), locker.lock([&local])));
    sendable(locker.lock(["a"]).run(async |held| locker.lock(held.keys()).await));
    let error = std::io::Error::from(batchlock::Error::from(ErrorKind::Busy));
    assert_eq!(error.kind(), std::io::ErrorKind::ResourceBusy);
}
