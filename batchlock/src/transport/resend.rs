//! Decides what to do with each fragment of a call that has failed.

use super::fragment::{Fragment, Packing};
use crate::protocol::{Action, Admin, Fault};

pub(crate) enum Resend {
    /// It goes as soon as its lane allows, split by slot if that has turned out to matter.
    Whole,
    AfterPause,
    KeyByKey,
}

/// Decides how the fragment is resent, and updates its tag. Returns `None` if it must not be
/// resent.
pub(crate) fn plan(
    fragment: &mut Fragment,
    fault: &Fault,
    was_with_others: bool,
) -> Option<Resend> {
    let is_upkeep = fragment.kind().is_upkeep();
    let Fragment { op, tag } = fragment;
    // A repeated forced release could remove a new foreign holder that has the same value.
    let is_repeatable =
        !matches!(op.action, Action::Admin(Admin::Free(_))) || !fault.may_have_run();
    tag.may_have_run |= fault.may_have_run();
    match fault {
        Fault::CrossSlot if tag.slot.is_none() => Some(Resend::Whole),
        Fault::Migrating if op.action.works_key_by_key() && tag.packing != Packing::Bare => {
            tag.packing = Packing::Bare;
            Some(Resend::KeyByKey)
        }
        _ if !is_repeatable => None,
        // One caller's bad operation must not fail the others in its call.
        Fault::Rejected(_) if was_with_others => {
            tag.packing = Packing::Alone;
            Some(Resend::Whole)
        }
        _ if is_upkeep => None,
        Fault::NotRun(_) | Fault::Unreachable(_) | Fault::Unanswered(_) => Some(Resend::Whole),
        Fault::Migrating => Some(Resend::AfterPause),
        Fault::Rejected(_) | Fault::CrossSlot => None,
    }
}
