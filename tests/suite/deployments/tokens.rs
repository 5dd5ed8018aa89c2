//! Logins that expire, and the provider that replaces them.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use batchlock::Builder;
use batchlock::ErrorKind::{Rejected, Unavailable};
use testkit::{Relay, Server, eventually, soon};

use crate::support::*;

type Login = Result<(String, String), &'static str>;

fn login(password: impl ToString) -> Login {
    Ok(("app".to_owned(), password.to_string()))
}

fn server() -> Server {
    let server = Server::start();
    server.add_user(true);
    server
}

/// A builder whose provider runs `misbehave` while the first counter is 0. The second counter
/// counts how often the provider is asked.
fn with_provider<F: Future<Output = Login> + Send>(
    misbehave: impl Fn() -> F + Send + Sync + 'static,
) -> (Builder, Arc<[AtomicUsize; 2]>) {
    let state = Arc::<[AtomicUsize; 2]>::default();
    let (shared, misbehave) = (state.clone(), Arc::new(misbehave));
    let provider = move || {
        let ([is_well, asks], misbehave) = (&*shared, misbehave.clone());
        asks.fetch_add(1, SeqCst);
        let is_well = is_well.load(SeqCst) > 0;
        async move { if is_well { login("secret") } else { misbehave().await } }
    };
    (builder().credentials_provider(provider), state)
}

#[tokio::test]
async fn a_holder_and_a_waiter_outlast_twenty_passwords() {
    let (server, current) = (server(), Arc::new(AtomicUsize::new(0)));
    let rotate = |password: usize| {
        server.run(("ACL", "SETUSER", "app", "resetpass", format!(">{password}")));
        server.run(("CLIENT", "KILL", "USER", "app"));
        // The provider lags, as one that caches its token does.
        std::thread::sleep(20 * MS);
        current.store(password, SeqCst);
    };
    let connect = async || {
        let current = current.clone();
        let provider = move || {
            let password = current.load(SeqCst);
            async move {
                tokio::time::sleep(MS).await;
                login(password)
            }
        };
        builder().credentials_provider(provider).connect(server.url()).await.unwrap()
    };
    rotate(0);
    let (holder, waiter, busy) = (connect().await, connect().await, connect().await);
    let guard = holder.lock(["a"]).lease(2 * SHORT_LEASE).await.unwrap();
    let waiting = enqueue(&waiter, waiter.lock(["a"]).wait(std::time::Duration::MAX)).await;
    let mut each_second = tokio::time::interval(SECOND);
    for password in 1..=20 {
        each_second.tick().await;
        let work = busy.lock(["b"]).await.unwrap();
        let release = tokio::spawn(work.release());
        rotate(password);
        release.await.unwrap().unwrap();
        assert!(!guard.is_lost() && !waiting.is_finished());
    }
    let fence = guard.fence("a");
    guard.release().await.unwrap();
    assert!(soon(waiting).await.unwrap().unwrap().fence("a") > fence);
}

async fn assert_asked_again<F: Future<Output = Login> + Send>(
    misbehave: impl Fn() -> F + Send + Sync + 'static,
    kind: batchlock::ErrorKind,
    text: &str,
) {
    let (server, (builder, state)) = (server(), with_provider(misbehave));
    let locker = builder.clone().response_timeout(2 * SECOND).connect_lazy(server.url()).unwrap();
    assert_fails(locker.lock(["a"]).await, kind, text);
    assert!(state[1].load(SeqCst) > 1);

    let asks = state[1].load(SeqCst);
    let recover = async {
        eventually("it is asked again", || state[1].load(SeqCst) > asks).await;
        state[0].store(1, SeqCst);
    };
    tokio::join!(builder.connect(server.url()), recover).0.unwrap();
    locker.lock(["a"]).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_provider_that_fails_is_asked_again() {
    assert_asked_again(|| async { Err("no role") }, Unavailable, "provider failed: no role").await;
}

#[tokio::test]
async fn a_provider_that_panics_is_asked_again() {
    assert_asked_again(|| async { panic!("a bug") }, Unavailable, "provider panicked").await;
}

#[tokio::test]
async fn a_provider_that_hangs_is_asked_again() {
    assert_asked_again(std::future::pending, Unavailable, "provider gave no answer").await;
}

#[tokio::test]
async fn a_provider_that_blocks_its_thread_is_asked_again() {
    let (_keep, never) = mpsc::channel::<()>();
    let never = std::sync::Mutex::new(never);
    let block =
        move || std::future::ready(never.lock().unwrap().recv().map_or(Err(""), |()| Err("")));
    assert_asked_again(block, Unavailable, "provider gave no answer").await;
}

#[tokio::test]
async fn a_provider_whose_token_is_refused_is_asked_again() {
    assert_asked_again(|| async { login("stale") }, Rejected, "username or password").await;
}

#[tokio::test]
async fn a_provider_that_blocks_delays_no_renewal() {
    let server = server();
    let gate = Arc::new(std::sync::Mutex::new(()));
    let shut = gate.clone();
    let provider = move || {
        drop(gate.lock());
        async { login("secret") }
    };
    for builder in [builder(), builder().runtime(tokio::runtime::Handle::current())] {
        let builder = builder.credentials_provider(provider.clone());
        let locker = builder.connect(server.url()).await.unwrap();
        let (open, opened) = mpsc::channel::<()>();
        let (shut, (done, is_shut)) = (shut.clone(), mpsc::channel());
        std::thread::spawn(move || (shut.lock(), done.send(()), opened.recv()).1);
        is_shut.recv().unwrap();
        let guard = locker.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
        let renewals = server.calls("pexpire");
        eventually("it outlasts its lease", || server.calls("pexpire") > renewals + 4).await;
        guard.release().await.unwrap();
        drop(open);
    }
}

/// Some services keep the connection, and refuse its commands.
#[tokio::test]
async fn a_login_that_expires_on_an_open_connection_is_replaced() {
    let server = server();
    let (relay, (builder, state)) =
        (Relay::to(&server), with_provider(|| async { login("secret") }));
    let locker = builder.connect(relay.url()).await.unwrap();
    let asks = state[1].load(SeqCst);
    relay.answer("EVALSHA", "-NOAUTH Authentication required.");
    let request = enqueue(&locker, locker.lock(["a"])).await;
    eventually("it logs in again", || state[1].load(SeqCst) > asks).await;
    relay.mend();
    soon(request).await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn the_login_that_is_set_last_is_used() {
    let server = server();
    let provided =
        builder().credentials("app", "wrong").credentials_provider(|| async { login("secret") });
    provided.clone().connect(server.url()).await.unwrap();
    assert_fails(
        provided.credentials("app", "wrong").connect(server.url()).await,
        Rejected,
        "password",
    );
}
