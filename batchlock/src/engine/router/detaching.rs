//! A guard that ends and leaves its keys locked, for a request in any process to resume.
//!
//! The keys get a new token, or a late renewal under the old one would cut their TTL.

use std::time::Duration;

use super::Engine;
use super::holding::Releases;
use super::purpose::Purpose;
use crate::engine::answer::{Answer, Outcome};
use crate::engine::dispatch::{Failure, Patience};
use crate::engine::holds::Claimed;
use crate::engine::output::Output;
use crate::engine::request::RequestId;
use crate::engine::ticket::Ticket;
use crate::input::keys::Keys;
use crate::store::{Acquire, Action, Members, Op, Take, Token};
use crate::{Error, Mode};

pub(super) struct Detachment {
    pub(super) hold: RequestId,
    /// Names the result.
    pub(super) id: RequestId,
    pub(super) claimed: Claimed,
    /// Of the keys under their old token. They are sent only if it fails.
    pub(super) releases: Releases,
    pub(super) token: Token,
}

impl Engine {
    pub(super) fn why_not_detach(&self, hold: RequestId, keys: &Keys) -> Option<Error> {
        let (key, tie) = keys.iter().find_map(|key| Some((key, self.table.tie(hold, key)?)))?;
        Some(Error::invalid(format_args!("the guard was released, since key {key:?} {tie}")))
    }

    pub(super) fn detach(&mut self, detachment: Detachment, ttl: Duration) {
        let Detachment { claimed, releases, token, .. } = &detachment;
        let rewrite = |Op { keys, action }: &Op| {
            let Action::Release(old) = action else { unreachable!("they are releases") };
            let (token, label, rank) = (*token, claimed.label.clone(), Ticket::LAST_RANK);
            let take = Take::From(self.leases.owner(old.token).into());
            let acquire =
                Acquire { token, ttl, label, rank, enqueue: false, take, members: old.members };
            Op { keys: keys.clone(), action: Action::Acquire(acquire) }
        };
        let (rewrites, now) = (Vec::from_iter(releases.iter().map(rewrite)), self.now);
        self.dispatch.submit(
            Purpose::Detach(detachment.into()),
            rewrites,
            Patience::Since(now),
            now,
        );
    }

    /// Nobody gets a ticket after a failure, so the keys are freed under either token.
    pub(super) fn finish_detach(&mut self, it: Detachment, result: Result<Outcome, Failure>) {
        let Detachment { hold, id, claimed, mut releases, token } = it;
        let error = match &result {
            Err(failure) => Some(failure.error.clone()),
            Ok(Outcome { answers, .. }) => {
                match answers.iter().flat_map(Answer::missing_keys).next() {
                    Some(key) => {
                        let error = Error::taken_away(key);
                        self.note_late_loss(hold, claimed.label.clone(), &error);
                        Some(error)
                    }
                    None => answers.iter().find_map(|answer| answer.replication.clone().err()),
                }
            }
        };
        if error.is_none() {
            return self.outputs.push_back((id, Output::Released(Ok(()))));
        }
        releases.push(Op::release(claimed.keys.clone(), token, Mode::Exclusive, Members::ALL));
        self.release(hold, id, claimed, releases, error);
    }
}
