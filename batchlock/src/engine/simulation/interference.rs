//! What callers do besides locking: they look at keys, set and free them, and close their
//! lockers.

use super::checker::Id;
use super::{MS, NODES, Run, Step, World};
use crate::manager::AdminRequest;
use crate::protocol::{Action, Admin, Call, Holder, HolderId, Key, Op, Route, StoreId, Verdict};

#[derive(Clone, Copy)]
pub(super) enum Interference {
    Look,
    TrySet,
    Free,
    Close,
}

impl World {
    pub(super) fn plan_interference(&mut self, spread: std::time::Duration) {
        use Interference::{Close, Free, Look, TrySet};
        let kinds: &[_] = match self.run {
            Run::Interference => &[Look, TrySet, Free, Free, Free, Free, Close],
            Run::Faults => &[Look, Look, TrySet, Close],
            _ => &[Look; 4],
        };
        for kind in kinds {
            if self.rng.bool() {
                let node = self.rng.usize(..NODES);
                self.plan_within(spread, Step::Interfere(node, *kind));
            }
        }
    }

    pub(super) fn interfere(&mut self, node: usize, kind: Interference) {
        let held =
            self.requests.live.values().flat_map(|it| &it.grant).flat_map(|it| it.fences.keys());
        let (held, any) = (Vec::from_iter(held.cloned()), self.rng.u8(..self.keys));
        let key = self.rng.choice(held).filter(|_| self.rng.bool()).unwrap_or(self.key(any));
        let admin = match kind {
            Interference::Look if self.rng.bool() => Admin::Inspect,
            Interference::Look => Admin::ReadQueue,
            Interference::TrySet if self.quorum.has_several() => return,
            Interference::TrySet => Admin::TrySet { value: "mark".into(), ttl: 100 * MS },
            Interference::Free => {
                let ids =
                    Vec::from_iter(self.holders(StoreId(0), &key).into_iter().map(|it| it.id));
                Admin::Free(if ids.is_empty() { vec![HolderId::Foreign(None)] } else { ids })
            }
            Interference::Close => {
                self.requests.count("a close");
                self.tell(node, |engine| engine.manager.close());
                return;
            }
        };
        let id = self.new_id();
        self.tell(node, |engine| {
            engine.manager.admin(
                id,
                AdminRequest {
                    ops: vec![Op::on(key, Action::Admin(admin))],
                    is_from_a_body: false,
                },
            )
        });
    }

    /// A hold with `on_lost = fail` checks its keys as it ends.
    pub(super) fn verify(&mut self, hold: Id) {
        let id = self.new_id();
        self.tell(hold.0, |engine| engine.manager.verify(id, hold.1));
    }

    /// A call has just run in the store, with these `verdicts`.
    pub(super) fn note_deletions(&mut self, call: &Call, verdicts: &[Verdict]) {
        let Call::Admin(ops) = call else { return };
        for (op, verdict) in ops.iter().zip(verdicts) {
            if matches!((&op.action, verdict), (Admin::Free(_), Verdict::Done)) {
                self.requests.causes.note_deletion(&op.keys[0], self.now);
                self.requests.count("a deletion");
            }
        }
    }

    pub(super) fn holders(&mut self, member: StoreId, key: &Key) -> Vec<Holder> {
        let call = Call::Admin(vec![Op { keys: [key.clone()].into(), action: Admin::Inspect }]);
        let (now, server) = (self.server_time(member), &mut self.servers[member.index()]);
        let (mut reply, _) = server.store.run(&self.identities[0], &call, Route::default(), now);
        let Some(Verdict::Found(mut found)) = reply.verdicts.pop() else { unreachable!() };
        found.remove(0)
    }
}
