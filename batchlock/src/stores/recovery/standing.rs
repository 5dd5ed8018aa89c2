//! Applies a primary's grace to a call, before it is sent and after it is answered.

use std::fmt::Display;
use std::time::{Duration, Instant};

use crate::protocol::{
    Acquire, BID_TTL, Call, Error, Generation, Incarnation, Issuer, KeyMap, Op, Owner, Reply,
    Share, Source, Take, Verdict, VoterTrust,
};
use crate::support::{Reporter, events};

/// How long a look at a primary is relied on. A failover normally ends every connection, but a
/// cluster's node keeps its clients, and can be the primary again later.
const LOOK_LASTS: Duration = Duration::from_secs(1);
/// When the next look is taken, so that no grant has to wait for it.
const LOOK_AGES: Duration = Duration::from_millis(800);
/// How far a promoted replica's clock may be behind the clock that dated a ticket.
const TICKET_CLOCK_SLACK: Duration = Duration::from_secs(60);

const _: () = assert!(
    LOOK_AGES.as_millis() + BID_TTL.as_millis() < LOOK_LASTS.as_millis(),
    "a bid must end before the look that allowed it"
);

/// What a locker may do on one incarnation, as of its latest look.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Standing {
    pub(crate) id: u64,
    /// The generation that began when the locker met this incarnation.
    pub(crate) met_in: Generation,
    pub(super) generation: Generation,
    /// When the server will have been up for a whole grace.
    pub(super) young_until: Instant,
    pub(super) looked_at: Instant,
    /// The cause of the grace that was running at the look.
    pub(super) grace: Option<Cause>,
    /// When the latest grace ends or ended, unless the locker ignores graces.
    pub(super) opens_at: Option<Instant>,
    pub(super) is_quorum_member: bool,
    pub(super) needs_endorsement: bool,
    pub(super) restores_until: Option<Instant>,
    /// A fence from this one up to the server's clock was given out by this incarnation.
    pub(super) own_fences_from: u64,
    /// Another incarnation's ticket is honored if it is later than this, on the server's clock. Its
    /// keys can then have come only with a slot that was moved here.
    pub(super) takes_tickets_from: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cause {
    NewServer,
    Start,
    Promotion,
    Eviction,
}

/// What becomes of one acquire.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Sent,
    Withheld,
    /// Its ticket is from another incarnation. The keys are taken over only to be freed.
    Revoked,
    /// It is a downgrade while leases are being restored. It takes no fence, because that would stop them.
    Unfenced,
}

impl Standing {
    /// Whether a call depends on its primary's incarnation. No other call reads or writes a marker.
    pub(crate) fn matters_to(call: &Call) -> bool {
        match call {
            Call::Lock { releases, acquires, .. } => {
                !acquires.is_empty() || releases.iter().any(|op| op.action.provenance.is_some())
            }
            Call::Renew(_) => true,
            Call::Heartbeat(_) | Call::Probe(_) | Call::Admin(_) => false,
        }
    }

    /// Whether a grant must be followed by another look before it counts.
    pub(crate) fn is_old(&self, now: Instant) -> bool {
        self.looked_at + LOOK_LASTS <= now
    }

    /// Whether it is time for that look, if no grant is to wait for it.
    pub(crate) fn is_aging(&self, now: Instant) -> bool {
        self.looked_at + LOOK_AGES <= now
    }

    /// Whether a grant counts with no check, vote or endorsement after it, and will for as long as a
    /// bid lasts.
    pub(crate) fn allows_bids(&self, now: Instant) -> bool {
        let is_alone = !self.is_quorum_member && !self.needs_endorsement;
        is_alone && self.grace.is_none() && !self.is_aging(now)
    }

    /// The cause of the running grace, and what is left of it.
    pub(crate) fn grace(&self, now: Instant) -> Option<(Cause, Duration)> {
        Some((self.grace?, self.opens_at? - now))
    }

    /// The call to send in place of `call`, if it must differ.
    pub(crate) fn screen(&self, call: &Call) -> Option<Box<Call>> {
        let Call::Lock { releases, rows, acquires } = call else { return None };
        if acquires.iter().all(|op| self.fate(&op.action) == Fate::Sent) {
            return None;
        }
        let plain_move = |op: &Op<Acquire>, owner: &Owner, shares: &KeyMap<Share>| {
            let take = Take::Move(Source::of(owner.clone()).into(), shares.clone());
            Op { keys: op.keys.clone(), action: Acquire { take, ..op.action.clone() } }
        };
        let screened = |op: &Op<Acquire>| match (self.fate(&op.action), &op.action.take) {
            (Fate::Withheld, _) => None,
            (Fate::Revoked, Take::From(ticket, shares)) => {
                Some(plain_move(op, &ticket.owner, shares))
            }
            (Fate::Unfenced, Take::Move(source, shares)) => {
                Some(plain_move(op, &source.owner, shares))
            }
            _ => Some(op.clone()),
        };
        let acquires = acquires.iter().filter_map(screened).collect();
        Some(Call::Lock { releases: releases.clone(), rows: rows.clone(), acquires }.into())
    }

    /// Turns the reply to a [screened](Self::screen) call into the reply to the original `call`.
    pub(crate) fn complete(
        &self,
        call: &Call,
        reply: &mut Reply,
        server: &dyn Display,
        now: Instant,
    ) {
        let Call::Lock { releases, rows, acquires } = call else { return };
        let mut answers = reply.verdicts.split_off(releases.len() + rows.len()).into_iter();
        let mut error = None;
        for op in acquires {
            reply.verdicts.extend(match self.fate(&op.action) {
                Fate::Sent | Fate::Unfenced => answers.next(),
                Fate::Revoked => {
                    answers.next().map(|it| if it.is_done() { Verdict::Revoked } else { it })
                }
                Fate::Withheld => {
                    let error = error.get_or_insert_with(|| self.explain(server, now)).clone();
                    Some(Verdict::Paused { error, has_run: false })
                }
            });
        }
    }

    /// Takes back the grants of a `call` that was `sent` before the locker learned of this standing,
    /// unless the primary was already out of any grace then.
    pub(crate) fn overrule(
        &self,
        (call, sent): (&Call, Instant),
        reply: &mut Reply,
        server: &dyn Display,
        now: Instant,
    ) {
        let Call::Lock { acquires, .. } = call else { return };
        let was_closed = !self.is_quorum_member && self.opens_at.is_some_and(|at| sent < at);
        for (op, verdict) in acquires.iter().rev().zip(reply.verdicts.iter_mut().rev()) {
            match self.fate(&op.action) {
                Fate::Revoked if verdict.is_done() => *verdict = Verdict::Revoked,
                Fate::Revoked => {}
                _ if was_closed && op.action.take.is_grant() => {
                    *verdict = Verdict::Paused { error: self.explain(server, now), has_run: true };
                }
                _ => {}
            }
        }
    }

    /// Describes the incarnation to the layers above, for a call that was `sent` then.
    pub(crate) fn incarnation(&self, sent: Instant) -> Incarnation {
        let trust = match self.opens_at {
            _ if !self.is_quorum_member => VoterTrust::Full,
            Some(at) if self.grace.is_some() || sent < at => {
                VoterTrust::Recovering((at - sent).as_millis().try_into().unwrap_or(u32::MAX))
            }
            Some(_) if sent < self.young_until => VoterTrust::Young,
            _ => VoterTrust::Full,
        };
        Incarnation {
            id: self.id,
            trust,
            generation: self.generation,
            restores_before: self.restores_until.map_or_else(Generation::default, |_| self.met_in),
        }
    }

    fn fate(&self, acquire: &Acquire) -> Fate {
        match &acquire.take {
            Take::From(ticket, _) if !self.honors(&ticket.issuer) => Fate::Revoked,
            take if take.is_grant() && self.grace.is_some() && !self.is_quorum_member => {
                Fate::Withheld
            }
            take if take.is_downgrade() && self.restores_until.is_some() => Fate::Unfenced,
            _ => Fate::Sent,
        }
    }

    /// Whether a ticket's keys cannot have come back from a snapshot or a lagging replica.
    fn honors(&self, Issuer { incarnations, seconds }: &Issuer) -> bool {
        incarnations.is_empty()
            || self.id == Incarnation::NAMELESS
            || incarnations.contains(&(self.id as u32))
            || self.takes_tickets_from
                < Duration::from_secs((*seconds).into()).saturating_sub(TICKET_CLOCK_SLACK)
    }

    fn explain(&self, server: &dyn Display, now: Instant) -> Error {
        let (cause, left) = self.grace(now).unwrap_or((Cause::Start, Duration::ZERO));
        Error::unavailable(format_args!("{server} {}", cause.explain(left)))
    }
}

impl Cause {
    /// Emits the event for a grace that has `left` to run. A new server's is no news.
    pub(crate) fn report(
        self,
        reporter: &Reporter,
        server: impl Display + Send + 'static,
        left: Duration,
    ) {
        let cause = match self {
            Self::NewServer => return,
            Self::Start => "restart",
            Self::Promotion => "failover",
            Self::Eviction => "eviction",
        };
        reporter.report(move || events::recovering(&server, cause, left.as_millis() as u64));
    }

    /// Says what has happened to a server, when locks resume, and what the user can do.
    pub(crate) fn explain(self, left: Duration) -> String {
        let seconds = left.as_secs_f64();
        let event = match self {
            Self::Eviction => {
                return format!(
                    "has evicted keys, which may have been locks, so new locks resume in \
                     {seconds:.1} s if it evicts no more; give it more memory and set \
                     maxmemory-policy to noeviction, or accept a second holder with \
                     Builder::allow_eviction or ?eviction=allow"
                );
            }
            Self::NewServer => "has just started",
            Self::Start => "has started or restarted",
            Self::Promotion => "has become the primary by a failover or a restart",
        };
        format!(
            "{event}, and may have forgotten locks that are still held, so new locks resume in \
             {seconds:.1} s; Builder::grace or ?grace= in the URL sets this pause"
        )
    }
}
