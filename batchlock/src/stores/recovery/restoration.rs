//! Chooses the leases to restore before a call runs. The call itself then finds them in place, or
//! reports them missing as it always does. `restore.lua` has the rule for each key.

use std::time::{Duration, Instant};

use super::standing::Standing;
use crate::protocol::{
    Acquire, Call, Identity, Keys, LeaseRecord, Mode, MoveKind, Op, Provenance, Release, Renew,
    Take, Token, since_1970,
};

/// The TTL of keys that are restored only to be released or detached by the next command.
const BRIEF_TTL: Duration = Duration::from_secs(3);

/// The leases of one call that its primary may have forgotten. All their keys are in one slot.
pub(crate) struct Restoration<'a> {
    pub(crate) leases: Vec<Restore<'a>>,
    /// The id of the incarnation.
    pub(crate) incarnation: u64,
    /// A fence from this one up to the server's clock was given out by this incarnation.
    pub(crate) own_fences_from: u64,
    /// How long the store must remember what was restored.
    pub(crate) ledger_ttl: Duration,
}

pub(crate) struct Restore<'a> {
    pub(crate) keys: &'a Keys,
    pub(crate) token: Token,
    pub(crate) mode: Mode,
    pub(crate) weight: u32,
    pub(crate) ttl: Duration,
    pub(crate) fence: u64,
    pub(crate) acquired_ms: u64,
    pub(crate) label: &'a str,
}

impl Standing {
    /// Returns `None` if there is nothing to restore, as there never is outside a grace.
    pub(crate) fn restoration<'a>(
        &self,
        call: &'a Call,
        locker: &Identity,
        now: Instant,
    ) -> Option<Restoration<'a>> {
        let ends = self.restores_until.filter(|ends| now < *ends)?;
        let restore = |keys: &'a Keys, token, mode, provenance: &Provenance| {
            let (ttl, fence) = (BRIEF_TTL, provenance.fences.highest(keys));
            let restore =
                Restore { keys, token, mode, weight: 1, ttl, fence, acquired_ms: 0, label: "" };
            (provenance.confirmed_in < self.met_in).then_some(restore)
        };
        let renewed = |Op { keys, action }: &'a Op<Renew>| {
            let LeaseRecord { provenance, weight, acquired_ms, label } =
                action.record.as_deref()?;
            let restore = restore(keys, action.token, action.mode, provenance)?;
            let (weight, acquired_ms) = (*weight, *acquired_ms);
            Some(Restore { ttl: action.ttl, weight, acquired_ms, label, ..restore })
        };
        let released = |Op { keys, action }: &'a Op<Release>| {
            restore(keys, action.token, action.mode, action.provenance.as_ref()?)
        };
        let moved = |Op { keys, action }: &'a Op<Acquire>| {
            let Take::Move(source, _) = &action.take else { return None };
            // A move is of one lease, which is either exclusive or one share.
            let share = action.take.shares().next().filter(|_| !action.take.is_downgrade());
            let mode = share.map_or(Mode::Exclusive, |it| it.wanted.mode());
            let restore =
                restore(keys, locker.token_in(&source.owner)?, mode, source.provenance.as_ref()?)?;
            // Other readers go on using a share that is copied, so it must last until their next renewal.
            let ttl = if source.kind == MoveKind::Copy { action.ttl } else { restore.ttl };
            Some(Restore { ttl, label: &action.label, ..restore })
        };
        // The downgrade may have run already, and let other readers in. So its share goes back first, and
        // its exclusive key only matters if that came back from a snapshot.
        let downgraded = |Op { keys, action }: &'a Op<Acquire>| {
            let Take::Move(source, _) = &action.take else { return None };
            let share = action.take.shares().next().filter(|_| action.take.is_downgrade())?;
            let restore = restore(keys, share.token, Mode::Shared, source.provenance.as_ref()?)?;
            let acquired_ms = since_1970().as_millis() as u64;
            Some(Restore { ttl: action.ttl, acquired_ms, label: &action.label, ..restore })
        };
        let leases: Vec<_> = match call {
            Call::Renew(ops) => ops.iter().filter_map(renewed).collect(),
            Call::Lock { releases, acquires, .. } => releases
                .iter()
                .filter_map(released)
                .chain(acquires.iter().filter_map(downgraded))
                .chain(acquires.iter().filter_map(moved))
                .collect(),
            Call::Heartbeat(_) | Call::Probe(_) | Call::Admin(_) => return None,
        };
        (!leases.is_empty()).then(|| Restoration {
            leases,
            incarnation: self.id,
            own_fences_from: self.own_fences_from,
            // Another locker may yet extend the grace.
            ledger_ttl: 2 * (ends - now) + BRIEF_TTL,
        })
    }
}
