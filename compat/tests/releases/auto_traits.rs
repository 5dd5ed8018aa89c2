//! A type's auto traits are API that no signature shows, and a new private field can take one away.

use std::marker::PhantomData;
use std::panic::{RefUnwindSafe, UnwindSafe};

/// The names of the auto traits that a type has.
macro_rules! auto_traits {
    ($type:ty) => {
        auto_traits!($type: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe)
    };
    ($type:ty: $($auto:ident),*) => {
        Vec::from_iter([$({
            // Where the bound holds, the inherent constant hides the trait's.
            struct Probe<T>(PhantomData<T>);
            #[allow(dead_code)]
            trait Lacks {
                const NAME: Option<&str> = None;
            }
            impl<T> Lacks for Probe<T> {}
            #[allow(dead_code)]
            impl<T: $auto> Probe<T> {
                const NAME: Option<&str> = Some(stringify!($auto));
            }
            Probe::<$type>::NAME
        }),*].into_iter().flatten())
    };
}

#[test]
fn no_public_type_has_lost_an_auto_trait() {
    assert_eq!(auto_traits!(std::cell::Cell<u8>), ["Send", "Unpin", "UnwindSafe"]);
    macro_rules! compare {
        ($($name:ident),*) => {$(
            let today = auto_traits!(batchlock::$name);
            for auto in auto_traits!(released::$name) {
                assert!(today.contains(&auto), "{} is no longer {auto}", stringify!($name));
            }
        )*};
    }
    compare!(
        Backoff, Builder, Error, ErrorKind, Guard, Held, Holder, Locker, OnLost, Request, Stats
    );
}
