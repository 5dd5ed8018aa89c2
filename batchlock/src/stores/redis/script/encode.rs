//! Writes a call as its script's keys and arguments.

use std::fmt::Write;
use std::time::Duration;

use foldhash::HashSet;
use redis::Cmd;

use super::scripts::{Form, RESTORE, Scripts, hash, restore_hash, source};
use super::text::{Wanted, write_probe};
use crate::protocol::{
    Acquire, Admin, Call, HolderId, IfRefused, Key, Mode, MoveKind, Op, Release, Renew, Route,
    SetRow, Slot, Take, since_1970,
};
use crate::stores::record;
use crate::stores::recovery::{Restoration, Restore};

/// `single.lua` passes all its keys to one command.
const MOST_SHORT_KEYS: usize = 1000;

type LockOps<'a> = (&'a [Op<Release>], &'a [Op<SetRow>], &'a [Op<Acquire>]);

impl Scripts {
    pub(crate) fn encode(&self, call: &Call, route: Route, form: Form) -> Cmd {
        let key_count = call.key_count();
        let most_args = 12 + 3 * key_count.min(64) + key_count;
        let mut cmd = Cmd::with_capacity(most_args, 32 * most_args);
        match form {
            Form::Hash => cmd.arg("EVALSHA").arg(hash(call.kind())),
            Form::Source => cmd.arg("EVAL").arg(source(call.kind())),
        };
        cmd.arg(key_count + if route.has_helpers { 2 } else { 0 });
        let mut text = String::with_capacity(256) + &self.names.prefix;
        call.keys().for_each(|key| {
            text.truncate(self.names.prefix.len());
            text.push_str(key);
            cmd.arg(&text);
        });
        if route.has_helpers {
            cmd.arg(&self.names.helpers(route.slot));
        }
        match call {
            Call::Lock { releases, rows, acquires } => {
                self.encode_lock(&mut cmd, (releases, rows, acquires), route, &mut text);
            }
            Call::Renew(ops) => {
                cmd.arg(
                    key_count - ops.iter().filter(|op| op.action.mode != Mode::Exclusive).count(),
                );
                cmd.arg((key_count, ops.iter().map(|op| op.action.fence).max().unwrap_or(0)));
                for Op { keys, action: Renew { token, ttl, mode, .. } } in ops {
                    match *mode != Mode::Exclusive {
                        true => cmd.arg((self.identity.owner(*token), millis(*ttl))),
                        false => cmd.arg((
                            keys.len(),
                            record::write_stamp(&self.identity, *token, &mut text),
                            millis(*ttl),
                        )),
                    };
                }
            }
            Call::Heartbeat(ops) => {
                cmd.arg((&self.identity.id, self.identity.process.to_string()));
                for Op { keys, action } in ops {
                    let modes = action.timed.iter().take(keys.len());
                    let modes =
                        String::from_iter(modes.map(|wanted| format!("{} ", Wanted(*wanted))));
                    cmd.arg((keys.len(), modes, millis(action.near)));
                }
            }
            Call::Probe(ops) => {
                cmd.arg((&self.identity.id, self.names.channel("")));
                for Op { keys, action } in ops {
                    let modes = keys.iter().map(|key| format!("{} ", Wanted(action.modes.of(key))));
                    cmd.arg((write_probe(&action.probe), String::from_iter(modes)));
                }
            }
            Call::Admin(ops) => {
                cmd.arg((&self.identity.id, key_count));
                for Op { keys, action } in ops {
                    match action {
                        Admin::Inspect => cmd.arg(("inspect", keys.len())),
                        Admin::ReadQueue => cmd.arg("queue"),
                        Admin::Free(holders) => cmd.arg("free").arg(holders_to_remove(holders)),
                        Admin::TrySet { value, ttl } => cmd.arg(("set", value, millis(*ttl))),
                    };
                }
            }
        }
        cmd
    }

    /// Adds the arguments of `lock.lua`, or their short form for `single.lua`.
    fn encode_lock(&self, cmd: &mut Cmd, ops: LockOps, route: Route, text: &mut String) {
        let (releases, rows, acquires) = ops;
        let (releases, shares) =
            releases.split_at(releases.partition_point(|op| op.action.mode == Mode::Exclusive));
        let last_released: usize = releases.iter().map(|op| op.keys.len()).sum();
        let last_row = last_released + shares.len() + rows.len();
        let last_key = last_row + acquires.iter().map(|op| op.keys.len()).sum::<usize>();
        let is_plain = shares.is_empty() && is_plain(rows, acquires);
        let is_single = releases.len() + rows.len() + acquires.len() == 1;
        let is_long = !(is_plain && is_single && route.has_helpers && last_key <= MOST_SHORT_KEYS);
        if is_long {
            cmd.arg((&self.identity.id, last_released, last_row, last_key, is_plain));
        }
        for Op { keys, action } in releases {
            let stamp = record::write_stamp(&self.identity, action.token, text);
            cmd.arg((is_long.then_some(keys.len()), stamp));
        }
        for Op { action, .. } in shares {
            cmd.arg(("leave", self.identity.owner(action.token)));
        }
        for Op { action, .. } in rows {
            let change = match action {
                SetRow::Post(_) => "post",
                SetRow::PostUnlessTaken(_) => "unless",
                SetRow::Withdraw { is_last: false, .. } => "withdraw",
                SetRow::Withdraw { is_last: true, .. } => "last",
            };
            cmd.arg((change, action.priority().0));
        }
        let (mut digits, mut terms) =
            (itoa::Buffer::new(), String::with_capacity(32 * acquires.len()));
        let now_ms = digits.format(millis(since_1970()));
        for Op { keys, action } in acquires {
            let Acquire { token, ttl, label, priority, if_refused, take } = action;
            record::write_exclusive(&self.identity, *token, now_ms, label, text);
            cmd.arg((is_long.then_some(keys.len()), &*text, millis(*ttl)));
            terms.push_str(itoa::Buffer::new().format(priority.0));
            terms.push_str(match if_refused {
                IfRefused::Leave => " leave",
                IfRefused::Bid if route.allows_bids => " bid",
                IfRefused::Bid | IfRefused::Enqueue => " enqueue",
            });
            self.write_take(&mut terms, keys, take);
            terms.push('\n');
        }
        // The terms go as one argument, because each argument costs Redis time even if the script
        // never reads it.
        if is_long || !acquires.is_empty() {
            cmd.arg(terms);
        }
    }

    pub(crate) fn encode_restoration(
        &self,
        restoration: &Restoration,
        slot: Option<Slot>,
        form: Form,
    ) -> Cmd {
        let Restoration { leases, incarnation, own_fences_from, ledger_ttl } = restoration;
        let keys = leases.iter().flat_map(|lease| lease.keys.iter());
        let names = Vec::from_iter(keys.map(|key| format!("{}{key}", self.names.prefix)));
        let mut cmd = match form {
            Form::Hash => redis::cmd("EVALSHA").arg(restore_hash()).take(),
            Form::Source => redis::cmd("EVAL").arg(RESTORE).take(),
        };
        cmd.arg(names.len() + 2).arg(names).arg(&self.names.restore_helpers(slot));
        cmd.arg((incarnation, own_fences_from, millis(*ledger_ttl)));
        for lease in leases {
            let record =
                record::exclusive(&self.identity, lease.token, lease.acquired_ms, lease.label);
            let Restore { mode, weight, ttl, fence, .. } = *lease;
            let terms = format!("{}::{weight} {} {fence}", mode.name(), millis(ttl));
            cmd.arg((lease.keys.len(), record, terms));
        }
        cmd
    }

    fn write_take(&self, text: &mut String, keys: &[Key], take: &Take) {
        match take {
            Take::Any(count) => _ = write!(text, " any {count}"),
            Take::From(ticket, _) => text.extend([" from ", &ticket.owner]),
            Take::Move(source, _) => text.extend(match source.kind {
                MoveKind::Plain => [" move ", &source.owner],
                MoveKind::Copy => [" copy ", &source.owner],
                MoveKind::Downgrade => [" from ", &source.owner],
            }),
            Take::All(_) => text.push_str(" all"),
        }
        for (position, key) in keys.iter().enumerate().take_while(|_| take.has_shares()) {
            if let Some(share) = take.share(key) {
                let (wanted, owner) = (Wanted(share.wanted), self.identity.owner(share.token));
                let kind = match (share.is_join, share.extends) {
                    (false, _) => "new",
                    (true, false) => "join",
                    (true, true) => "extend",
                };
                let _ = write!(text, " {position} {wanted} {owner} {kind}");
            }
        }
    }
}

/// Whether the acquires take all their keys exclusively, and no row is posted if they are granted.
fn is_plain(rows: &[Op<SetRow>], acquires: &[Op<Acquire>]) -> bool {
    let takes_all = |take: &Take| matches!(take, Take::All(_)) && !take.has_shares();
    let is_provisional = |op: &Op<SetRow>| matches!(op.action, SetRow::PostUnlessTaken(_));
    let are_all_taken = || {
        let taken = HashSet::from_iter(acquires.iter().flat_map(|op| op.keys.iter()));
        rows.iter().all(|op| taken.contains(&op.keys[0]))
    };
    acquires.iter().all(|op| takes_all(&op.action.take))
        && rows.iter().all(is_provisional)
        && (rows.is_empty() || are_all_taken())
}

/// The two arguments that tell `admin.lua` whom to remove.
fn holders_to_remove(holders: &[HolderId]) -> (&'static str, Vec<u8>) {
    let mut owners = Vec::new();
    for holder in holders {
        match holder {
            HolderId::Lease(owner) => owners.extend(owner.bytes().chain([b' '])),
            HolderId::Foreign(Some(value)) => return ("value", value.to_vec()),
            HolderId::Foreign(None) => return ("other", Vec::new()),
        }
    }
    ("owners", owners)
}

fn millis(span: Duration) -> u64 {
    span.as_millis() as u64
}
