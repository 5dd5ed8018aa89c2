//! Re-entry: who may use a key that this process has already claimed.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::hold::Hold;
use super::table::{Claim, Entry};
use super::ticket::Ticket;
use super::{Ask, Engine, Id};
use crate::Error;
use crate::input::keys::Key;

/// The claim that uses the key now. A lost hold keeps nobody out here: the store decides whether
/// it still has the key, just as it does for other processes.
pub(super) fn user(entry: &Entry, holds: &HashMap<Id, Box<Hold>>) -> Option<Claim> {
    let claim = *entry.claims.last()?;
    holds.get(&claim.owner).is_none_or(|owner| owner.loss.is_none()).then_some(claim)
}

impl Engine {
    /// The waiter whose turn is next: the first in line, or for a key in use, the first that may
    /// borrow it.
    pub(super) fn next_in_line(&self, key: &Key) -> Option<Ticket> {
        let entry = self.table.get(key)?;
        let mut tickets = entry.line.as_ref()?.waiters.iter().copied();
        let Some(user) = user(entry, &self.holds) else { return tickets.next() };
        tickets.take_while(|ticket| ticket.is_nested()).find(|ticket| {
            self.waiters
                .get(&ticket.id)
                .is_some_and(|waiter| waiter.ask.ancestors.contains(&user.request))
        })
    }

    /// The loss of an enclosing hold that `ask` would have borrowed from.
    pub(super) fn lost_ancestor(&self, ask: &Ask) -> Option<Error> {
        ask.ancestors.iter().filter_map(|id| self.holds.get(id)).find_map(|hold| {
            let loss = hold.loss.as_ref()?;
            ask.keys.iter().any(|key| hold.grant.fence(key).is_some()).then(|| loss.clone())
        })
    }

    /// Writes the fence of each key that `ask` borrows, and returns every hold that it thereby
    /// depends on, however indirectly.
    pub(super) fn borrow(&self, ask: &Ask, fences: &mut [u64]) -> Vec<Id> {
        let mut lenders = BTreeSet::new();
        for (key, fence) in ask.keys.iter().zip(fences) {
            let claims = self.table.get(key).map_or(&[][..], |entry| &entry.claims);
            let own = claims.iter().find(|claim| claim.request == ask.id);
            let Some(owner) = own.map(|claim| claim.owner).filter(|owner| *owner != ask.id) else {
                continue;
            };
            *fence =
                self.holds.get(&owner).and_then(|hold| hold.grant.fence(key)).unwrap_or_default();
            lenders.insert(owner);
            let sharers =
                claims.iter().filter(|claim| claim.owner == owner && claim.request != ask.id);
            lenders.extend(sharers.map(|claim| claim.request));
        }
        let indirect: Vec<_> = lenders
            .iter()
            .filter_map(|id| self.holds.get(id))
            .flat_map(|hold| &hold.lenders)
            .collect();
        lenders.extend(indirect);
        lenders.into_iter().filter(|id| self.holds.contains_key(id)).collect()
    }
}
