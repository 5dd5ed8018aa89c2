//! Arguments and locals drop as in the plain function, and before the release.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use batchlock::{Locker, Result, locked};
use futures_util::FutureExt;
use testkit::eventually;

use crate::support::builder;

/// Each drop: the name, and how many locks were held.
type Log = Arc<Mutex<Vec<(&'static str, u64)>>>;

struct Noisy(&'static str, Log, Locker);

impl Drop for Noisy {
    fn drop(&mut self) {
        self.1.lock().unwrap().push((self.0, self.2.stats().held()));
    }
}

struct Pair {
    left: Noisy,
    _right: Noisy,
}

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Return,
    Panic,
    Cancel,
}

/// Declares the same method with and without the attribute.
macro_rules! twins {
    ($($name:ident $(#[$attribute:meta])?),*) => {
        impl Noisy {$(
            $(#[$attribute])?
            #[allow(clippy::toplevel_ref_arg, clippy::too_many_arguments)]
            async fn $name(self, _unused: Noisy, _: Noisy, (_, _b): (Noisy, Noisy), Pair { left, .. }: Pair, ref _by_ref: Noisy, (_c, _d): (Noisy, Noisy), exit: Exit) -> Result<()> {
                let _local = Noisy("local", left.1.clone(), left.2.clone());
                left.1.lock().unwrap().push(("started", left.2.stats().held()));
                leave(exit).await
            }
        )*}
    };
}

twins!(plain, locked #[locked(keys = "a")]);

async fn leave(exit: Exit) -> Result<()> {
    match exit {
        Exit::Return => Ok(()),
        Exit::Panic => std::panic::resume_unwind(Box::new(())),
        Exit::Cancel => std::future::pending().await,
    }
}

#[async_trait]
trait Boxed {
    async fn boxed_plain(self, first: Noisy, pair: (Noisy, Noisy), exit: Exit) -> Result<()>;
    async fn boxed_locked(self, first: Noisy, pair: (Noisy, Noisy), exit: Exit) -> Result<()>;
}

#[async_trait]
impl Boxed for Noisy {
    async fn boxed_plain(self, _: Noisy, (a, _b): (Noisy, Noisy), exit: Exit) -> Result<()> {
        a.1.lock().unwrap().push(("started", a.2.stats().held()));
        leave(exit).await
    }

    #[locked(keys = "a")]
    async fn boxed_locked(self, _: Noisy, (a, _b): (Noisy, Noisy), exit: Exit) -> Result<()> {
        a.1.lock().unwrap().push(("started", a.2.stats().held()));
        leave(exit).await
    }
}

async fn drops<F: Future>(
    exit: Exit,
    call: impl FnOnce(&dyn Fn(&'static str) -> Noisy) -> F,
) -> Vec<(&'static str, u64)> {
    let (log, locker) = (Log::default(), builder().in_memory().unwrap());
    let call = call(&|name| Noisy(name, log.clone(), locker.clone()));
    let call = std::panic::AssertUnwindSafe(batchlock::with_locker(locker, call)).catch_unwind();
    tokio::select! {
        result = call => assert_eq!(result.is_err(), exit == Exit::Panic),
        () = eventually("the body starts", || !log.lock().unwrap().is_empty()), if exit == Exit::Cancel => {}
    }
    log.lock().unwrap().clone()
}

#[tokio::test]
async fn drops_keep_their_order_and_come_before_the_release() {
    macro_rules! native {
        ($method:ident, $exit:ident) => {
            drops($exit, |new| {
                let pair = Pair { left: new("left"), _right: new("right") };
                new("self").$method(
                    new("unused"),
                    new("_"),
                    (new("a"), new("b")),
                    pair,
                    new("ref"),
                    (new("c"), new("d")),
                    $exit,
                )
            })
        };
    }
    macro_rules! boxed {
        ($method:ident, $exit:ident) => {
            drops($exit, |new| new("self").$method(new("_"), (new("a"), new("b")), $exit))
        };
    }
    let while_held = |log: Vec<_>| log.into_iter().map(|(name, _)| (name, 1)).collect::<Vec<_>>();
    for exit in [Exit::Return, Exit::Panic, Exit::Cancel] {
        let plain = native!(plain, exit).await;
        assert_eq!(plain.len(), 12);
        assert_eq!(native!(locked, exit).await, while_held(plain));
        assert_eq!(boxed!(boxed_locked, exit).await, while_held(boxed!(boxed_plain, exit).await));
    }
}
