//! The driver's own thread. It is why a locker outlives any one runtime, and why renewal goes on
//! while a user's runtime is blocked.

use std::io;

use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;

pub(super) fn spawn(driver: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    // A subscriber set for this thread alone should hear from the locker too.
    let dispatch = Some(tracing::dispatcher::get_default(Dispatch::clone))
        .filter(|dispatch| !dispatch.is::<NoSubscriber>());
    let (report, started) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("batchlock".into()).spawn(move || {
        let _subscribed = dispatch.as_ref().map(tracing::dispatcher::set_default);
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                drop(report);
                runtime.block_on(driver);
            }
            Err(error) => drop(report.send(error)),
        }
    })?;
    started.recv().map_or(Ok(()), Err)
}
