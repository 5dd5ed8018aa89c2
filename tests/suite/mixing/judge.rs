//! Knows which bodies use each key, and fails if any two may not do so together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};

use batchlock::{Held, Mode};
use testkit::wait_until;

use crate::support::OnDrop;

pub const PERMITS: u32 = 2;

/// A body, as the seeds of the bodies around it and then its own. No two bodies have the same path.
pub type Path = Vec<u64>;

/// The path of a blocking body. It borrows nothing, so it counts as inside no other body.
pub fn unrelated(path: &Path) -> Path {
    [&[u64::MAX], &path[..]].concat()
}

#[derive(Default)]
pub struct Judge(Mutex<State>);

#[derive(Default)]
struct State {
    users: BTreeMap<String, Vec<User>>,
    /// The fence of each key's latest exclusive holder.
    fences: BTreeMap<String, u64>,
    seen: BTreeSet<&'static str>,
}

struct User {
    path: Path,
    mode: Mode,
    held: Held,
    /// The body that was granted the key, which is this one unless it borrows. A fence would not
    /// name a permit, since permits that are granted together share one.
    grantee: Path,
}

/// An operator frees these keys at any moment, so they may have two holders.
pub fn is_evictable(key: &str) -> bool {
    key.starts_with("evictable")
}

impl Judge {
    /// A body uses its keys until the result is dropped.
    pub fn enter(
        &self,
        path: &Path,
        held: &Held,
        modes: &BTreeMap<String, Mode>,
    ) -> impl Drop + use<'_> {
        let mut state = self.state();
        // This is checked under the mutex, so that no later holder has entered before this one.
        if !held.is_lost() {
            for (key, fence) in held.fences().filter(|(key, _)| !is_evictable(key)) {
                let user = User {
                    path: path.clone(),
                    mode: modes[key],
                    held: held.clone(),
                    grantee: path.clone(),
                };
                state.enter(key, fence, user);
            }
        }
        let path = path.clone();
        OnDrop(move || {
            self.state().users.values_mut().for_each(|all| all.retain(|it| it.path != path))
        })
    }

    pub fn note(&self, what: &'static str) {
        self.state().seen.insert(what);
    }

    pub fn seen(&self) -> BTreeSet<&'static str> {
        self.state().seen.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl State {
    fn enter(&mut self, key: &str, fence: u64, mut user: User) {
        let users = self.users.entry(key.into()).or_default();
        let encloses = |it: &&User| user.path.starts_with(&it.path);
        let is_lender = |it: &&User| encloses(it) && it.held.fence(key) == Some(fence);
        let (lost, valid): (Vec<_>, Vec<_>) = users.iter().partition(|it| it.held.is_lost());
        // A lender can be lost just after `Judge::enter` has found its borrower valid. The driver
        // also tells a lender of a loss before its borrowers. Either way, the borrower must follow.
        if lost.iter().any(is_lender) {
            return wait_until("a borrower is lost with its lender", || user.held.is_lost());
        }
        let (around, others): (Vec<_>, Vec<_>) = valid.into_iter().partition(encloses);
        let lender = around.iter().copied().find(is_lender);
        let is_borrower = lender.is_some();
        user.grantee = lender.map_or(&user.path, |it| &it.grantee).clone();
        assert!(is_borrower || around.is_empty(), "{key} was granted inside its holder");
        let is_compatible = |it: &&User| it.mode == user.mode && it.mode != Mode::Exclusive;
        assert!(others.iter().all(is_compatible), "unrelated bodies both have {key}");
        if user.mode == Mode::Permit {
            let permits = BTreeSet::from_iter(others.iter().map(|it| &it.grantee));
            assert!(!permits.contains(&user.grantee), "a permit is lent twice");
            assert!(permits.len() < PERMITS as usize, "{key} is past its limit");
        }
        let latest = self.fences.entry(key.into()).or_default();
        assert!(fence > *latest || is_borrower, "the fence of {key} did not grow");
        if user.mode == Mode::Exclusive {
            *latest = fence.max(*latest);
        }
        self.seen.extend(is_borrower.then_some("a borrower"));
        self.seen.extend((!others.is_empty()).then_some("company"));
        users.push(user);
    }
}
