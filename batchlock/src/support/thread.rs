//! Starts a thread that has a tokio runtime of its own. A locker's work then outlives any user's
//! runtime, and goes on while that is blocked.

use std::io;

/// Name lookups and credentials providers use these threads, and may block for ever.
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
