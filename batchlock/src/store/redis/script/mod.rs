//! Writes a call as the script's arguments, and reads the script's reply.

#[cfg(test)]
mod replay;

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use once_cell::sync::Lazy;
use redis::{Cmd, Value};

use crate::store::record::Identity;
use crate::store::redis::names::Names;
use crate::store::{Action, Call, Occupant, Op, Rank, Reply, Response, Stage, since_1970};

pub(super) const SOURCE: &str = concat!(
    include_str!("lua/prelude.lua"),
    include_str!("lua/owned.lua"),
    include_str!("lua/grant.lua"),
    include_str!("lua/lines.lua"),
    include_str!("lua/errands.lua"),
    include_str!("lua/contended.lua"),
);
static SCRIPT: Lazy<redis::Script> = Lazy::new(|| redis::Script::new(SOURCE));

pub(super) struct Script {
    pub(super) names: Names,
    pub(super) identity: Arc<Identity>,
    /// Cleared by the first server that lacks the command, or denies it.
    use_msetex: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Hash,
    /// Unlike `SCRIPT LOAD`, this needs only the one server, and no further rights.
    Source,
}

impl Script {
    pub(super) fn new(prefix: &str, identity: Arc<Identity>) -> Self {
        Self { names: Names::new(prefix), identity, use_msetex: AtomicBool::new(true) }
    }

    pub(super) fn encode(&self, call: &Call, form: Form) -> Cmd {
        let keys_in = |stages: &[Stage]| -> usize {
            let ops = call.ops.iter().filter(|op| stages.contains(&op.action.stage()));
            ops.map(|op| op.keys.len()).sum()
        };
        let key_count = call.key_count();
        let arg_count = 11 + key_count + 4 * call.ops.len();
        let mut cmd = Cmd::with_capacity(arg_count, 48 * arg_count);
        match form {
            Form::Hash => cmd.arg("EVALSHA").arg(SCRIPT.get_hash()),
            Form::Source => cmd.arg("EVAL").arg(SOURCE),
        };
        cmd.arg(key_count + if call.helpers { 2 } else { 0 });
        let mut name = self.names.prefix.clone();
        for key in call.ops.iter().flat_map(|op| op.keys.iter()) {
            name.truncate(self.names.prefix.len());
            name.push_str(key);
            cmd.arg(&name);
        }
        if call.helpers {
            cmd.arg(&self.names.helpers(call.slot));
        }
        let mode = match call.ops.first().map(|op| op.action.stage()) {
            Some(Stage::Renew) => "renew",
            Some(Stage::Errand) => "errands",
            _ => "lock",
        };
        cmd.arg((
            mode,
            key_count,
            keys_in(&[Stage::Renew, Stage::Release]),
            keys_in(&[Stage::Stand]),
        ));
        cmd.arg((self.use_msetex.load(Ordering::Relaxed), self.places(call)));
        let now_ms = since_1970().as_millis() as u64;
        call.ops.iter().for_each(|op| self.encode_op(&mut cmd, op, now_ms));
        cmd
    }

    /// What the lines need to know, in one argument, since each costs Redis time even if unread.
    fn places(&self, call: &Call) -> String {
        let mut words = String::with_capacity(32 + 24 * call.ops.len()) + &self.identity.id;
        for op in &call.ops {
            let _ = match op.action {
                Action::Stand(Some(Rank(rank))) => write!(words, " {rank}"),
                Action::Stand(None) => write!(words, " none"),
                Action::Acquire { rank: Rank(rank), queue, .. } => write!(words, " {rank} {queue}"),
                _ => Ok(()),
            };
        }
        words
    }

    fn encode_op(&self, cmd: &mut Cmd, Op { keys, action }: &Op, now_ms: u64) {
        let count = keys.len();
        let millis = |ttl: &Duration| ttl.as_millis() as u64;
        match action {
            Action::Release { token } => cmd.arg((count, self.identity.stamp(*token))),
            Action::Renew { token, ttl } => {
                cmd.arg((count, self.identity.stamp(*token), millis(ttl)))
            }
            Action::Stand(_) => cmd,
            Action::Acquire { token, ttl, label, .. } => {
                cmd.arg((count, self.identity.record(*token, now_ms, label), millis(ttl)))
            }
            Action::Inspect => cmd.arg(("inspect", count, "", "")),
            Action::Evict(value) => {
                cmd.arg(("evict", count, value.is_some(), value.as_deref().unwrap_or_default()))
            }
            Action::Mark { value, ttl } => cmd.arg(("mark", count, value, millis(ttl))),
        };
    }

    /// `None` unless `value` is a reply that the script could have given to `call`.
    pub(super) fn decode(&self, call: &Call, value: &Value, replicated: bool) -> Option<Response> {
        let (clock, fence, notes) = match value.as_sequence() {
            Some([clock, fence, use_msetex, notes]) => {
                self.use_msetex.fetch_and(number::<u8>(use_msetex)? == 1, Ordering::Relaxed);
                (number(clock)?, number(fence)?, notes.as_sequence()?)
            }
            _ => (number(value)?, number(value)?, &[][..]),
        };
        let notes = notes.iter().map(|note| {
            let (position, details) = note.as_sequence()?.split_first()?;
            Some((number::<usize>(position)?.checked_sub(1)?, details))
        });
        let mut notes = notes.collect::<Option<Vec<_>>>()?.into_iter().peekable();
        let (mut replies, mut first) = (Vec::with_capacity(call.ops.len()), 0);
        for op in &call.ops {
            let range = first..first + op.keys.len();
            let own =
                std::iter::from_fn(|| notes.next_if(|(position, _)| range.contains(position)));
            let reply = decode_reply(
                op,
                own.map(|(position, details)| (position - first, details)).collect(),
            )?;
            if reply == Reply::Done && op.action.stage() == Stage::Acquire && fence == 0 {
                return None;
            }
            replies.push(reply);
            first = range.end;
        }
        let clock = Some(clock).filter(|clock| *clock != 0);
        notes.next().is_none().then_some(Response { replies, fence, clock, replicated })
    }
}

fn decode_reply(op: &Op, notes: Vec<(usize, &[Value])>) -> Option<Reply> {
    Some(match (&op.action, &notes[..]) {
        (Action::Inspect, _) => {
            let mut occupants = vec![None; op.keys.len()];
            for (index, details) in notes {
                occupants[index] = decode_occupant(details.first()?);
            }
            Reply::Found(occupants)
        }
        (_, []) => Reply::Done,
        (Action::Release { .. } | Action::Renew { .. } | Action::Evict(_), _) => {
            Reply::Missing(notes.iter().map(|(index, _)| *index).collect())
        }
        (Action::Acquire { .. } | Action::Mark { .. }, [(index, [occupant, owned])]) => {
            Reply::Refused {
                index: *index,
                occupant: decode_occupant(occupant),
                owns_some: number::<u64>(owned)? > 0,
            }
        }
        _ => return None,
    })
}

fn decode_occupant(occupant: &Value) -> Option<Occupant> {
    let [ttl, value] = occupant.as_sequence()? else { return None };
    let value = if let Value::BulkString(bytes) = value { Some(bytes.clone()) } else { None };
    Some(Occupant { value, ttl: number(ttl).map(Duration::from_millis) })
}

fn number<T: TryFrom<i64>>(value: &Value) -> Option<T> {
    if let Value::Int(number) = value { T::try_from(*number).ok() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Token;

    #[test]
    fn a_reply_that_the_script_cannot_give_is_never_a_grant() {
        let script = Script::new("", Arc::new(Identity::new([0; 12])));
        let action = Action::Acquire {
            token: Token(1),
            ttl: Duration::MAX,
            rank: Rank(1),
            queue: true,
            label: "".into(),
        };
        let call = Call { slot: None, helpers: true, ops: vec![Op::on("a".into(), action)] };
        let decode = |reply: &str| {
            script.decode(&call, &redis::parse_redis_value(reply.as_bytes()).unwrap(), true)
        };
        let with_note = |note| format!("*4\r\n:1\r\n:1\r\n:1\r\n*1\r\n{note}");
        assert_eq!(decode(":7\r\n").unwrap().replies, [Reply::Done]);
        assert!(decode(&with_note("*3\r\n:1\r\n$-1\r\n:0\r\n")).is_some());
        let notes =
            ["*0\r\n", "*1\r\n:1\r\n", "*3\r\n:0\r\n$-1\r\n:0\r\n", "*3\r\n:2\r\n$-1\r\n:0\r\n"]
                .map(with_note);
        for reply in ["+OK\r\n", "$-1\r\n", "*0\r\n", ":0\r\n", ":-1\r\n"]
            .into_iter()
            .chain(notes.iter().map(String::as_str))
        {
            assert!(decode(reply).is_none(), "{reply:?}");
        }
    }
}
