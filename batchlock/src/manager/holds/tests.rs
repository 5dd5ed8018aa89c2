use std::time::Instant;

use super::{HoldBasis, Holds, Overdue, TIME_TO_CANCEL};
use crate::manager::leases::{LeaseEvent, Leases};
use crate::protocol::{Error, ErrorKind, Expiry, RequestId, Token};
use crate::testing::{CONFIRMED, LEASE, MS, key, open_lease, request, together};

/// Holds that all use one lease, on "ab".
struct Family {
    holds: Holds,
    leases: Leases,
    token: Token,
    now: Instant,
}

impl Family {
    fn new() -> Self {
        let now = Instant::now();
        let mut leases = Leases::new(now);
        let token = open_lease(&mut leases, 1, "ab", now, None);
        Self { holds: Holds::default(), leases, token, now }
    }

    fn begin(&mut self, id: u64, lenders: &[u64], cutoff: Option<Instant>) -> Begun {
        let loans = lenders.iter().flat_map(|id| ["a", "b"].map(|it| (key(it), RequestId(*id))));
        let basis = HoldBasis {
            cutoff,
            leases: [self.token].into(),
            lenders: loans.collect(),
            executor: None,
        };
        self.leases.join(self.token, RequestId(id), 0);
        self.holds.begin(RequestId(id), request("ab", &[]), basis, &self.leases)
    }

    fn lose(&mut self, id: u64) -> Vec<u64> {
        let lost = self.holds.lose(RequestId(id), &ErrorKind::Lost.into());
        self.holds.check(&self.leases, self.now);
        lost.into_iter().map(|lost| lost.id.0).collect()
    }

    fn extended(&mut self) -> Vec<(u64, Option<Expiry>)> {
        let changed = Vec::from_iter(std::iter::from_fn(|| self.holds.pop_extended(&self.leases)));
        self.holds.check(&self.leases, self.now);
        changed.into_iter().map(|(id, until)| (id.0, until)).collect()
    }
}

type Begun = (Option<Expiry>, Option<Error>);

#[test]
fn a_hold_is_safe_no_longer_than_its_lease_its_max_hold_or_its_lender() {
    let mut family = Family::new();
    let (lease_end, soon) = (family.leases.safe_until(family.token), family.now + 100 * MS);
    assert_eq!(family.begin(1, &[], Some(lease_end.at + MS)).0, Some(lease_end));
    assert_eq!(family.begin(2, &[1], Some(soon)).0, Some(Expiry::of_max_hold(soon)));
    assert_eq!(family.begin(3, &[2], None).0, Some(Expiry::of_max_hold(soon)));
}

#[test]
fn a_loss_reaches_borrowers_but_not_lenders_and_is_reported_once() {
    let mut family = Family::new();
    family.begin(1, &[], None);
    family.begin(2, &[1], None);
    family.begin(3, &[2], None);
    assert_eq!(family.lose(2), [2, 3]);
    assert_eq!(family.lose(1), [1]);
    assert!(family.holds.end(RequestId(3), None).loss.is_some());
}

#[test]
fn a_borrower_whose_lender_ends_rests_on_that_ones_lender() {
    let mut family = Family::new();
    let (lease_end, _) = family.begin(1, &[], None);
    family.begin(2, &[1], Some(family.now + 100 * MS));
    family.begin(3, &[2], None);
    family.holds.end(RequestId(2), None);
    assert_eq!(family.extended(), [(3, lease_end)]);
    assert_eq!(family.holds.deadline(), None);
    assert_eq!(family.lose(1), [1, 3]);
}

#[test]
fn a_renewal_extends_borrowers_too_but_not_the_lost() {
    let mut family = Family::new();
    family.begin(1, &[], None);
    family.begin(2, &[1], None);
    family.begin(3, &[2], None);
    family.lose(3);
    let at = family.now + LEASE / 2;
    let Some(LeaseEvent::Renewal(id, _)) = family.leases.pop_due(together, at) else { panic!() };
    let Some(LeaseEvent::Extension(renewed)) = family.leases.finish_renewal(id, CONFIRMED, at)
    else {
        panic!()
    };
    let until = Some(family.leases.safe_until(family.token));
    assert!(until > Some(Expiry::of_the_lease(family.now + LEASE)));
    family.holds.unsettle(renewed);
    assert_eq!(family.extended(), [(1, until), (2, until)]);
}

#[test]
fn a_hold_is_lost_at_its_cutoff_and_then_stripped_with_its_borrowers() {
    let mut family = Family::new();
    let cutoff = family.now + 100 * MS;
    family.begin(1, &[], None);
    family.begin(2, &[1], Some(cutoff));
    family.begin(3, &[2], None);
    assert!(family.holds.pop_overdue(cutoff - MS).is_none());
    assert!(matches!(family.holds.pop_overdue(cutoff), Some(Overdue::Cutoff(RequestId(2), _))));
    family.lose(2);
    assert!(family.holds.pop_overdue(cutoff + TIME_TO_CANCEL - MS).is_none());
    let Some(Overdue::Stripped(stripped)) = family.holds.pop_overdue(cutoff + TIME_TO_CANCEL)
    else {
        panic!()
    };
    assert!(family.holds.pop_overdue(cutoff + TIME_TO_CANCEL).is_none());
    let stripped = stripped.iter().map(|(id, claimed)| (id.0, claimed.keys.len()));
    assert_eq!(Vec::from_iter(stripped), [(2, 2), (3, 2)]);
    assert!(
        family.holds.end(RequestId(2), None).claimed.keys.is_empty(),
        "they would be freed twice"
    );
}

#[test]
fn a_loss_during_an_attempt_is_found_when_its_hold_begins() {
    let mut family = Family::new();
    assert!(family.begin(1, &[], None).1.is_none());
    family.lose(1);
    assert!(family.begin(2, &[1], None).1.is_some(), "its lender is lost");
    family.leases.pop_due(together, family.now + LEASE);
    assert!(family.begin(3, &[], None).1.is_some(), "its lease is lost");
}

#[test]
fn a_lost_ancestor_fails_only_the_requests_that_need_its_keys() {
    let mut family = Family::new();
    family.begin(1, &[], None);
    assert!(family.holds.lost_ancestor(&request("bc", &[1])).is_none());
    family.lose(1);
    assert!(family.holds.lost_ancestor(&request("bc", &[1])).is_some());
    assert!(family.holds.lost_ancestor(&request("c", &[1])).is_none());
    assert!(family.holds.lost_ancestor(&request("bc", &[9])).is_none());
}
