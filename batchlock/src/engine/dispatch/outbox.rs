//! Holds each part for one member until its turn has come and its lane is open, and packs parts
//! into shared calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::lane::{Lane, MEMORY, Traffic};
use super::order::Order;
use super::part::{Part, SentCall, Tag};
use super::resend::Resend;
use crate::Error;
use crate::engine::slots::Slots;
use crate::engine::timers::earliest;
use crate::store::{Action, CallKind, Fault, Reply, ServerId, Slot};

/// Keeps Redis's pauses short. One batch may still be larger.
pub(in crate::engine) const KEYS_PER_CALL: usize = 1000;
/// Callers wait for these, and while Redis runs one, those answered by the last can go on.
pub(super) const KEYS_PER_LOCK_CALL: usize = 320;
/// ElastiCache Serverless takes 3,999 arguments in a command, and a call has up to 11 besides those
/// of its parts. One batch may still be larger.
pub(super) const ARGUMENTS_PER_CALL: usize = 3900;
/// Between the tries of a part whose slot is moving.
const PAUSE: Duration = Duration::from_millis(50);

type LaneId = (Traffic, ServerId);
/// Since when a server has owed an answer, and why, if that is known.
pub(super) type Silence<'a> = (Instant, Option<&'a Error>);

pub(super) struct Outbox {
    slots: Slots,
    /// Kept out of the order until the next poll, so that rows can still go before them.
    staged: VecDeque<Part>,
    order: Order,
    lanes: BTreeMap<LaneId, Lane>,
    paused: VecDeque<(Instant, Part)>,
    /// The first and the latest of a run of faults in each slot. A server that answers for its other
    /// slots is not silent, so this is what ends the wait for one that is moving or down.
    slot_faults: HashMap<Option<Slot>, (Instant, Instant)>,
    /// The start of a silence during which a majority has gone on without this member.
    lagging_since: Option<Instant>,
    /// What has come meanwhile. Most will be decided before it can go, and so need no release.
    deferred: VecDeque<Part>,
    calls_made: usize,
    window: usize,
}

impl Outbox {
    pub(super) fn new(slots: Slots, window: usize) -> Self {
        let (staged, order, lanes, paused, slot_faults, deferred) = Default::default();
        Self {
            slots,
            staged,
            order,
            lanes,
            paused,
            slot_faults,
            lagging_since: None,
            deferred,
            calls_made: 0,
            window,
        }
    }

    pub(super) fn slots(&self) -> &Slots {
        &self.slots
    }

    /// Returns whether the map is news. If so, what has not left yet follows it.
    pub(super) fn set_owners(&mut self, owners: Arc<[ServerId]>, now: Instant) -> bool {
        let is_news = self.slots.set_owners(owners);
        if is_news {
            let ready = Vec::from_iter(self.lanes.values_mut().flat_map(Lane::take_all));
            ready.into_iter().for_each(|part| self.schedule(part, now));
        }
        is_news
    }

    pub(super) fn push(&mut self, part: Part, now: Instant) {
        if self.is_lagging() && part.tag.may_be_deferred {
            return self.deferred.push_back(part);
        }
        if !part.is_routed(&self.slots) {
            return part.by_slot(&self.slots).into_iter().for_each(|part| self.push(part, now));
        }
        self.add_load(&part, now);
        // A row can share a call with an acquire of its key only from in front.
        match part.op.action {
            Action::SetRow(_) => self.staged.push_front(part),
            _ => self.staged.push_back(part),
        }
    }

    pub(super) fn unstage(&mut self, now: Instant) {
        while let Some(mut part) = self.staged.pop_front() {
            part.tag.turn = (!part.kind().is_upkeep()).then(|| self.order.enter(&part));
            self.schedule(part, now);
        }
    }

    pub(super) fn can_send(&self) -> bool {
        !self.staged.is_empty() || self.lanes.values().any(Lane::can_send)
    }

    /// Everything that may go now, in as few calls as the order allows. A part that is not wanted
    /// any more is dropped when it comes up.
    pub(super) fn pack(
        &mut self,
        now: Instant,
        is_pending: impl Fn(&Part) -> bool,
    ) -> Vec<SentCall> {
        while self.deferred.front().is_some_and(|part| !is_pending(part)) {
            self.deferred.pop_front();
        }
        self.unstage(now);
        // A distant member gets one change of a row in each round trip. If it had to hear of every
        // change that the majority has made without it, it would fall seconds behind.
        let persists = |part: &Part, order: &Order| {
            part.tag.persists_until.is_some_and(|until| now < until) && !order.is_superseded(part)
        };
        let is_wanted = |part: &Part, order: &Order| is_pending(part) || persists(part, order);
        let mut calls = Vec::<SentCall>::new();
        let mut filling = HashMap::<(CallKind, Option<Slot>), usize>::default();
        for id in SmallVec::<[LaneId; 4]>::from_iter(self.lanes.keys().copied()) {
            while let Some(part) = self.lane(id).pop() {
                if !is_wanted(&part, &self.order) {
                    self.finish(&part, now);
                    continue;
                }
                let (kind, slot) = (part.kind(), part.tag.slot);
                let most = if kind == CallKind::Lock { KEYS_PER_LOCK_CALL } else { KEYS_PER_CALL };
                let has_room = |call: &SentCall| {
                    call.accepts(&part)
                        && call.key_count() + part.op.keys.len() <= most
                        && call.argument_count() + part.argument_count() <= ARGUMENTS_PER_CALL
                };
                let index = filling.entry((kind, slot)).or_insert(calls.len());
                if !calls.get(*index).is_some_and(has_room) {
                    *index = calls.len();
                    calls.push(SentCall::new(&part, now));
                }
                self.load_call(part, &mut calls[*index], self.calls_made + *index, is_wanted);
            }
        }
        self.calls_made += calls.len();
        calls
    }

    /// Takes back a call that was answered, and finishes its parts.
    pub(super) fn note_reply(&mut self, sent: &SentCall, reply: &Reply, now: Instant) {
        let lane = self.note_returned(sent);
        if let Err(error) = &reply.replication {
            lane.hear_trouble(error.clone(), now);
        } else if !lane.has_trouble_while_up() || sent.call().longest_ttl().is_some() {
            // A call that waits for no replica does not show that they are back.
            lane.hear(now);
        }
        lane.remove_load(sent.key_count());
        sent.tags().iter().for_each(|tag| self.finish_turn(tag, now));
    }

    /// Takes back a call that failed, and returns since when its slot has been failing. Each of
    /// its parts must then be resent or finished.
    pub(super) fn note_fault(&mut self, sent: &SentCall, fault: &Fault, now: Instant) -> Instant {
        if matches!(fault, Fault::CrossSlot) {
            self.slots.split();
        }
        let lane = self.note_returned(sent);
        match fault.is_outage() {
            true => lane.go_down(fault.error(), now),
            false => lane.hear(now),
        }
        if sent.call().kind().is_upkeep() {
            return now;
        }
        let (first, latest) = self.slot_faults.entry(sent.route().slot).or_insert((now, now));
        (*first, *latest) = (if *latest + MEMORY < now { now } else { *first }, now);
        *first
    }

    pub(super) fn resend(&mut self, part: Part, how: Resend, now: Instant) {
        match how {
            Resend::Whole => self.schedule(part, now),
            Resend::AfterPause => self.paused.push_back((now + PAUSE, part)),
            Resend::KeyByKey => {
                let alone =
                    part.op.keys.iter().map(|key| part.with_keys([key.clone()].into(), part.tag));
                self.replace(&part, alone.collect(), now);
            }
        }
    }

    /// A part will not go again, so those behind it may.
    pub(super) fn finish(&mut self, part: &Part, now: Instant) {
        self.lane(lane_of(part)).remove_load(part.op.keys.len());
        self.finish_turn(&part.tag, now);
    }

    /// Whether every server [has room](Self::has_room), which takes no look at any key.
    pub(super) fn has_room_everywhere(&self) -> bool {
        let lanes = || self.lanes.values();
        lanes().map(Lane::load).sum::<usize>() < self.window && !lanes().any(Lane::is_closed)
    }

    /// Whether an attempt would go out without much delay. Upkeep counts too, so a locker stops
    /// taking keys before it has more than the server can renew.
    pub(super) fn has_room(&self, server: ServerId) -> bool {
        let is_closed = self.lanes.get(&(Traffic::Work, server)).is_some_and(Lane::is_closed);
        !is_closed && self.lanes_to(server).map(Lane::load).sum::<usize>() < self.window
    }

    pub(super) fn silence(&self, server: ServerId) -> Option<Silence<'_>> {
        self.lanes_to(server).find_map(Lane::silence)
    }

    /// For a member that is one server.
    pub(super) fn owes_work_since(&self) -> Option<Instant> {
        Some(self.lanes.get(&(Traffic::Work, ServerId::default()))?.silence()?.0)
    }

    pub(super) fn is_lagging(&self) -> bool {
        self.lagging_since.is_some()
    }

    /// It lasts until the server answers, or owes nothing.
    pub(super) fn begin_lagging(&mut self) {
        self.lagging_since = self.owes_work_since();
    }

    pub(super) fn handle_timers(&mut self, now: Instant) {
        self.lanes.values_mut().for_each(|lane| lane.handle_timers(now));
        while self.paused.front().is_some_and(|(until, _)| *until <= now)
            && let Some((_, part)) = self.paused.pop_front()
        {
            self.schedule(part, now);
        }
        if self.is_lagging() && self.lagging_since != self.owes_work_since() {
            self.lagging_since = None;
            for part in std::mem::take(&mut self.deferred) {
                self.push(part, now);
                // Or later rows would pass earlier ones.
                self.unstage(now);
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let pause = self.paused.front().map(|(until, _)| *until);
        earliest(self.lanes.values().map(Lane::deadline).chain([pause]))
    }

    /// Adds a part to a call, with what waits only for that. So a release and the next acquire of
    /// its key share a call. Acquires run last there, so only a key's readers follow one another.
    fn load_call(
        &mut self,
        first: Part,
        call: &mut SentCall,
        number: usize,
        is_wanted: impl Fn(&Part, &Order) -> bool,
    ) {
        let mut room =
            ARGUMENTS_PER_CALL.saturating_sub(call.argument_count() + first.argument_count());
        let (mut next, mut followers) = (Some(first), Vec::new());
        while let Some(part) = next.take().or_else(|| followers.pop()) {
            let is_acquire = matches!(part.op.action, Action::Acquire(_));
            let leader = part.tag.turn.filter(|_| !is_acquire || part.takes_shares());
            self.lane(lane_of(&part)).note_sent(part.op.keys.len());
            call.add(part);
            if let Some(turn) = leader {
                let fits = |part: &Part, order: &Order| {
                    call.accepts(part)
                        && is_wanted(part, order)
                        && (!is_acquire || part.takes_shares())
                };
                followers.append(&mut self.order.take_followers(turn, number, &mut room, fits));
            }
        }
    }

    fn finish_turn(&mut self, tag: &Tag, now: Instant) {
        for next in tag.turn.map(|turn| self.order.finish(turn)).unwrap_or_default() {
            self.schedule(next, now);
        }
    }

    /// Makes a part ready once it is its turn, in the lane that the latest map gives it.
    fn schedule(&mut self, part: Part, now: Instant) {
        match self.order.hold_back(part) {
            Some(part) if part.is_routed(&self.slots) => self.lane(lane_of(&part)).push(part),
            Some(part) => self.replace(&part, part.by_slot(&self.slots), now),
            None => {}
        }
    }

    fn replace(&mut self, whole: &Part, pieces: Vec<Part>, now: Instant) {
        if let Some(turn) = whole.tag.turn {
            self.order.split(turn, pieces.len());
        }
        for piece in pieces {
            self.add_load(&piece, now);
            self.schedule(piece, now);
        }
        self.lane(lane_of(whole)).remove_load(whole.op.keys.len());
    }

    fn add_load(&mut self, part: &Part, now: Instant) {
        let id = lane_of(part);
        let lane = self.lanes.entry(id).or_insert_with(|| Lane::new(id.0, self.window, now));
        lane.add_load(part.op.keys.len(), now);
    }

    fn note_returned(&mut self, sent: &SentCall) -> &mut Lane {
        let lane = self.lane((Traffic::of(sent.call().kind()), sent.server()));
        lane.note_returned(sent.key_count());
        lane
    }

    fn lane(&mut self, id: LaneId) -> &mut Lane {
        self.lanes.get_mut(&id).expect("a part's load has made its lane")
    }

    /// Work first, since that is what requests wait for.
    fn lanes_to(&self, server: ServerId) -> impl Iterator<Item = &Lane> {
        let kinds = [Traffic::Work, Traffic::Renewals, Traffic::Beats];
        kinds.into_iter().filter_map(move |traffic| self.lanes.get(&(traffic, server)))
    }

    #[cfg(test)]
    pub(super) fn check(&self) {
        let paused = self.paused.iter().map(|(_, part)| part);
        let kept = Vec::from_iter(self.order.check().chain(paused).chain(&self.staged));
        for (id, lane) in &self.lanes {
            let own = kept.iter().filter(|part| lane_of(part) == *id);
            lane.check(own.map(|part| part.op.keys.len()).sum());
        }
    }
}

fn lane_of(part: &Part) -> LaneId {
    (Traffic::of(part.kind()), part.tag.server)
}
