//! `detach`, and `resume`.

use std::time::Duration;

use batchlock::ErrorKind::{Busy, InvalidInput, Lost};
use batchlock::{Locker, Mode};
use futures_util::future::join_all;

use crate::support::*;

on_every_store! {
    a_ticket_works_once_and_ahead_of_any_waiter,
    of_those_who_race_with_one_ticket_one_wins,
    detached_keys_last_for_their_ttl_and_not_their_lease,
    a_ticket_is_lost_with_any_of_its_keys,
    a_wrong_ticket_touches_nothing,
    permits_and_exclusive_keys_on_loan_do_not_detach,
    detached_shared_keys_keep_a_writer_out_until_the_last_ticket_is_used,
    a_shared_key_detaches_and_resumes_beside_its_other_readers,
    a_ticket_for_shared_keys_works_once_and_only_in_their_mode,
    a_detached_share_lasts_for_its_ttl_and_is_lost_with_its_key,
    one_key_of_a_split_detaches_by_itself,
}

const SEATS: [&str; 3] = ["seat:1", "seat:2", "seat:3"];
const LONG: Duration = Duration::from_secs(600);

async fn detach_seats(locker: &Locker, ttl: Duration) -> String {
    locker.lock(SEATS).await.unwrap().detach(ttl).await.unwrap()
}

async fn a_ticket_works_once_and_ahead_of_any_waiter(locker: Locker) {
    let guard = locker.lock(SEATS).label("checkout").await.unwrap();
    let (before, waiter) = (guard.held(), enqueue(&locker, locker.lock(["seat:2"])).await);
    let ticket = guard.detach(LONG).await.unwrap();
    assert!(ticket.len() < 100 && ticket.chars().all(|it| it.is_ascii_alphanumeric() || it == '-'));
    assert!(before.is_lost() && locker.stats().held() == 0);
    assert_fails(locker.try_lock(["seat:1"]).await, Busy, "checkout");

    let resume = || locker.lock(SEATS.iter().rev()).resume(&ticket);
    let guard = resume().await.unwrap();
    assert!(before.fences().all(|(key, fence)| guard.fence(key) > Some(fence)));
    assert!(locker.holders(SEATS).await.unwrap().iter().all(|it| it.ttl() > Some(LONG)));
    assert_fails(resume().await, Lost, "ticket");
    assert_fails(guard.lend(resume()).await, Lost, "ticket");
    assert!(!waiter.is_finished());

    let next_ticket = guard.detach(LONG).await.unwrap();
    assert_fails(resume().await, Lost, "ticket");
    locker.lock(SEATS).resume(&next_ticket).run(async |_| ()).await.unwrap();
    waiter.await.unwrap().unwrap().release().await.unwrap();
    assert_fails(locker.lock(SEATS).resume(next_ticket).await, Lost, "ticket");
    assert!(held_keys(&locker).await.is_empty());
}

async fn of_those_who_race_with_one_ticket_one_wins(locker: Locker) {
    let ticket = detach_seats(&locker, LONG).await;
    let results = join_all((0..9).map(|_| locker.lock(SEATS).resume(&ticket).into_future())).await;
    let (won, lost): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert_eq!((won.len(), Vec::from_iter(lost.into_iter().map(kind))), (1, vec![Lost; 8]));
    assert_eq!(held_keys(&locker).await, SEATS);
}

async fn detached_keys_last_for_their_ttl_and_not_their_lease(locker: Locker) {
    let expired = detach_seats(&locker, 200 * MS).await;
    let guard = locker.lock(SEATS).lease(SHORT_LEASE).max_hold(SHORT_LEASE).await.unwrap();
    let ticket = guard.detach(LONG).await.unwrap();
    assert_eq!(kind(locker.lock(SEATS).resume(expired).await), Lost);
    assert_eq!(kind(locker.lock(SEATS).wait(SHORT_LEASE * 3 / 2).await), Busy);
    locker.lock(SEATS).resume(ticket).await.unwrap().release().await.unwrap();
}

async fn a_ticket_is_lost_with_any_of_its_keys(locker: Locker) {
    for seat in SEATS {
        let ticket = detach_seats(&locker, LONG).await;
        locker.force_release([seat]).await.unwrap();
        assert_fails(locker.lock(SEATS).resume(&ticket).await, Lost, seat);
        let holders = locker.holders(SEATS).await.unwrap();
        assert!(holders.iter().all(|it| it.key() != seat && it.ttl() <= Some(LONG)), "{holders:?}");
        locker.force_release(SEATS).await.unwrap();
    }
}

async fn a_wrong_ticket_touches_nothing(locker: Locker) {
    let ticket = detach_seats(&locker, LONG).await;
    let [owner, _, hash] = ticket.split('-').collect::<Vec<_>>()[..] else { panic!("{ticket}") };
    let malformed =
        ["", "ticket", &ticket[1..], &format!("{ticket} "), &format!("{owner}-1-{hash}"), "é-é-é"];
    for text in malformed {
        assert_fails(locker.lock(SEATS).resume(text).await, InvalidInput, "malformed");
    }
    for padding in ["0".into(), "+".into(), "0".repeat(50 << 20)] {
        let padded = ticket.replacen('-', &format!("-{padding}"), 1);
        assert_fails(locker.lock(SEATS).resume(padded).await, InvalidInput, "malformed");
    }
    assert_fails(locker.lock(SEATS).resume(&ticket[..ticket.len() - 8]).await, Lost, "cut short");
    for keys in [&SEATS[1..], &["seat:1seat:2", "seat:3"], &[]] {
        assert_fails(locker.lock(keys).resume(&ticket).await, Lost, "ticket");
    }
    for request in [
        locker.lock_any(SEATS, 3),
        locker.lock_any(SEATS, 3).shared(["a"]),
        locker.lock_permit("a", 1),
    ] {
        assert_fails(request.resume(&ticket).await, InvalidInput, "do not combine");
    }
    locker.lock(SEATS).resume(ticket).await.unwrap().release().await.unwrap();
}

async fn permits_and_exclusive_keys_on_loan_do_not_detach(locker: Locker) {
    for (request, ttl, cause) in [
        (locker.lock(["a"]).permit("b", 1), LONG, "is a permit"),
        (locker.lock(["a"]), Duration::ZERO, "at least 1 ms"),
        (locker.lock(["a"]), FOR_EVER, "at most 10 years"),
    ] {
        assert_fails(request.await.unwrap().detach(ttl).await, InvalidInput, cause);
        assert!(held_keys(&locker).await.is_empty());
    }
    let lender = locker.lock(["a", "b"]).await.unwrap();
    let borrow = async || lender.lend(locker.lock(["b", "c"])).await.unwrap();
    assert_fails(borrow().await.detach(LONG).await, InvalidInput, "is borrowed");
    let reader = lender.lend(locker.lock_shared(["b"])).await.unwrap();
    assert_fails(reader.detach(LONG).await, InvalidInput, "is borrowed");
    let borrower = borrow().await;
    assert_fails(lender.detach(LONG).await, InvalidInput, "is lent");
    assert_eq!(held_keys(&locker).await, ["b", "c"]);

    locker.force_release(["c"]).await.unwrap();
    assert_eq!(kind(borrower.detach(LONG).await), Lost);
    assert!(held_keys(&locker).await.is_empty());
}

async fn one_key_of_a_split_detaches_by_itself(locker: Locker) {
    let whole = locker.lock(["a", "b"]).shared(["c"]).await.unwrap();
    let [a, b, c] = whole.split().try_into().unwrap();
    let ticket = a.detach(LONG).await.unwrap();
    let resumed = locker.lock(["a"]).resume(ticket).await.unwrap();
    b.release().await.and(c.release().await).unwrap();
    assert_eq!(held_keys(&locker).await, ["a"]);
    resumed.release().await.unwrap();
}

async fn detached_shared_keys_keep_a_writer_out_until_the_last_ticket_is_used(locker: Locker) {
    let seat =
        |number: usize| locker.lock([format!("seat:{number}")]).shared(["venue"]).label("cart");
    let detach = async |number| seat(number).await.unwrap().detach(LONG).await.unwrap();
    let tickets = join_all((0..200).map(detach)).await;
    let holders = locker.holders(["venue"]).await.unwrap();
    assert_eq!((holders.len(), locker.stats().held()), (200, 0));
    assert!(holders.iter().all(|it| it.mode() == Mode::Shared && it.ttl() <= Some(LONG)));
    assert_fails(locker.try_lock(["venue"]).await, Busy, "cart");
    locker.lock_shared(["venue"]).wait(NO_WAIT).run(async |_| ()).await.unwrap();

    let writer = enqueue(&locker, locker.lock(["venue"])).await;
    let resume = |(number, ticket)| seat(number).resume(ticket).into_future();
    let guards = join_all(tickets.iter().enumerate().map(resume)).await;
    let mut highest_fence = None;
    for guard in guards.into_iter().map(Result::unwrap) {
        assert!(!writer.is_finished());
        highest_fence = highest_fence.max(guard.fence("venue"));
        guard.release().await.unwrap();
    }
    assert!(writer.await.unwrap().unwrap().fence("venue") > highest_fence);
}

async fn a_shared_key_detaches_and_resumes_beside_its_other_readers(locker: Locker) {
    let read = || locker.lock_shared(["venue"]);
    let shares = async || locker.holders(["venue"]).await.unwrap().len();
    let (reader, keeping) = (read().await.unwrap(), || read().keep(60 * SECOND));
    let lent = read().await.unwrap();
    let borrower = lent.lend(read()).await.unwrap();
    let guards = [reader.lend(read()).await.unwrap(), keeping().await.unwrap(), lent];
    let tickets = join_all(guards.map(async |guard| guard.detach(LONG).await.unwrap())).await;
    assert_eq!(shares().await, 4);

    for ticket in tickets {
        let resumed = keeping().resume(ticket).await.unwrap();
        let later =
            [read().await.unwrap(), keeping().await.unwrap(), resumed.lend(read()).await.unwrap()];
        resumed.release().await.unwrap();
        for guard in later {
            guard.release().await.unwrap();
        }
    }
    reader.release().await.and(borrower.release().await).unwrap();
    locker.try_lock(["venue"]).await.unwrap().release().await.unwrap();
}

async fn a_ticket_for_shared_keys_works_once_and_only_in_their_mode(locker: Locker) {
    let read = || locker.lock_shared(SEATS);
    let reader = read().await.unwrap();
    let ticket = read().await.unwrap().detach(LONG).await.unwrap();
    for wrong in [locker.lock(SEATS), locker.lock(&SEATS[..1]).shared(SEATS), read().shared(["a"])]
    {
        assert_fails(wrong.resume(&ticket).await, Lost, "name the shared ones");
    }
    let results = join_all((0..9).map(|_| read().resume(&ticket).into_future())).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 1);
    drop(results);
    assert_fails(read().resume(&ticket).await, Lost, "been used");
    reader.release().await.unwrap();
    assert!(held_keys(&locker).await.is_empty());
}

async fn a_detached_share_lasts_for_its_ttl_and_is_lost_with_its_key(locker: Locker) {
    let seats = || locker.lock(SEATS).shared(["venue"]);
    let expired = seats().await.unwrap().detach(200 * MS).await.unwrap();
    locker.lock(SEATS.iter().chain(&["venue"])).run(async |_| ()).await.unwrap();
    assert_eq!(kind(seats().resume(expired).await), Lost);

    let ticket = seats().await.unwrap().detach(LONG).await.unwrap();
    locker.force_release(["venue"]).await.unwrap();
    let reader = locker.lock_shared(["venue"]).await.unwrap();
    assert_fails(seats().resume(ticket).await, Lost, "venue");
    reader.release().await.unwrap();
}
