//! The driver's own thread. It is why a locker outlives any one runtime, and why renewal goes on
//! while a user's runtime is blocked.

use std::io;

pub(super) fn spawn(driver: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    let (report, started) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("batchlock".into()).spawn(move || {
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
