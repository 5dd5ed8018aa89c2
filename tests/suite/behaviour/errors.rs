//! What an error says, beyond its kind.

use batchlock::ErrorKind::InvalidInput;
use batchlock::{Error, Locker};

use crate::support::*;

on_every_store! {
    an_error_names_its_key,
    a_nested_busy_names_the_first_keys_held_around_it,
    a_holder_in_the_same_locker_is_pointed_out,
    oversized_text_is_not_sent,
}

async fn an_error_names_its_key(locker: Locker) {
    let key = |error: Error| error.key().map(String::from);
    let reader = locker.lock_shared(["b"]).await.unwrap();
    assert_eq!(key(locker.try_lock(["a", "b"]).await.unwrap_err()).unwrap(), "b");
    assert_eq!(key(reader.lend(locker.lock(["b"])).await.unwrap_err()).unwrap(), "b");
    assert_eq!(key(locker.lock_shared(["c"]).permit("c", 1).await.unwrap_err()).unwrap(), "c");
    assert_eq!(key(locker.lock(["a"]).lease(MS).await.unwrap_err()), None);
    let guard = locker.lock(["c", "d"]).await.unwrap();
    locker.force_release(["d"]).await.unwrap();
    assert_eq!(key(guard.release().await.unwrap_err()).unwrap(), "d");
}

async fn a_nested_busy_names_the_first_keys_held_around_it(locker: Locker) {
    assert!(locker.try_set("taken", "by another", 60 * SECOND).await.unwrap());
    let busy = async || locker.try_lock(["taken"]).await.unwrap_err().to_string();
    let inner = async |_| locker.lock(["b", "c"]).run(async |_| busy().await).await;
    let text = locker.lock(["a", "b"]).run(inner).await.unwrap().unwrap();
    assert!(text.ends_with(r#"the enclosing bodies hold "b", "c", "a""#), "{text}");
    let text = locker.lock(numbered(500)).run(async |_| busy().await).await.unwrap();
    assert!(text.ends_with(" and more") && text.matches("key:").count() == 10, "{text}");
    assert!(busy().await.ends_with(r#""by another""#));
}

async fn a_holder_in_the_same_locker_is_pointed_out(locker: Locker) {
    let _guard = locker.lock(["a"]).permit("p", 1).await.unwrap();
    for request in [locker.lock(["a"]), locker.lock_shared(["a"]), locker.lock_permit("p", 1)] {
        let error = request.wait(NO_WAIT).await.unwrap_err();
        let text = error.to_string();
        assert!(text.contains("this same locker") && text.contains("Guard::lend"), "{text}");
        assert!(!error.is_deadlock());
    }
    locker.lock(["b"]).await.unwrap().detach(60 * SECOND).await.unwrap();
    assert!(!locker.try_lock(["b"]).await.unwrap_err().to_string().contains("lend"));
}

async fn oversized_text_is_not_sent(locker: Locker) {
    let (most, too_much) = ("0".repeat(1 << 20), "0".repeat((1 << 20) + 1));
    assert_fails(locker.try_set("a", &too_much, SECOND).await, InvalidInput, "1 MiB");
    assert_fails(locker.list(&most, 1).await, InvalidInput, "4 KiB");
    assert!(locker.try_set("a", &most, SECOND).await.unwrap());
}
