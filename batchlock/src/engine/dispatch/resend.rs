//! What to do with each part of a call that failed.

use std::time::{Duration, Instant};

use super::part::{Packing, Part};
use crate::store::{Action, Admin, Fault};

const PAUSE_STEP: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);

pub(super) enum Resend {
    Whole,
    BySlot,
    KeyByKey,
    Never,
}

/// Decides, and notes in the part's tag how and when it goes again.
pub(super) fn plan(part: &mut Part, fault: &Fault, was_shared: bool, now: Instant) -> Resend {
    let Part { op, tag } = part;
    // The store looks no different after an eviction that ran and a new foreign holder.
    let is_repeatable =
        !matches!(op.action, Action::Admin(Admin::Evict(_))) || matches!(fault, Fault::NotRun(_));
    tag.may_have_run |= !matches!(fault, Fault::NotRun(_) | Fault::CrossSlot);
    match fault {
        Fault::CrossSlot if tag.slot.is_none() => Resend::BySlot,
        Fault::Migrating if op.action.works_key_by_key() && tag.packing != Packing::Bare => {
            tag.packing = Packing::Bare;
            Resend::KeyByKey
        }
        // One caller's fault must not fail the others.
        Fault::Rejected(_) if was_shared && is_repeatable => {
            tag.packing = Packing::Alone;
            Resend::Whole
        }
        Fault::NotRun(_) | Fault::Unanswered(_) | Fault::Migrating
            if is_repeatable && tag.resend_until.is_some() =>
        {
            tag.not_before = Some(now + PAUSE_STEP.saturating_mul(tag.failures).min(MAX_PAUSE));
            tag.failures = tag.failures.saturating_add(1);
            Resend::Whole
        }
        _ => Resend::Never,
    }
}
