//! Blocking calls, and `#[locked(blocking)]`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use batchlock::ErrorKind::{Busy, InvalidInput, Lost};
use batchlock::{Locker, OnLost, Result, locked};
use rayon::prelude::*;
use testkit::{Server, wait_until};

use crate::support::*;

/// Counts the bodies that have run, and fails if two are inside at once.
#[derive(Default)]
struct Room {
    is_taken: AtomicBool,
    visits: AtomicU32,
}

impl Room {
    fn enter(&self) -> impl Drop + '_ {
        assert!(!self.is_taken.swap(true, SeqCst), "two bodies hold the key");
        self.visits.fetch_add(1, SeqCst);
        OnDrop(|| self.is_taken.store(false, SeqCst))
    }
}

#[locked(keys = "room:{number}", locker = locker, blocking)]
fn visit(locker: &Locker, number: usize, room: &Room) -> Result<()> {
    let _inside = room.enter();
    std::thread::sleep(MS / 10);
    Ok(())
}

#[locked(keys = "room:0", locker = locker)]
async fn visit_async(locker: &Locker, room: &Room) -> Result<()> {
    let _inside = room.enter();
    tokio::task::yield_now().await;
    Ok(())
}

fn lazy(server: &Server) -> Locker {
    builder().connect_lazy(server.url()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn threads_blocking_tasks_rayon_and_async_calls_exclude_each_other() {
    let (server, room) = (Server::start(), Arc::new(Room::default()));
    let (mut tasks, mut threads) = (tokio::task::JoinSet::new(), Vec::new());
    for locker in [lazy(&server), lazy(&server)] {
        let share = || (locker.clone(), room.clone());
        let (locker, room) = share();
        threads.push(std::thread::spawn(move || {
            (0..50).try_for_each(|_| {
                let guard = locker.lock(["room:0"]).blocking()?;
                drop(room.enter());
                guard.release_blocking()
            })
        }));
        let (locker, room) = share();
        threads.push(std::thread::spawn(move || {
            (0..50).into_par_iter().try_for_each(|_| visit(&locker, 0, &room))
        }));
        let (locker, room) = share();
        tasks.spawn_blocking(move || (0..50).try_for_each(|_| visit(&locker, 0, &room)));
        let (locker, room) = share();
        tasks.spawn(async move {
            for _ in 0..50 {
                visit_async(&locker, &room).await?;
            }
            Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>().unwrap();
    threads.into_iter().try_for_each(|thread| thread.join().unwrap()).unwrap();
    assert_eq!((room.visits.load(SeqCst), server.keys()), (400, vec![]));
}

#[test]
fn a_call_that_rayon_runs_on_top_of_a_body_is_busy_and_no_second_holder() {
    let (locker, room) = (builder().in_memory().unwrap(), Room::default());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let body = |_| {
        let _inside = room.enter();
        rayon::yield_now();
    };
    let (below, on_top) = pool.install(|| {
        rayon::join(|| locker.lock(["room:0"]).run_blocking(body), || visit(&locker, 0, &room))
    });
    let error = below.and(on_top).unwrap_err();
    assert!(
        error.kind() == Busy && error.is_deadlock() && error.key() == Some("room:0"),
        "{error}"
    );
}

#[test]
fn bodies_that_use_rayon_themselves_never_overlap() {
    let (server, rooms) = (Server::start(), [(); 3].map(|()| Room::default()));
    let (locker, pool) =
        (lazy(&server), rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap());
    let is_done = |job: &usize| {
        let body = |_| {
            let _inside = rooms[job % 3].enter();
            (0..16).into_par_iter().for_each(|_| std::thread::sleep(MS / 20));
            // As rayon does by itself while it waits, but every time.
            rayon::yield_now();
        };
        let result = locker.lock([job % 3]).wait(100 * MS).run_blocking(body);
        result.inspect_err(|error| assert_eq!(error.kind(), Busy)).is_ok()
    };
    let mut jobs = Vec::from_iter(0..90);
    wait_until("every job is done", || {
        jobs = pool.install(|| jobs.par_iter().filter(|job| !is_done(job)).copied().collect());
        jobs.is_empty()
    });
    assert_eq!(rooms.map(|room| room.visits.into_inner()), [30; 3]);
}

#[test]
fn nothing_is_borrowed_across_blocking_code_and_other_keys_are_free_to_take() {
    let locker = builder().wait(FOR_EVER).in_memory().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let is_refused =
        |result: Result<_>| result.is_err_and(|it| it.kind() == Busy && it.is_deadlock());
    for mode in MODES {
        let request = || in_mode(&locker, "a", mode);
        let body = |_| {
            assert!(is_refused(request().blocking()));
            assert!(is_refused(runtime.block_on(request().into_future())));
            assert_eq!(locker.lock_any(["a", "b"], 2).blocking().unwrap().keys().len(), 1);
            let borrow = async |_| locker.lock(["b"]).await.unwrap().keys().len();
            assert_eq!(runtime.block_on(locker.lock(["b"]).run(borrow)).unwrap(), 1);
        };
        request().run_blocking(body).unwrap();
        assert!(
            runtime.block_on(request().run(async |_| is_refused(request().blocking()))).unwrap()
        );
    }
    assert_eq!(locker.stats().held(), 0);
}

#[test]
fn two_threads_that_wait_for_each_other_are_told_so() {
    let (locker, both_hold) = (builder().in_memory().unwrap(), std::sync::Barrier::new(2));
    std::thread::scope(|scope| {
        let patient = scope.spawn(|| {
            locker.lock(["a"]).run_blocking(|_| {
                both_hold.wait();
                locker.lock(["b"]).blocking().map(drop)
            })
        });
        let body = |_| {
            both_hold.wait();
            wait_until("the other waits", || locker.stats().waiting() == 1);
            assert!(locker.lock(["a"]).wait(MS).blocking().unwrap_err().is_deadlock());
        };
        locker.lock(["b"]).run_blocking(body).unwrap();
        patient.join().unwrap().unwrap().unwrap();
    });
}

#[test]
fn a_body_runs_to_its_end_and_then_the_call_is_lost_unless_it_was_to_finish() {
    let server = Server::start();
    let locker = lazy(&server);
    for (on_lost, expected) in
        [(OnLost::Cancel, Err(Lost)), (OnLost::Fail, Err(Lost)), (OnLost::Finish, Ok(7))]
    {
        for is_seen_in_time in [true, false] {
            let (request, mut has_ended) = (locker.lock(["a"]).on_lost(on_lost), false);
            let request = if is_seen_in_time { request.lease(SHORT_LEASE) } else { request };
            let result = request.run_blocking(|held| {
                server.run(("DEL", "lock:a"));
                wait_until("it is lost", || held.is_lost() == is_seen_in_time);
                has_ended = true;
                7
            });
            assert_eq!((result.map_err(|error| error.kind()), has_ended), (expected, true));
        }
    }
}

#[test]
fn the_keys_are_free_before_a_panic_is_seen() {
    let server = Server::start();
    let locker = lazy(&server);
    let panic =
        catch_unwind(AssertUnwindSafe(|| locker.lock(["a"]).run_blocking(|_| panic!("boom"))));
    assert!(panic.is_err() && server.keys().is_empty());
    locker.try_lock(["a"]).run_blocking(drop).expect("the body has left this thread");
}

#[tokio::test]
async fn a_locker_on_a_users_runtime_refuses_to_block() {
    let locker = paused();
    assert_fails(locker.lock(["a"]).blocking(), InvalidInput, "Builder::runtime");
    assert_eq!(kind(locker.lock(["a"]).run_blocking(drop)), InvalidInput);
    assert_eq!(kind(visit(&locker, 0, &Room::default())), InvalidInput);
    assert_eq!(kind(locker.lock(["a"]).await.unwrap().release_blocking()), InvalidInput);
    assert!(held_keys(&locker).await.is_empty());
}

#[test]
fn the_attribute_takes_plain_functions_of_any_shape_and_every_option() {
    struct Table {
        locks: Locker,
        rows: Vec<String>,
    }
    impl Table {
        #[locked(keys = [name.parse::<usize>()?], locker = self.locks, held = held, blocking)]
        fn row(&mut self, name: &str) -> anyhow::Result<&mut String> {
            let Some(row) = self.rows.get_mut(name.parse::<usize>()?) else {
                anyhow::bail!("no such row");
            };
            row.extend(held.keys());
            Ok(row)
        }

        #[locked(
            blocking, shared = "all", locker = self.locks, max_hold = limit, release = background,
            on_error = |_| None
        )]
        fn first<T: From<String>>(&self, limit: std::time::Duration) -> Option<std::rc::Rc<T>> {
            std::thread::sleep(2 * MS);
            Some(T::from(self.rows.first()?.clone()).into())
        }
    }
    let mut table = Table { locks: builder().in_memory().unwrap(), rows: vec!["row ".into()] };
    table.row("0").unwrap().push('!');
    assert!(table.row("x").is_err() && table.row("1").is_err());
    assert_eq!(*table.first::<String>(FOR_EVER).unwrap(), "row 0!");
    assert_eq!(table.first::<String>(MS), None);
}
