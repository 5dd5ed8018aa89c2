//! Reads a script's reply. A reply that the script could not have given is refused as a whole.

use std::time::Duration;

use redis::{Value, from_redis_value_ref};

use super::scripts::Scripts;
use super::text::read_probe;
use crate::protocol::{
    Acquire, Admin, Call, Holder, Key, Mode, Observation, Op, Priority, Process, QueueEntry, Reply,
    Result, SetRow, Signal, Take, Usage, Verdict,
};
use crate::stores::record;

impl Scripts {
    /// `None` unless `value` is a reply that the script could have given to `call`.
    pub(crate) fn decode(
        &self,
        call: &Call,
        value: &Value,
        confirmation: Result<Duration>,
    ) -> Option<Reply> {
        let mut was_alive = false;
        let (lowest_fence, fence, clock, rest) = match (call, list(value)) {
            (Call::Lock { .. }, Some([lowest, fence, clock, notes @ ..])) => {
                (number(lowest)?, number(fence)?, number(clock)?, notes)
            }
            (Call::Lock { .. }, _) if *value == Value::Int(0) => (0, 0, 0, &[][..]),
            (Call::Lock { .. }, _) => {
                fences(value).map(|(low, high)| (low, high, high, &[][..]))?
            }
            (Call::Heartbeat(_), reply) => {
                let [flag, notes] = reply? else { return None };
                was_alive = number::<u8>(flag)? == 1;
                (0, 0, 0, list(notes)?)
            }
            (Call::Renew(_) | Call::Probe(_) | Call::Admin(_), notes) => (0, 0, 0, notes?),
        };
        let (mut notes, mut verdicts) = (Notes { rest, keys_read: 0 }, Vec::new());
        match call {
            Call::Lock { releases, rows, acquires } => {
                verdicts.reserve_exact(releases.len() + rows.len() + acquires.len());
                verdicts.extend(releases.iter().map(|op| missing(&notes.on(op))));
                for op in rows {
                    verdicts.push(match (op.action, &notes.on(op)[..]) {
                        (_, []) => Verdict::Done,
                        (SetRow::PostUnlessTaken(_), [(_, [])]) => Verdict::Posted,
                        _ => return None,
                    });
                }
                for op in acquires {
                    verdicts.push(acquired(op, &notes.on(op), fence)?);
                }
            }
            Call::Renew(ops) => verdicts.extend(ops.iter().map(|op| missing(&notes.on(op)))),
            Call::Heartbeat(ops) => {
                for op in ops {
                    let observations =
                        notes.on(op).iter().map(observation).collect::<Option<_>>()?;
                    verdicts.push(Verdict::Observed { was_alive, observations });
                }
            }
            Call::Probe(ops) => verdicts.resize(ops.len(), Verdict::Done),
            Call::Admin(ops) => {
                for op in ops {
                    verdicts.push(match op.action {
                        Admin::Inspect => found(&op.keys, &notes.on(op))?,
                        Admin::ReadQueue => queued(&notes.on(op))?,
                        Admin::Free(_) => missing(&notes.on(op)),
                        Admin::TrySet { .. } => refusal(&op.keys, &notes.on(op))?,
                    });
                }
            }
        }
        let clock = Some(clock).filter(|clock| *clock != 0);
        let is_sound = notes.rest.is_empty() && (fence.min(1)..=fence).contains(&lowest_fence);
        is_sound.then(|| Reply { fence, lowest_fence, clock, confirmation, ..Reply::new(verdicts) })
    }

    /// Reads a message that a script has published to this locker. Also returns its key.
    pub(crate) fn decode_message(&self, message: &[u8]) -> Option<(Key, Signal)> {
        if let Some((probe, wants)) = read_probe(message, |name| self.names.key(name)) {
            return Some((wants.first()?.0.clone(), Signal::Probed(probe.into(), wants)));
        }
        let (news, name) = str::from_utf8(message).ok()?.split_once(' ')?;
        let key = self.names.key(name.as_bytes())?;
        let signal = match news.split_once(':') {
            None => Signal::Wake(key.clone(), Priority(news.parse().ok()?)),
            Some((owner, fence)) => Signal::BidWon {
                key: key.clone(),
                token: self.identity.token_in(owner)?,
                fence: fence.parse().ok().filter(|fence| *fence > 0)?,
            },
        };
        Some((key, signal))
    }
}

/// A script's notes on single keys, in order. Each note starts with its key's position in `KEYS`.
struct Notes<'a> {
    rest: &'a [Value],
    keys_read: usize,
}

/// A key's position in its operation, and the rest of its note.
type Note<'a> = (usize, &'a [Value]);

impl<'a> Notes<'a> {
    /// Takes the notes on the next operation. A malformed note is never taken, so it is left over
    /// and spoils the reply.
    fn on<A>(&mut self, op: &Op<A>) -> Vec<Note<'a>> {
        let read = |note: &'a Value| {
            let (position, details) = list(note)?.split_first()?;
            let index = number::<usize>(position)?.checked_sub(self.keys_read + 1)?;
            (index < op.keys.len()).then_some((index, details))
        };
        let taken: Vec<_> = self.rest.iter().map_while(read).collect();
        self.rest = &self.rest[taken.len()..];
        self.keys_read += op.keys.len();
        taken
    }
}

fn fences(reply: &Value) -> Option<(u64, u64)> {
    let (highest, spare) = str::from_utf8(bytes(reply)?).ok()?.split_once(' ')?;
    let highest: u64 = highest.parse().ok()?;
    Some((highest.checked_sub(spare.parse().ok()?)?, highest))
}

fn positions(notes: &[Note]) -> Vec<usize> {
    notes.iter().map(|(index, _)| *index).collect()
}

fn missing(notes: &[Note]) -> Verdict {
    Verdict::missing(positions(notes))
}

/// The verdict on an acquire. A grant with no fence is refused.
fn acquired(op: &Op<Acquire>, notes: &[Note], fence: u64) -> Option<Verdict> {
    let take = &op.action.take;
    match (take, notes) {
        (Take::Any(_), _) => {
            let is_sound = notes.iter().all(|(_, details)| details.is_empty() && fence != 0)
                && notes.is_sorted_by(|a, b| a.0 < b.0);
            is_sound.then(|| Verdict::Picked(positions(notes)))
        }
        (_, []) => (fence != 0 || !take.takes_a_fence()).then_some(Verdict::Done),
        (Take::From(..) | Take::Move(..), [(_, [])]) => Some(missing(notes)),
        (Take::All(_), [(_, [])]) => take.has_shares().then(|| missing(notes)),
        (Take::All(_), _) => refusal(&op.keys, notes),
        (Take::From(..) | Take::Move(..), _) => None,
    }
}

fn refusal(keys: &[Key], notes: &[Note]) -> Option<Verdict> {
    match notes {
        [] => Some(Verdict::Done),
        [(index, [owned, is_first, left, mode, total, found @ ..])] => {
            let (key, left) = (&keys[*index], number::<u8>(left)?);
            let holder = match found {
                [] => None,
                [_, Value::Array(_)] => Some(holders(key, found)?.pop()?),
                [ttl, value] => Some(record::one_holder(key, bytes(value), millis(ttl))),
                _ => return None,
            };
            Some(Verdict::Refused {
                index: *index,
                holder: holder.map(Box::new),
                has_row: left >= 1,
                has_bid: left == 2,
                usage: usage(mode, total)?,
                owns_some: number::<u64>(owned)? > 0,
                is_first: number::<u8>(is_first)? == 1,
            })
        }
        _ => None,
    }
}

fn observation(&(index, details): &Note) -> Option<Observation> {
    let [is_next, ttl, mode, total] = details else { return None };
    let ttl = u64::try_from(number::<i64>(ttl)?).ok().map(Duration::from_millis);
    let (usage, is_next) = (usage(mode, total)?, number::<u8>(is_next)? == 1);
    Some(Observation { index, usage, ttl, is_next })
}

fn usage(mode: &Value, total: &Value) -> Option<Usage> {
    match str::from_utf8(bytes(mode)?).ok()? {
        "free" => Some(Usage::Free),
        name => Some(Usage::of(Mode::from_name(name)?, number(total)?)),
    }
}

fn found(keys: &[Key], notes: &[Note]) -> Option<Verdict> {
    let mut found = vec![Vec::new(); keys.len()];
    for (index, details) in notes {
        found[*index] = holders(&keys[*index], details)?;
    }
    Some(Verdict::Found(found))
}

/// Reads a key's TTL and its value, or else the time of its shares and the shares.
fn holders(key: &Key, found: &[Value]) -> Option<Vec<Holder>> {
    let [time, value] = found else { return None };
    let Some([mode, shares @ ..]) = list(value) else {
        return Some(record::holders(key, bytes(value), millis(time)));
    };
    let (mode, now) = (Mode::from_name(str::from_utf8(bytes(mode)?).ok()?)?, millis(time)?);
    let holder = |share: &[Value]| {
        let (text, expiry) = (String::from_utf8_lossy(bytes(&share[0])?), millis(share.get(1)?)?);
        Some(record::share_holder(key, mode, &text, expiry, now))
    };
    shares.chunks(2).map(holder).collect()
}

fn queued(notes: &[Note]) -> Option<Verdict> {
    let [(_, [now, rows])] = notes else { return None };
    let now = Duration::from_micros(number(now)?);
    let waiting = |row| {
        let (priority, heartbeat): (i64, Option<Vec<u8>>) = from_redis_value_ref(row).ok()?;
        let heartbeat = String::from_utf8_lossy(heartbeat.as_deref().unwrap_or_default());
        let process =
            heartbeat.rsplit_once(' ').and_then(|(process, _expiry)| Process::parse(process));
        Some(QueueEntry::new(Priority(priority), now, process))
    };
    list(rows)?.iter().map(waiting).collect::<Option<_>>().map(Verdict::Queued)
}

fn bytes(value: &Value) -> Option<&[u8]> {
    if let Value::BulkString(bytes) = value { Some(bytes) } else { None }
}

fn millis(value: &Value) -> Option<Duration> {
    number(value).map(Duration::from_millis)
}

/// Unlike `Value::as_sequence`, this does not read nil as an empty list, which would mean success.
fn list(value: &Value) -> Option<&[Value]> {
    if let Value::Array(items) = value { Some(items) } else { None }
}

fn number<T: TryFrom<i64>>(value: &Value) -> Option<T> {
    if let Value::Int(number) = value { T::try_from(*number).ok() } else { None }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::protocol::{Action, CallKind, Identity, IfRefused, Renew, Token};

    fn decode(action: &Action, reply: &str) -> Option<Vec<Verdict>> {
        let mut call = Call::empty(CallKind::of(action));
        call.add(Op::on("a".into(), action.clone()));
        let scripts = Scripts::new("", Arc::new(Identity::new([0; 12])));
        let value = redis::parse_redis_value(reply.as_bytes()).unwrap();
        Some(scripts.decode(&call, &value, Ok(Duration::ZERO))?.verdicts)
    }

    #[test]
    fn a_reply_that_the_script_cannot_give_is_never_a_grant() {
        let acquire = &Action::Acquire(Acquire {
            token: Token(1),
            ttl: Duration::MAX,
            label: "".into(),
            priority: Priority(1),
            if_refused: IfRefused::Enqueue,
            take: Take::EXCLUSIVE,
        });
        let with_note = |note: String| format!("*4\r\n:1\r\n:1\r\n:1\r\n{note}");
        let refusal = |at, mode| format!("*6\r\n:{at}\r\n:0\r\n:0\r\n:0\r\n$4\r\n{mode}\r\n:0\r\n");
        assert_eq!(decode(acquire, "$3\r\n7 2\r\n").unwrap(), [Verdict::Done]);
        assert!(decode(acquire, &with_note(refusal(1, "free"))).is_some());
        let notes = [
            "*0\r\n".into(),
            "*1\r\n:1\r\n".into(),
            refusal(0, "free"),
            refusal(2, "free"),
            refusal(1, "open"),
        ]
        .map(with_note);
        for reply in ["+OK\r\n", "$-1\r\n", "*0\r\n", ":0\r\n", ":7\r\n", ":-1\r\n"]
            .into_iter()
            .chain(["$3\r\n7 7\r\n", "$3\r\n7 8\r\n", "$1\r\n7\r\n"])
            .chain(notes.iter().map(String::as_str))
        {
            assert_eq!(decode(acquire, reply), None, "{reply:?}");
        }
    }

    #[test]
    fn nor_is_it_a_renewal() {
        let renew = &Action::Renew(Renew {
            record: None,
            token: Token(1),
            ttl: Duration::MAX,
            mode: Mode::Exclusive,
            fence: 0,
        });
        assert_eq!(decode(renew, "*0\r\n").unwrap(), [Verdict::Done]);
        assert_eq!(decode(renew, "*1\r\n*1\r\n:1\r\n").unwrap(), [Verdict::Missing(vec![0])]);
        for reply in ["+OK\r\n", "$-1\r\n", ":0\r\n", "*1\r\n:1\r\n", "*1\r\n*1\r\n:2\r\n"] {
            assert_eq!(decode(renew, reply), None, "{reply:?}");
        }
    }
}
