//! What the table knows of one key.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::queue::{Queue, Refusal};
use crate::engine::request::{Ancestors, RequestId};
use crate::engine::ticket::Ticket;
use crate::store::Token;

#[derive(Default)]
pub(super) struct Entry {
    /// The last claim uses the key. Under it lie its lenders', and under those, lost ones.
    pub(super) claims: SmallVec<[Claim; 1]>,
    /// Boxed, because most keys never have one.
    pub(super) queue: Option<Box<Queue>>,
    /// A wake-up has come since the latest attempt on this key began.
    pub(super) is_woken: bool,
}

/// One request's use of one key, from the start of its attempt to the end of its hold.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) request: RequestId,
    /// The token on the key: the request's own, unless it borrows.
    pub(super) token: Token,
    pub(super) fence: u64,
    pub(super) is_granted: bool,
    pub(super) is_lost: bool,
}

impl Entry {
    /// The live claim that uses the key now.
    pub(super) fn user(&self) -> Option<Claim> {
        self.claims.last().copied().filter(|claim| !claim.is_lost)
    }

    pub(super) fn position(&self, request: RequestId) -> usize {
        let lost = || self.claims.iter().position(|claim| claim.request == request);
        self.live_position(request)
            .or_else(lost)
            .expect("a request has a claim on each of its keys")
    }

    /// Removes a claim. Returns its token, and whether another claim is left under that.
    pub(super) fn unclaim(&mut self, request: RequestId) -> (Token, bool) {
        let position = self.position(request);
        let Claim { token, .. } = self.claims.remove(position);
        // Each claim under a token was put right on top of another.
        let mut neighbours = self.claims.iter().skip(position.saturating_sub(1)).take(2);
        (token, neighbours.any(|claim| claim.token == token))
    }

    /// The one that a request would borrow the key from: its innermost ancestor with a claim.
    pub(super) fn lender(&self, ancestors: &Ancestors) -> Option<RequestId> {
        self.user()?;
        ancestors.iter().filter(|id| self.live_position(*id).is_some()).max()
    }

    /// The first in the queue, or for a key in use, the first that may borrow it.
    pub(super) fn next(&self) -> Option<Ticket> {
        let queue = self.queue.as_ref()?;
        self.user().map_or_else(|| queue.first(), |user| queue.first_borrower_from(user.request))
    }

    /// Whether someone has the key, here or elsewhere, as far as we know.
    pub(super) fn is_held(&self) -> bool {
        self.claims.iter().rev().take(2).any(|claim| claim.is_granted && !claim.is_lost)
            || self.refusal().is_some_and(|refusal| !refusal.is_key_free)
    }

    pub(super) fn queue_mut(&mut self) -> &mut Queue {
        self.queue.get_or_insert_default()
    }

    pub(super) fn refusal(&self) -> Option<&Refusal> {
        self.queue.as_ref()?.refusal.as_ref()
    }

    pub(super) fn release_watchers(&mut self, ready: &mut BTreeSet<Ticket>) {
        if let Some(queue) = &mut self.queue {
            ready.extend(std::mem::take(&mut queue.watchers));
        }
    }

    /// A borrower is younger than its lender, so the live claims are in order.
    fn live_position(&self, request: RequestId) -> Option<usize> {
        let order = |claim: &Claim| (!claim.is_lost).then_some(claim.request).cmp(&Some(request));
        self.claims.binary_search_by(order).ok()
    }
}
