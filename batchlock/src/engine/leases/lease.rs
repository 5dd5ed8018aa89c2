//! One lease: its keys, its users, and when it is renewed.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::Error;
use crate::engine::request::{Options, RequestId};
use crate::engine::timers::earliest;
use crate::engine::ttl::{safe_until, ttl_for};
use crate::input::keys::{self, Key, Keys};
use crate::store::record::Identity;
use crate::store::{Action, Label, Occupant, Op, Renew, Token};

const MAX_RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Keys that bear one token in the store.
#[derive(Debug)]
pub(in crate::engine) struct Taken {
    pub(in crate::engine) token: Token,
    pub(in crate::engine) keys: Keys,
    /// They are known to last for `ttl` from `sent`.
    pub(in crate::engine) sent: Instant,
    pub(in crate::engine) ttl: Duration,
    pub(in crate::engine) acquired_ms: u64,
}

pub(super) struct Lease {
    taken: Taken,
    length: Duration,
    label: Label,
    users: SmallVec<[User; 1]>,
    /// When no user may hold any more. It only ever moves earlier, so a late renewal's TTL, which
    /// was cut to fit an older cutoff, is never too short.
    cutoff: Option<Instant>,
    renewal: Renewal,
    /// The latest renewal did not extend it.
    is_failing: bool,
    loss: Option<Error>,
}

struct User {
    request: RequestId,
    is_granted: bool,
    cutoff: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Renewal {
    Due(Instant),
    InFlight {
        sent: Instant,
        ttl: Duration,
    },
    /// The keys last until the cutoff.
    Needless,
}

impl Lease {
    pub(super) fn new(
        taken: Taken,
        options: &Options,
        cutoff: Option<Instant>,
        epoch: Instant,
    ) -> Self {
        Self {
            renewal: next_renewal(&taken, cutoff, epoch),
            taken,
            length: options.lease,
            label: options.label.clone(),
            users: SmallVec::new(),
            cutoff,
            is_failing: false,
            loss: None,
        }
    }

    pub(super) fn join(&mut self, request: RequestId) {
        self.users.push(User { request, is_granted: false, cutoff: None });
    }

    pub(super) fn grant(&mut self, request: RequestId, cutoff: Option<Instant>) {
        let position = self.position(request);
        self.users[position] = User { request, is_granted: true, cutoff };
        self.shorten_to_users();
    }

    pub(super) fn leave(&mut self, request: RequestId, unused: &[Key]) {
        self.users.remove(self.position(request));
        if self.has_users() {
            self.shorten_to_users();
        }
        if self.has_users() && !unused.is_empty() {
            self.taken.keys =
                keys::filter(&self.taken.keys, |key| unused.binary_search(key).is_err());
        }
    }

    pub(super) fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    /// The users that have been granted.
    pub(super) fn holds(&self) -> impl Iterator<Item = RequestId> {
        self.users.iter().filter(|user| user.is_granted).map(|user| user.request)
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.taken.keys.binary_search(key).is_ok()
    }

    pub(super) fn occupant(&self, identity: &Identity, now: Instant) -> Occupant {
        let Taken { token, sent, ttl, acquired_ms, .. } = self.taken;
        let value = Some(identity.record(token, acquired_ms, &self.label));
        Occupant { value, ttl: Some(sent + ttl - now) }
    }

    pub(super) fn safe_until(&self) -> Instant {
        let renewed = safe_until(self.taken.sent, self.taken.ttl);
        self.cutoff.map_or(renewed, |cutoff| cutoff.min(renewed))
    }

    pub(super) fn loss(&self) -> Option<&Error> {
        self.loss.as_ref()
    }

    /// The error for a lease that has run out, and is not yet known to be lost.
    pub(super) fn expiry(&self, now: Instant) -> Option<Error> {
        (self.loss.is_none() && self.safe_until() <= now).then(|| Error::ran_out(&self.taken.keys))
    }

    /// Returns its keys, unless it was lost already. It is still renewed: the keys that it has left
    /// stay held until their bodies stop.
    pub(super) fn lose(&mut self, error: &Error) -> Option<Keys> {
        self.loss.is_none().then(|| {
            self.loss = Some(error.clone());
            self.taken.keys.clone()
        })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let due = if let Renewal::Due(at) = self.renewal { Some(at) } else { None };
        earliest([due, self.loss.is_none().then(|| self.safe_until())])
    }

    /// `None` once the cutoff has passed.
    pub(super) fn start_renewal(&mut self, now: Instant) -> Option<Op> {
        if self.cutoff.is_some_and(|cutoff| cutoff <= now) {
            self.renewal = Renewal::Needless;
            return None;
        }
        let ttl = ttl_for(self.length, self.cutoff.map(|cutoff| cutoff - now));
        self.renewal = Renewal::InFlight { sent: now, ttl };
        let Taken { token, keys, .. } = &self.taken;
        Some(Op { keys: keys.clone(), action: Action::Renew(Renew { token: *token, ttl }) })
    }

    pub(super) fn finish_renewal(&mut self, is_confirmed: bool, now: Instant, epoch: Instant) {
        let Renewal::InFlight { sent, ttl } = self.renewal else {
            unreachable!("a renewal has exactly one result")
        };
        let was_failing = std::mem::replace(&mut self.is_failing, !is_confirmed);
        self.renewal = if is_confirmed {
            (self.taken.sent, self.taken.ttl) = (sent, ttl);
            next_renewal(&self.taken, self.cutoff, epoch)
        } else if was_failing {
            let pause = (ttl / 12).min(MAX_RETRY_PAUSE);
            Renewal::Due(align(now + pause, epoch, pause))
        } else {
            Renewal::Due(now)
        };
    }

    /// One that is failing keeps its own pace, or a server that drops each connection would be
    /// hammered.
    pub(super) fn renew_early(&mut self, now: Instant) {
        if !self.is_failing && !matches!(self.renewal, Renewal::InFlight { .. }) {
            self.renewal = Renewal::Due(now);
        }
    }

    fn position(&self, request: RequestId) -> usize {
        let position = self.users.iter().rposition(|user| user.request == request);
        position.expect("a request uses the lease of each of its claims")
    }

    fn shorten_to_users(&mut self) {
        let latest =
            self.users.iter().try_fold(None, |latest, it| Some(latest.max(Some(it.cutoff?))));
        self.cutoff = earliest([self.cutoff, latest.flatten()]);
    }

    /// Each of its keys, and each of its users.
    #[cfg(test)]
    pub(super) fn uses(&self) -> (Vec<Key>, Vec<RequestId>) {
        (self.taken.keys.to_vec(), self.users.iter().map(|user| user.request).collect())
    }

    #[cfg(test)]
    pub(super) fn check(&self, now: Instant) {
        assert!(self.has_users() && !self.taken.keys.is_empty());
        assert!(self.loss.is_some() || now < self.safe_until(), "it ran out unnoticed");
        let lasts = |cutoff| cutoff <= now || cutoff <= safe_until(self.taken.sent, self.taken.ttl);
        let is_renewed = !matches!(self.renewal, Renewal::Needless);
        assert!(is_renewed || self.cutoff.is_some_and(lasts), "its renewal stopped early");
        let outlasts =
            |user: &User| user.cutoff.is_none_or(|own| self.cutoff.is_some_and(|it| it <= own));
        assert!(self.users.iter().any(outlasts), "it is renewed past every max_hold");
    }
}

fn next_renewal(
    Taken { sent, ttl, .. }: &Taken,
    cutoff: Option<Instant>,
    epoch: Instant,
) -> Renewal {
    if cutoff.is_some_and(|cutoff| cutoff <= safe_until(*sent, *ttl)) {
        return Renewal::Needless;
    }
    Renewal::Due(align(*sent + *ttl / 3, epoch, *ttl / 12))
}

/// Rounds down to a whole number of steps.
fn align(at: Instant, epoch: Instant, step: Duration) -> Instant {
    at - Duration::from_nanos(((at - epoch).as_nanos() % step.as_nanos()) as u64)
}
