//! Blocking calls, and `#[locked(blocking)]`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use batchlock::ErrorKind::{Busy, InvalidInput, Lost};
use batchlock::{Locker, Mode, OnLost, Request, Result, locked};
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use pollster::block_on;
use rayon::prelude::*;
use testkit::{Server, eventually, wait_until};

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
            // rayon sometimes runs another job while a body waits. This makes it do so every time.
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

/// Runs `on_top` on the thread of an async body that holds "room:0" in this mode, as rayon does with
/// a job that it steals.
fn stolen<T: Send>(locker: &Locker, mode: Mode, on_top: impl FnOnce() -> T + Send) -> T {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let body = async |_| assert_eq!(rayon::yield_now(), Some(rayon::Yield::Executed));
    let below = || block_on(in_mode(locker, "room:0", mode).run(body)).unwrap();
    pool.install(|| rayon::join(below, on_top)).1
}

#[test]
fn an_async_call_that_rayon_runs_on_top_of_a_body_borrows_only_to_read() {
    let (locker, other) = (builder().in_memory().unwrap(), builder().in_memory().unwrap());
    for (held, wanted) in MODES.into_iter().flat_map(|held| MODES.map(|wanted| (held, wanted))) {
        let request = || in_mode(&locker, "room:0", wanted).into_future();
        let results = [
            stolen(&locker, held, || block_on(request()).map(drop)),
            stolen(&locker, held, || block_on(try_join_all((0..50).map(|_| request()))).map(drop)),
            stolen(&locker, held, || {
                block_on(locker.lock(["b"]).run(async |_| request().await.map(drop)))?
            }),
            stolen(&locker, held, || {
                block_on(other.lock(["b"]).run(async |_| request().await.map(drop)))?
            }),
        ];
        for result in results {
            let expected =
                if [held, wanted] == [Mode::Shared; 2] { Ok(()) } else { Err((Busy, true)) };
            assert_eq!(result.map_err(|it| (it.kind(), it.is_deadlock())), expected);
        }
    }
    let nested = async |_| locker.lock(["b"]).run(async |_| ()).await;
    stolen(&locker, Mode::Exclusive, || block_on(locker.lock(["b"]).run(nested))).unwrap().unwrap();
}

#[test]
fn a_call_that_no_body_awaits_does_not_read_along_with_a_reader_inside_a_writer() {
    let locker = builder().in_memory().unwrap();
    let reader = async |_| block_on(locker.lock_shared(["a"]).into_future()).map(drop);
    let writer = async |_| locker.lock_shared(["a"]).run(reader).await?;
    let result = block_on(locker.lock(["a"]).run(writer)).unwrap();
    assert_eq!(result.map_err(|it| (it.kind(), it.is_deadlock())), Err((Busy, true)));
}

#[test]
fn async_bodies_that_use_rayon_never_overlap() {
    let (locker, room) = (builder().wait(100 * MS).in_memory().unwrap(), Room::default());
    let body = async |_| {
        let _inside = room.enter();
        (0..16).into_par_iter().for_each(|_| std::thread::sleep(MS / 20));
        rayon::yield_now();
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    let run = |_| block_on(locker.lock(["room:0"]).run(body)).map_err(|error| error.kind());
    let results: Vec<_> = pool.install(|| (0..120).into_par_iter().map(run).collect());
    assert!(results.iter().all(|it| matches!(it, Ok(()) | Err(Busy))) && results.contains(&Ok(())));
}

#[test]
fn calls_that_a_body_awaits_through_other_wakers_borrow_in_order() {
    let locker = builder().in_memory().unwrap();
    let order = std::cell::RefCell::new(Vec::new());
    let nested = async |number| {
        let inner =
            async |_| try_join_all((0..40).map(|_| locker.lock(["a"]).run(async |_| ()))).await;
        locker.lock(["a"]).run(inner).await??;
        order.borrow_mut().push(number);
        Ok::<_, batchlock::Error>(())
    };
    let body = async |_| {
        try_join_all((0..100).map(nested)).await.unwrap();

        // A sibling that is always awake, and so uses up each wake-up that would reach the body.
        let spin = futures_util::future::poll_fn(|cx| {
            cx.waker().wake_by_ref();
            std::task::Poll::Pending
        });
        let mut both = FuturesUnordered::from_iter([spin.boxed_local(), nested(100).boxed_local()]);
        both.next().await.unwrap().unwrap();

        // Siblings that are always ready, so that the body goes on for long without returning.
        let step = async |number| if number == 0 { nested(101).await } else { Ok(()) };
        let steps = futures_util::stream::iter(0..5000).map(step).buffer_unordered(4);
        steps.for_each(async |result| result.unwrap()).await;
    };
    block_on(locker.lock(["a"]).run(body)).unwrap();
    assert_eq!(order.into_inner(), Vec::from_iter(0..102));
}

#[track_caller]
fn assert_stops_its_holder(result: Result<batchlock::Guard>) {
    assert!(result.as_ref().is_err_and(|error| error.is_deadlock()), "{result:?}");
    assert_fails(result, Busy, "spawn_blocking");
}

#[tokio::test]
async fn a_blocking_call_fails_at_once_if_it_would_stop_the_runtime_of_its_holder() {
    let locker = builder().in_memory().unwrap();
    let hold = |request: Request| tokio::spawn(request.run(async |held| held.lost().await));
    let permit = |limit| locker.lock_permit("p", limit);
    let holders = [locker.lock(["a"]).shared(["r"]), permit(2), permit(2)].map(hold);
    eventually("they hold", || locker.stats().held() == 3).await;
    for request in
        [locker.lock(["a", "b"]), locker.lock_shared(["a"]), locker.lock(["r"]), permit(2)]
    {
        assert_stops_its_holder(request.blocking());
    }
    drop(locker.lock(["b"]).shared(["r"]).permit("p", 3).blocking().unwrap());

    let request = locker.lock(["a"]);
    let elsewhere = tokio::task::spawn_blocking(|| request.blocking());
    eventually("it waits", || locker.stats().waiting() == 1).await;
    holders.iter().for_each(|holder| holder.abort());
    drop(elsewhere.await.unwrap().unwrap());
}

#[tokio::test]
async fn it_fails_too_once_an_earlier_waiter_on_that_runtime_is_granted() {
    let locker = builder().in_memory().unwrap();
    let (guard, watcher) = (locker.lock(["a"]).await.unwrap(), locker.clone());
    let earlier = enqueue(&locker, locker.lock(["a"])).await;
    std::thread::spawn(move || {
        wait_until("both wait", || watcher.stats().waiting() == 2);
        drop(guard);
    });
    assert_stops_its_holder(locker.lock(["a"]).blocking());
    drop(earlier.await.unwrap().unwrap());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_a_runtime_with_more_threads_it_stops_only_its_own_task() {
    let locker = builder().in_memory().unwrap();
    let task = async move {
        let (holder, watcher) = (locker.lock(["a"]), locker.clone());
        let other_task = tokio::spawn(holder.run(async move |_| {
            eventually("the call waits", || watcher.stats().waiting() == 1).await;
        }));
        eventually("it holds", || locker.stats().held() == 1).await;
        tokio::task::block_in_place(|| drop(locker.lock(["a"]).blocking().unwrap()));
        other_task.await.unwrap().unwrap();

        let blocking = async {
            eventually("it holds", || locker.stats().held() == 1).await;
            assert_stops_its_holder(locker.lock(["a"]).blocking());
        };
        let holding = locker.lock(["a"]).run(async |held| held.lost().await);
        tokio::select! { () = blocking => {}, _ = holding => unreachable!() }
    };
    tokio::spawn(task).await.unwrap();
}
