//! Chooses the leases to restore before a call runs. The call itself then finds them in place, or
//! reports them missing as it always does. `restore.lua` has the rule for each key.

use std::time::{Duration, Instant};

use super::standing::Standing;
use crate::protocol::{Call, Identity, Keys, Mode, Provenance, Take, Token};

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
    pub(crate) ttl: Duration,
    pub(crate) provenance: &'a Provenance,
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
        let mut leases = Vec::new();
        let mut add = |keys, token, mode, ttl, provenance: Option<&'a Provenance>| {
            let provenance = provenance.filter(|it| it.confirmed_in < self.met_in);
            leases.extend(provenance.map(|provenance| Restore {
                keys,
                token,
                mode,
                ttl,
                provenance,
            }));
        };
        match call {
            Call::Renew(ops) => {
                for (keys, renew) in ops.iter().map(|op| (&op.keys, &op.action)) {
                    add(keys, renew.token, renew.mode, renew.ttl, renew.provenance.as_deref());
                }
            }
            Call::Lock { releases, acquires, .. } => {
                for (keys, release) in releases.iter().map(|op| (&op.keys, &op.action)) {
                    add(keys, release.token, release.mode, BRIEF_TTL, release.provenance.as_ref());
                }
                for op in acquires {
                    if let Take::Move { from, provenance } = &op.action.take
                        && let Some(token) = locker.token_in(from)
                    {
                        add(&op.keys, token, Mode::Exclusive, BRIEF_TTL, provenance.as_deref());
                    }
                }
            }
            Call::Heartbeat(_) | Call::Admin(_) => {}
        }
        (!leases.is_empty()).then(|| Restoration {
            leases,
            incarnation: self.id,
            own_fences_from: self.own_fences_from,
            // Another locker may yet extend the grace.
            ledger_ttl: 2 * (ends - now) + BRIEF_TTL,
        })
    }
}

impl Restore<'_> {
    pub(crate) fn fence(&self) -> u64 {
        self.provenance.fences.highest(self.keys)
    }
}
