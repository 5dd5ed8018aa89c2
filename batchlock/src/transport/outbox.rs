//! Holds one store's fragments until the order and their lane let them go, and packs them into
//! calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::fragment::{ARGUMENTS_PER_CALL, Fragment, PendingId, SentCall, Tag};
use super::lane::{Lane, MEMORY, Traffic};
use super::order::Order;
use super::resend::Resend;
use super::slots::Slots;
use crate::protocol::{Action, CallKind, Error, Fault, Key, Keys, Reply, ServerId, Slot, StoreId};
use crate::support::earliest;

/// The pause between the tries of a fragment whose slot is migrating.
const PAUSE: Duration = Duration::from_millis(50);

const DIRECT_LANE: LaneId = (Traffic::Work, ServerId(0));

type LaneId = (Traffic, ServerId);
/// Since when a server has owed an answer, and the latest fault if there was one.
pub(crate) type Silence<'a> = (Instant, Option<&'a Error>);

pub(crate) struct Outbox {
    store: StoreId,
    slots: Slots,
    /// New fragments. They enter the order only at the next poll, so that changes of rows can still
    /// go before them.
    staged: VecDeque<Fragment>,
    order: Order,
    lanes: BTreeMap<LaneId, Lane>,
    paused: VecDeque<(Instant, Fragment)>,
    /// For each slot, the first and the latest of a run of faults. A server that answers for its
    /// other slots is not silent, so only this can time out a slot that is migrating or down.
    slot_faults: HashMap<Option<Slot>, (Instant, Instant)>,

    calls_made: usize,
    window: usize,
}

impl Outbox {
    pub(crate) fn new(store: StoreId, slots: Slots, window: usize) -> Self {
        let (staged, order, lanes, paused, slot_faults) = Default::default();
        Self { store, slots, staged, order, lanes, paused, slot_faults, calls_made: 0, window }
    }

    pub(crate) fn slots(&self) -> &Slots {
        &self.slots
    }

    /// Returns whether the map has changed. If so, the fragments that have not been sent are routed
    /// again.
    pub(crate) fn set_owners(&mut self, owners: Arc<[ServerId]>, now: Instant) -> bool {
        let is_news = self.slots.set_owners(owners);
        if is_news {
            let ready = Vec::from_iter(self.lanes.values_mut().flat_map(Lane::take_all));
            ready.into_iter().for_each(|fragment| self.schedule(fragment, now));
        }
        is_news
    }

    pub(crate) fn push(&mut self, fragment: Fragment, now: Instant) {
        if !fragment.is_routed(&self.slots) {
            return fragment
                .by_slot(&self.slots)
                .into_iter()
                .for_each(|fragment| self.push(fragment, now));
        }
        self.add_load(&fragment, now);
        // A change of a row can be in the same call as an acquire of its key only if it comes
        // first.
        match fragment.op.action {
            Action::SetRow(_) => self.staged.push_front(fragment),
            _ => self.staged.push_back(fragment),
        }
    }

    pub(crate) fn unstage(&mut self, now: Instant) {
        if self.staged.iter().any(|fragment| fragment.op.action.is_detaching()) {
            self.put_rows_behind_detaches();
        }
        while let Some(mut fragment) = self.staged.pop_front() {
            fragment.tag.node = (!fragment.kind().is_upkeep())
                .then(|| self.order.enter(&fragment.op.keys, fragment.is_row()));
            self.schedule(fragment, now);
        }
    }

    /// No acquire can follow a detach in its call. A row that went ahead of the detach would be withdrawn
    /// a round trip before its waiter asked, and later readers could enter meanwhile.
    fn put_rows_behind_detaches(&mut self) {
        let mut staged = Vec::from_iter(self.staged.drain(..).enumerate());
        let mut last_detach = HashMap::<Key, usize>::default();
        for (index, Fragment { op, .. }) in staged.iter().filter(|it| it.1.op.action.is_detaching())
        {
            last_detach.extend(op.keys.iter().map(|key| (key.clone(), *index)));
        }
        staged.sort_by_key(|(index, fragment)| {
            let detach = last_detach.get(&fragment.op.keys[0]).filter(|_| fragment.is_row());
            (*detach.unwrap_or(index), detach.is_some())
        });
        self.staged.extend(staged.into_iter().map(|(_, fragment)| fragment));
    }

    /// Whether an operation on `keys` may leave at once, outside the order: nothing that is in the
    /// order names them, and the lone server is answering and has room.
    pub(crate) fn is_clear_for(&self, keys: &[Key]) -> bool {
        let is_healthy = self.lanes.get(&DIRECT_LANE).is_none_or(Lane::is_healthy);
        is_healthy && self.has_room(DIRECT_LANE.1) && !keys.iter().any(|key| self.order.has(key))
    }

    /// Counts the keys of such an operation as in flight.
    pub(crate) fn note_direct(&mut self, key_count: usize, now: Instant) {
        let new = || Lane::new(DIRECT_LANE.0, self.window, now);
        let lane = self.lanes.entry(DIRECT_LANE).or_insert_with(new);
        lane.add_load(key_count, now);
        lane.note_sent(key_count);
    }

    /// Gives such an operation a place in the order after all, and returns its tag.
    pub(crate) fn adopt(&mut self, pending: PendingId, keys: &Keys) -> Tag {
        Tag { node: Some(self.order.enter(keys, false)), ..Tag::new(pending) }
    }

    /// Whether a change of this locker's row for `key` has yet to be answered.
    pub(crate) fn has_row_change(&self, key: &Key) -> bool {
        self.order.has_row_change(key)
    }

    pub(crate) fn can_send(&self) -> bool {
        !self.staged.is_empty() || self.lanes.values().any(Lane::can_send)
    }

    /// Adds everything that may be sent now to `calls`, in as few calls as the order allows. A
    /// fragment that is no longer wanted is dropped when its turn comes.
    pub(crate) fn pack(
        &mut self,
        calls: &mut Vec<SentCall>,
        now: Instant,
        is_pending: impl Fn(&Fragment) -> bool,
    ) {
        self.unstage(now);
        // A distant store takes one change of a row in each round trip. If it were sent changes
        // that have already been superseded, it would fall seconds behind.
        let persists = |fragment: &Fragment, order: &Order| {
            fragment.tag.persists_until.is_some_and(|until| now < until)
                && !order.is_superseded(fragment)
        };
        let is_wanted =
            |fragment: &Fragment, order: &Order| is_pending(fragment) || persists(fragment, order);

        let mut filling = HashMap::<(CallKind, Option<Slot>), usize>::default();
        for id in SmallVec::<[LaneId; 4]>::from_iter(self.lanes.keys().copied()) {
            while let Some(fragment) = self.lane(id).pop() {
                if !is_wanted(&fragment, &self.order) {
                    self.finish(&fragment, now);
                    continue;
                }
                let (kind, slot) = (fragment.kind(), fragment.tag.slot);
                let index = filling.entry((kind, slot)).or_insert(calls.len());
                if !calls.get(*index).is_some_and(|call| call.has_room_for(&fragment)) {
                    *index = calls.len();
                    calls.push(SentCall::new(&fragment, self.store, now));
                }
                self.load_call(fragment, &mut calls[*index], self.calls_made + *index, is_wanted);
            }
        }
        self.calls_made += calls.len();
    }

    /// Takes back a call that was answered, and finishes its fragments.
    pub(crate) fn note_reply(&mut self, sent: &SentCall, reply: &Reply, now: Instant) {
        let lane = self.note_returned(sent);
        if let Err(error) = &reply.confirmation {
            lane.hear_trouble(error.clone(), now);
        } else if !lane.has_trouble_while_up() || sent.call().longest_ttl().is_some() {
            // A call that waited for no replica does not show that the replicas are back.
            lane.hear(now);
        }
        lane.remove_load(sent.key_count());
        sent.tags().iter().for_each(|tag| self.finish_node(tag, now));
    }

    /// Takes back a call that failed, and returns since when its slot has been failing. Each of its
    /// fragments must then be resent or finished.
    pub(crate) fn note_fault(&mut self, sent: &SentCall, fault: &Fault, now: Instant) -> Instant {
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

    pub(crate) fn resend(&mut self, fragment: Fragment, how: Resend, now: Instant) {
        match how {
            Resend::Whole => self.schedule(fragment, now),
            Resend::AfterPause => self.paused.push_back((now + PAUSE, fragment)),
            Resend::KeyByKey => {
                let alone = fragment
                    .op
                    .keys
                    .iter()
                    .map(|key| fragment.with_keys([key.clone()].into(), fragment.tag));
                self.replace(&fragment, alone.collect(), now);
            }
        }
    }

    /// A fragment will not be sent again, so those behind it may go.
    pub(crate) fn finish(&mut self, fragment: &Fragment, now: Instant) {
        self.lane(lane_of(fragment)).remove_load(fragment.op.keys.len());
        self.finish_node(&fragment.tag, now);
    }

    /// Whether every server [has room](Self::has_room). Unlike that, it needs no key to be hashed.
    pub(crate) fn has_room_everywhere(&self) -> bool {
        let lanes = || self.lanes.values();
        lanes().map(Lane::load).sum::<usize>() < self.window && !lanes().any(Lane::is_closed)
    }

    /// Whether an attempt would be sent without much delay. Upkeep counts too, so a locker stops
    /// taking keys before it has more than the server can renew.
    pub(crate) fn has_room(&self, server: ServerId) -> bool {
        let is_closed = self.lanes.get(&(Traffic::Work, server)).is_some_and(Lane::is_closed);
        !is_closed && self.lanes_to(server).map(Lane::load).sum::<usize>() < self.window
    }

    pub(crate) fn silence(&self, server: ServerId) -> Option<Silence<'_>> {
        self.lanes_to(server).find_map(Lane::silence)
    }

    /// Since when the store has owed an answer to a call that is not upkeep. The store must be a
    /// single server.
    pub(crate) fn owes_work_since(&self) -> Option<Instant> {
        Some(self.lanes.get(&(Traffic::Work, ServerId::default()))?.silence()?.0)
    }

    pub(crate) fn handle_timers(&mut self, now: Instant) {
        self.lanes.values_mut().for_each(|lane| lane.handle_timers(now));
        while self.paused.front().is_some_and(|(until, _)| *until <= now)
            && let Some((_, fragment)) = self.paused.pop_front()
        {
            self.schedule(fragment, now);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let pause = self.paused.front().map(|(until, _)| *until);
        earliest(self.lanes.values().map(Lane::deadline).chain([pause]))
    }

    /// Adds a fragment to a call, together with the fragments that wait only for it. So a release
    /// and the next acquire of its key take one round trip. Acquires run last in a call, so only a
    /// stackable acquire can follow another acquire.
    fn load_call(
        &mut self,
        first: Fragment,
        call: &mut SentCall,
        number: usize,
        is_wanted: impl Fn(&Fragment, &Order) -> bool,
    ) {
        let mut room =
            ARGUMENTS_PER_CALL.saturating_sub(call.argument_count() + first.argument_count());
        let (mut next, mut followers) = (Some(first), Vec::new());
        while let Some(fragment) = next.take().or_else(|| followers.pop()) {
            let is_acquire = matches!(fragment.op.action, Action::Acquire(_));
            let leader = fragment
                .tag
                .node
                .filter(|_| !is_acquire || fragment.op.action.is_stackable_acquire());
            self.lane(lane_of(&fragment)).note_sent(fragment.op.keys.len());
            call.add(fragment);
            if let Some(node) = leader {
                let can_join = |fragment: &Fragment, order: &Order| {
                    call.accepts(fragment)
                        && is_wanted(fragment, order)
                        && (!is_acquire || fragment.op.action.is_stackable_acquire())
                };
                followers.append(&mut self.order.take_followers(node, number, &mut room, can_join));
            }
        }
    }

    fn finish_node(&mut self, tag: &Tag, now: Instant) {
        for next in tag.node.map(|node| self.order.finish(node)).unwrap_or_default() {
            self.schedule(next, now);
        }
    }

    /// Makes a fragment ready once the order allows, in the lane that the latest map of slots gives
    /// it.
    fn schedule(&mut self, fragment: Fragment, now: Instant) {
        match self.order.hold_back(fragment) {
            Some(fragment) if fragment.is_routed(&self.slots) => {
                self.lane(lane_of(&fragment)).push(fragment)
            }
            Some(fragment) => self.replace(&fragment, fragment.by_slot(&self.slots), now),
            None => {}
        }
    }

    fn replace(&mut self, whole: &Fragment, pieces: Vec<Fragment>, now: Instant) {
        if let Some(node) = whole.tag.node {
            self.order.split(node, pieces.len());
        }
        for piece in pieces {
            self.add_load(&piece, now);
            self.schedule(piece, now);
        }
        self.lane(lane_of(whole)).remove_load(whole.op.keys.len());
    }

    fn add_load(&mut self, fragment: &Fragment, now: Instant) {
        let id = lane_of(fragment);
        let lane = self.lanes.entry(id).or_insert_with(|| Lane::new(id.0, self.window, now));
        lane.add_load(fragment.op.keys.len(), now);
    }

    fn note_returned(&mut self, sent: &SentCall) -> &mut Lane {
        let lane = self.lane((Traffic::of(sent.call().kind()), sent.server()));
        lane.note_returned(sent.key_count());
        lane
    }

    fn lane(&mut self, id: LaneId) -> &mut Lane {
        self.lanes.get_mut(&id).expect("a fragment's load has made its lane")
    }

    /// The lanes to a server. Work comes first, because that is what requests wait for.
    fn lanes_to(&self, server: ServerId) -> impl Iterator<Item = &Lane> {
        let kinds = [Traffic::Work, Traffic::Renewals, Traffic::Heartbeats];
        kinds.into_iter().filter_map(move |traffic| self.lanes.get(&(traffic, server)))
    }

    #[cfg(test)]
    pub(crate) fn check(&self) {
        let paused = self.paused.iter().map(|(_, fragment)| fragment);
        let waiting = Vec::from_iter(self.order.check().chain(paused).chain(&self.staged));
        for (id, lane) in &self.lanes {
            let own = waiting.iter().filter(|fragment| lane_of(fragment) == *id);
            lane.check(own.map(|fragment| fragment.op.keys.len()).sum());
        }
    }
}

fn lane_of(fragment: &Fragment) -> LaneId {
    (Traffic::of(fragment.kind()), fragment.tag.server)
}
