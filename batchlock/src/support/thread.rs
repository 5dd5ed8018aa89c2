//! A thread with a runtime of its own. It is why a locker outlives any one runtime, and why renewal
//! goes on while a user's runtime is blocked.

use std::io;

/// For name lookups and credentials providers, which may block for good.
const MAX_BLOCKING_THREADS: usize = 64;

pub(crate) fn spawn(name: &str, work: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    let (report, started) = std::sync::mpsc::channel();
    std::thread::Builder::new().name(name.into()).spawn(move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        match runtime.enable_all().max_blocking_threads(MAX_BLOCKING_THREADS).build() {
            Ok(runtime) => {
                drop(report);
                runtime.block_on(work);
            }
            Err(error) => drop(report.send(error)),
        }
    })?;
    started.recv().map_or(Ok(()), Err)
}
