//! What to do with each part of a call that failed.

use super::fragment::{Fragment, Packing};
use crate::protocol::{Action, Admin, Fault};

pub(crate) enum Resend {
    /// As soon as its lane allows, and split by slot if that has turned out to matter.
    Whole,
    AfterPause,
    KeyByKey,
}

/// Decides, and notes in the part's tag how it goes again. `None` if it must not.
pub(crate) fn plan(fragment: &mut Fragment, fault: &Fault, was_shared: bool) -> Option<Resend> {
    let is_upkeep = fragment.kind().is_upkeep();
    let Fragment { op, tag } = fragment;
    // The store looks no different after an eviction that ran and a new foreign holder.
    let is_repeatable =
        !matches!(op.action, Action::Admin(Admin::Evict(_))) || !fault.may_have_run();
    tag.may_have_run |= fault.may_have_run();
    match fault {
        Fault::CrossSlot if tag.slot.is_none() => Some(Resend::Whole),
        Fault::Migrating if op.action.works_key_by_key() && tag.packing != Packing::Bare => {
            tag.packing = Packing::Bare;
            Some(Resend::KeyByKey)
        }
        _ if !is_repeatable => None,
        // One caller's fault must not fail the others.
        Fault::Rejected(_) if was_shared => {
            tag.packing = Packing::Alone;
            Some(Resend::Whole)
        }
        _ if is_upkeep => None,
        Fault::NotRun(_) | Fault::Unreachable(_) | Fault::Unanswered(_) => Some(Resend::Whole),
        Fault::Migrating => Some(Resend::AfterPause),
        Fault::Rejected(_) | Fault::CrossSlot => None,
    }
}
