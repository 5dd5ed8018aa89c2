//! The times on which lockers and stores must agree for queues to work. `queues.lua` repeats the
//! three TTLs, and the test that replays calls against it fails if they differ.

use std::time::Duration;

/// How often a locker that has waiters sends a heartbeat. A lost wake-up costs at most this long.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(600);
/// How long a heartbeat lasts. A new row also lasts this long before it needs a heartbeat.
pub(crate) const HEARTBEAT_TTL: Duration = Duration::from_millis(1300);
/// A key that expires within this time may be free before the next heartbeat sees it.
pub(crate) const NEAR_EXPIRY: Duration = Duration::from_millis(700);
/// How often a locker posts each of its rows again.
pub(crate) const REPOST_INTERVAL: Duration = Duration::from_secs(8);
/// How long a row lasts after it is posted, even if heartbeats continue.
pub(crate) const ROW_TTL: Duration = Duration::from_millis(9500);
/// How long a bid stays open. One that wins gets its whole lease, as if its acquire had been delayed
/// on the way. So this must be no longer than a network might delay that.
pub(crate) const BID_TTL: Duration = Duration::from_millis(10);

const _: () = {
    let interval = HEARTBEAT_INTERVAL.as_millis();
    assert!(2 * interval < HEARTBEAT_TTL.as_millis(), "one lost heartbeat must cost no place");
    assert!(HEARTBEAT_TTL.as_millis() + interval < 2000, "a dead waiter blocks for under 2 s");
    assert!(interval < NEAR_EXPIRY.as_millis(), "some heartbeat must see each expiry coming");
    assert!(
        REPOST_INTERVAL.as_millis() + 2 * interval < ROW_TTL.as_millis(),
        "a repost gets two chances"
    );
};
