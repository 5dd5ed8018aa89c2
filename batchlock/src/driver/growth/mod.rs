//! Ten times the size may cost at most twenty times the [steps](crate::steps), for every public
//! call and mode. Work that grew with the square would cost a hundred times, under the engine's
//! mutex.

mod model;

use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join_all, try_join_all};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use self::model::{Deployment, LEASE, World};
use crate::api::guard::Guard;
use crate::api::locker::Locker;
use crate::api::on_lost::OnLost;
use crate::api::permit::Permit;
use crate::api::request::Request;
use crate::protocol::{Mode, Result};
use crate::steps::STEPS;

const SIZES: [usize; 2] = [200, 2000];
const MOST_GROWTH: u64 = 20;
/// Long enough for a waiter to become slow, and to be warned of.
const LONG: Duration = Duration::from_secs(6);

type Run = for<'a> fn(&'a World, Mode, usize) -> LocalBoxFuture<'a, ()>;

macro_rules! named {
    ($($name:ident),* $(,)?) => {
        &[$((stringify!($name), |world, mode, size| Box::pin($name(world, mode, size)))),*]
    };
}

const IN_EVERY_MODE: &[(&str, Run)] = named![
    a_batch_that_is_renewed_and_inspected,
    many_holds_that_are_renewed_and_lost,
    a_queue_for_one_key,
    holders_of_one_key_that_leave_in_any_order,
    tries_for_one_key,
    waiters_that_give_up_in_every_way,
    a_batch_that_waits_for_the_parts_of_a_split,
    a_batch_that_waits_for_another_lockers_parts,
    borrowers_whose_lender_is_split,
    borrowers_of_one_key,
    borrowers_whose_lender_passes_its_max_hold,
    a_batch_that_is_force_released,
];
const NOT_ON_A_QUORUM: &[(&str, Run)] = named![kept_keys];
const EXCLUSIVE_ON_ONE_MEMBER: &[(&str, Run)] = named![
    pickers_of_the_same_keys,
    a_picker_of_many_keys,
    tickets_and_try_set,
    detached_shares,
    a_queue_of_weights,
    a_busy_rate,
    tries_for_one_rate,
    a_batch_of_rates,
    a_batch_that_is_downgraded,
    many_deadlocks,
    one_long_deadlock
];

#[test]
fn ten_times_the_size_costs_at_most_twenty_times_the_steps() {
    let mut cases =
        Vec::from_iter(IN_EVERY_MODE.iter().map(|it| (it, Deployment::Quorum, Mode::Exclusive)));
    for deployment in [Deployment::OneServer, Deployment::Cluster] {
        for mode in [Mode::Exclusive, Mode::Shared, Mode::Permit] {
            cases.extend(
                IN_EVERY_MODE.iter().chain(NOT_ON_A_QUORUM).map(|it| (it, deployment, mode)),
            );
        }
        cases.extend(EXCLUSIVE_ON_ONE_MEMBER.iter().map(|it| (it, deployment, Mode::Exclusive)));
    }
    let mut too_steep = Vec::from_iter(steep("blocking calls", blocking_calls));
    for ((name, run), deployment, mode) in cases {
        let name = format!("{name}, {deployment:?}, {mode:?}");
        too_steep.extend(steep(&name, |size| {
            World::run(deployment, async |it| run(it, mode, size).await)
        }));
    }
    assert!(too_steep.is_empty(), "{too_steep:#?}");
}

/// Describes the growth of `run`, if that is too steep.
fn steep(name: &str, run: impl Fn(usize)) -> Option<String> {
    let [small, large] = SIZES.map(|size| {
        let before = STEPS.get();
        run(size);
        STEPS.get() - before
    });
    assert!(small as usize >= SIZES[0], "{name} took only {small} steps");
    let growth =
        format!("{name}: {small} steps, and then {:.1} times that", large as f64 / small as f64);
    println!("{growth}");
    (large > MOST_GROWTH * small).then_some(growth)
}

fn keys(size: usize) -> impl DoubleEndedIterator<Item = String> {
    (0..size).map(|number| format!("{number:06}"))
}

fn request(locker: &Locker, mode: Mode, keys: impl IntoIterator<Item = String>) -> Request {
    match mode {
        Mode::Exclusive => locker.lock(keys),
        Mode::Shared => locker.lock_shared(keys),
        Mode::Permit => keys.into_iter().fold(locker.lock([""; 0]), |it, key| it.permit(key, 1000)),
        Mode::Rate => unreachable!("a rate is not held, so it has cases of its own"),
    }
}

async fn take_all(requests: impl Iterator<Item = Request>) -> Vec<Guard> {
    try_join_all(requests.map(Request::into_future)).await.unwrap()
}

async fn run_all(requests: impl Iterator<Item = Request>) {
    try_join_all(requests.map(|request| request.run(async |_| yield_now().await))).await.unwrap();
}

/// Arranges `items` in one of three orders: as they are, reversed, or from the middle outwards.
fn in_order_number<T>(order: usize, mut items: Vec<T>) -> Vec<T> {
    let half = items.len() / 2;
    items[..[0, 2 * half, half][order]].reverse();
    items
}

async fn a_batch_that_is_renewed_and_inspected(world: &World, mode: Mode, size: usize) {
    let body = async |held: crate::Held| {
        sleep(2 * LEASE).await;
        assert!(keys(size).all(|key| held.fence(key).is_some()) && !held.time_left().is_zero());
        assert_eq!(world.other.holders(keys(size)).await.unwrap().len(), size);
        assert_eq!(world.other.list("", size).await.unwrap().len(), size);
    };
    request(&world.locker, mode, keys(size)).on_lost(OnLost::Fail).run(body).await.unwrap();
}

async fn many_holds_that_are_renewed_and_lost(world: &World, mode: Mode, size: usize) {
    let guards = take_all(keys(size).map(|key| request(&world.locker, mode, [key]))).await;
    sleep(LEASE).await;
    world.lose_data();
    join_all(guards.iter().map(Guard::lost)).await;
}

async fn a_queue_for_one_key(world: &World, mode: Mode, size: usize) {
    let lockers = [&world.locker, &world.other].into_iter().cycle().take(size);
    run_all(lockers.map(|locker| request(locker, mode, keys(1)))).await;
}

/// It uses half the size, which is the most permits that a key can have.
async fn holders_of_one_key_that_leave_in_any_order(world: &World, mode: Mode, size: usize) {
    let (count, locker) = (if mode == Mode::Exclusive { 1 } else { size / 2 }, &world.locker);
    for order in 0..3 {
        let guards = take_all((0..count).map(|_| request(locker, mode, keys(1)))).await;
        let writers = run_all((0..size).map(|_| locker.lock(keys(1))));
        tokio::join!(writers, async { drop(in_order_number(order, guards)) });
    }
    let guards = take_all((0..count).map(|_| request(locker, mode, keys(1)))).await;
    world.other.force_release(keys(1)).await.unwrap();
    join_all(guards.iter().map(Guard::lost)).await;
}

async fn tries_for_one_key(world: &World, mode: Mode, size: usize) {
    let one = || request(&world.locker, mode, keys(1)).wait(Duration::ZERO).into_future();
    assert!(join_all((0..size / 2).map(|_| one())).await.iter().any(Result::is_ok));
    let _holder = world.other.lock(keys(1)).await.unwrap();
    assert!(join_all((0..size).map(|_| one())).await.iter().all(Result::is_err));
}

async fn waiters_that_give_up_in_every_way(world: &World, mode: Mode, size: usize) {
    for (holder, key_count) in [(&world.locker, 1), (&world.other, 1), (&world.other, size)] {
        let _holder = holder.lock(keys(key_count)).await.unwrap();
        let wait = async |(index, key): (usize, String)| {
            let waits = [LONG, LONG, Duration::MAX];
            let request = request(&world.locker, mode, [key]).wait(waits[index % 3]);
            let result = timeout([LONG / 2, 2 * LONG, 2 * LONG][index % 3], request).await;
            assert!(!matches!(result, Ok(Ok(_))));
        };
        let wanted = Vec::from_iter(keys(key_count)).into_iter().cycle().take(size);
        let looks = join_all(keys(size).map(|key| world.other.waiters(key)));
        tokio::join!(join_all(wanted.enumerate().map(wait)), looks);
    }
    let holder = world.other.lock(keys(size)).await.unwrap();
    let waiters = keys(size).map(|key| request(&world.locker, mode, [key]).into_future());
    tokio::join!(join_all(waiters), async {
        sleep(LONG / 2).await;
        world.locker.close().await;
        drop(holder);
    });
}

async fn wait_for_parts(holder: &Locker, waiter: &Locker, mode: Mode, size: usize) {
    for order in 0..3 {
        let parts = request(holder, mode, keys(size)).await.unwrap().split();
        let release = async {
            for part in in_order_number(order, parts) {
                part.release().await.unwrap();
            }
        };
        let (guard, ()) = tokio::join!(waiter.lock(keys(size)).into_future(), release);
        guard.unwrap().release().await.unwrap();
    }
}

async fn a_batch_that_waits_for_the_parts_of_a_split(world: &World, mode: Mode, size: usize) {
    wait_for_parts(&world.locker, &world.locker, mode, size).await;
}

async fn a_batch_that_waits_for_another_lockers_parts(world: &World, mode: Mode, size: usize) {
    wait_for_parts(&world.locker, &world.other, mode, size).await;
}

async fn borrowers_whose_lender_is_split(world: &World, mode: Mode, size: usize) {
    let outer = request(&world.locker, mode, keys(size)).await.unwrap();
    let middle = outer.lend(request(&world.locker, mode, keys(size))).await.unwrap();
    let inner =
        middle.lend(take_all(keys(size).map(|key| request(&world.locker, mode, [key])))).await;
    sleep(LEASE).await;
    drop((middle.split(), outer.split()));
    sleep(LEASE).await;
    assert!(!inner.iter().any(Guard::is_lost));
}

async fn borrowers_of_one_key(world: &World, mode: Mode, size: usize) {
    let lender = request(&world.locker, mode, keys(1)).await.unwrap();
    let borrow = |_| request(&world.locker, mode, keys(1)).on_lost(OnLost::Fail);
    lender.lend(run_all((0..size).map(borrow))).await;
}

async fn borrowers_whose_lender_passes_its_max_hold(world: &World, mode: Mode, size: usize) {
    let lender = request(&world.locker, mode, keys(size)).max_hold(LEASE).await.unwrap();
    let borrow = |key: String| request(&world.locker, mode, [format!("own {key}"), key]);
    let _borrowers = lender.lend(take_all(keys(size).map(borrow))).await;
    world.other.lock(keys(size)).await.unwrap().release().await.unwrap();
}

async fn a_batch_that_is_force_released(world: &World, mode: Mode, size: usize) {
    for operator in [&world.locker, &world.other] {
        let guard = request(&world.locker, mode, keys(size)).await.unwrap();
        assert_eq!(operator.force_release(keys(size)).await.unwrap(), size);
        guard.lost().await;
    }
}

async fn kept_keys(world: &World, mode: Mode, size: usize) {
    let keeping = |keys: Vec<String>| request(&world.locker, mode, keys).keep(LEASE / 3);
    run_all([keeping(keys(size).collect())].into_iter()).await;
    run_all(keys(size).map(|key| keeping(vec![key]))).await;
    run_all((0..size).map(|_| keeping(keys(1).collect()))).await;
    run_all(keys(size).map(|key| world.locker.lock([key]))).await;
}

async fn pickers_of_the_same_keys(world: &World, _: Mode, size: usize) {
    for candidates in [1, 2, 10] {
        run_all((0..size).map(|_| world.locker.lock_any(keys(candidates).rev(), 1))).await;
    }
    let _busy = world.other.lock(["busy"]).await.unwrap();
    let with_own = |own| world.locker.lock_any(["busy".into(), own], 1);
    assert!(take_all(keys(size).map(with_own)).await.iter().all(|guard| guard.keys().len() == 1));
}

async fn a_picker_of_many_keys(world: &World, _: Mode, size: usize) {
    let _taken = world.other.lock(keys(size / 2)).await.unwrap();
    for at_most in [1, size] {
        let guard = world.locker.lock_any(keys(size), at_most).await.unwrap();
        assert_eq!(guard.keys().len(), at_most.min(size / 2));
        drop(guard.split());
    }
}

async fn tickets_and_try_set(world: &World, _: Mode, size: usize) {
    let ticket = world.locker.lock(keys(size)).await.unwrap().detach(LEASE).await.unwrap();
    let parts = world.other.lock(keys(size)).resume(ticket).await.unwrap().split();
    let tickets = try_join_all(parts.into_iter().map(|part| part.detach(LEASE))).await.unwrap();
    run_all(keys(size).zip(tickets).map(|(key, it)| world.locker.lock([key]).resume(it))).await;
    try_join_all(keys(size).map(|key| world.locker.try_set(key, "", LEASE))).await.unwrap();
    try_join_all((0..size).map(|_| world.locker.try_set("one", "", LEASE))).await.unwrap();
    try_join_all((0..size).map(|_| world.locker.ping())).await.unwrap();
}

async fn detached_shares(world: &World, _: Mode, size: usize) {
    let read = |locker: &Locker| locker.lock_shared(keys(size));
    let _company = read(&world.locker).await.unwrap();
    let ticket = read(&world.locker).await.unwrap().detach(LEASE).await.unwrap();
    let ticket = read(&world.other).resume(ticket).await.unwrap().detach(LEASE).await.unwrap();
    drop(read(&world.locker).resume(ticket).await.unwrap());

    let seat = |key| world.locker.lock([format!("seat {key}")]).shared(["venue"]);
    let detach = async |key| seat(key).await?.detach(LEASE).await;
    let tickets = try_join_all(keys(size).map(detach)).await.unwrap();
    run_all(keys(size).zip(tickets).map(|(key, ticket)| seat(key).resume(ticket))).await;
}

async fn a_queue_of_weights(world: &World, _: Mode, size: usize) {
    let permit = |weight| Permit::new("a", 100_000).weight(weight);
    let all = world.other.lock_permits(permit(100_000)).await.unwrap();
    let outer = world.locker.lock(["outer"]).await.unwrap();
    let waiting =
        run_all((1..=size as u32).map(|weight| world.locker.lock_permits(permit(weight))));
    tokio::join!(outer.lend(waiting), async { drop((sleep(LONG).await, all)) });
}

async fn a_busy_rate(world: &World, _: Mode, size: usize) {
    let permit =
        |number| Permit::new("a", 100).per(Duration::from_millis(50)).weight(number % 3 + 1);
    let lockers = [&world.locker, &world.other].into_iter().cycle();
    run_all((0..size as u32).zip(lockers).map(|(number, it)| it.lock_permits(permit(number))))
        .await;
}

async fn tries_for_one_rate(world: &World, _: Mode, size: usize) {
    let permit = Permit::new("a", size as u32 / 2).per(LONG);
    let tries =
        (0..size).map(|_| world.locker.try_lock([""; 0]).permits(permit.clone()).into_future());
    assert_eq!(join_all(tries).await.iter().flatten().count(), size / 2);
}

async fn a_batch_of_rates(world: &World, _: Mode, size: usize) {
    let add = |request: Request, key| request.permits(Permit::new(key, 1).per(LONG));
    run_all((0..2).map(|_| keys(size).fold(world.locker.lock(["a"]), add))).await;
}

async fn a_batch_that_is_downgraded(world: &World, _: Mode, size: usize) {
    let writer = world.locker.lock(keys(size)).await.unwrap();
    let all = writer.lend(world.locker.lock_shared(keys(size))).await.unwrap();
    let each = writer.lend(take_all(keys(size).map(|key| world.locker.lock_shared([key])))).await;
    let (_, released) = tokio::join!(
        run_all(keys(size).map(|key| world.other.lock_shared([key]))),
        writer.release()
    );
    sleep(LEASE).await;
    assert!(released.is_ok() && !all.is_lost() && !each.iter().any(Guard::is_lost));
}

/// Each guard's body waits for the key of the guard at the position that `next` gives.
async fn count_victims(guards: Vec<(&Locker, Guard)>, next: impl Fn(usize) -> usize) -> usize {
    let wait = async |(number, (locker, guard)): (usize, (&Locker, Guard))| {
        let result =
            guard.lend(locker.lock([format!("{:06}", next(number))]).wait(Duration::MAX)).await;
        result.is_err_and(|error| error.is_deadlock())
    };
    join_all(guards.into_iter().enumerate().map(wait)).await.into_iter().filter(|it| *it).count()
}

async fn many_deadlocks(world: &World, _: Mode, size: usize) {
    let lockers = [&world.locker, &world.other].into_iter().cycle();
    let guards = take_all(keys(size).zip(lockers.clone()).map(|(key, it)| it.lock([key]))).await;
    assert_eq!(count_victims(lockers.zip(guards).collect(), |number| number ^ 1).await, size / 2);
}

async fn one_long_deadlock(world: &World, _: Mode, size: usize) {
    let guards = take_all(keys(size).map(|key| world.locker.lock([key]))).await;
    let guards = guards.into_iter().map(|guard| (&world.locker, guard)).collect();
    assert_eq!(count_victims(guards, |number| (number + 1) % size).await, 1);
}

/// The memory store does a blocking call's work on the caller's thread.
fn blocking_calls(size: usize) {
    let locker = Locker::builder().lease(3600 * LEASE).in_memory().unwrap();
    for mode in [Mode::Exclusive, Mode::Shared, Mode::Permit] {
        let inner = |key| request(&locker, mode, [format!("inner {key}")]).blocking().unwrap();
        let body = |_| Vec::from_iter(keys(size).map(inner));
        let guards = request(&locker, mode, keys(size)).run_blocking(body).unwrap();
        guards.into_iter().try_for_each(Guard::release_blocking).unwrap();
    }
}
