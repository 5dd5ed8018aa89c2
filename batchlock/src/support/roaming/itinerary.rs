//! Decides where the I/O runs. Each stay on the callers' runtime is a numbered *trip*.

use std::task::Waker;
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, Id};

/// A trip ends after a whole tick in which nothing was read. So a runtime that blocks delays the I/O
/// for at most two ticks.
pub(super) const TICK: Duration = Duration::from_millis(5);
/// A trip costs a few system calls, and a timer at home. So it takes this many wake-ups in a row from
/// one runtime, each within a tick of the last.
const STREAK: u32 = 16;
/// How long the I/O stays at home after a trip that has held it up.
const REST: Duration = Duration::from_secs(1);
/// If a turn wakes several callers, their runtime wakes another of its threads anyway, and the I/O
/// keeps moving between the two. So a trip begins only while the average turn wakes fewer callers
/// than this.
const FEW_CALLERS: f32 = 2.0;
/// A trip ends once the average turn wakes more callers than this.
const MANY_CALLERS: f32 = 2.4;
/// That average covers about this many turns.
const AVERAGED_TURNS: f32 = 64.0;

pub(super) struct Itinerary {
    place: Place,
    /// The number of the latest trip.
    trip: u64,
    /// When the next trip may begin, if there may be one.
    rests_until: Option<Instant>,
    callers_per_turn: f32,
}

enum Place {
    Home(Option<Streak>),
    /// The I/O is still at home. A task has been spawned on this runtime, and has not yet run.
    Invited(Id),
    Away(Handle, Waker),
}

struct Streak {
    runtime: Id,
    length: u32,
    latest: Instant,
}

/// Who must poll the I/O after a wake-up.
pub(super) enum Poller {
    Home,
    /// The task at home, and a task for this trip must be spawned on the waker's runtime.
    Inviting(u64),
    Away(Waker),
    /// The task at home, and the trip must end. No caller should wait for another's runtime.
    Recalled,
}

/// Why a trip ends.
#[derive(Clone, Copy)]
pub(super) enum Homecoming {
    /// The trip saves no time any more.
    Needless,
    /// The callers' runtime is blocked, or there are callers elsewhere.
    Disturbed,
    ForGood,
}

impl Itinerary {
    pub(super) fn new(may_leave: bool) -> Self {
        let rests_until = may_leave.then(Instant::now);
        Self { place: Place::Home(None), trip: 0, rests_until, callers_per_turn: 1.0 }
    }

    /// Notes a turn that has woken this many callers. Returns whether a trip must now end.
    pub(super) fn note_callers(&mut self, count: usize) -> bool {
        self.callers_per_turn += (count as f32 - self.callers_per_turn) / AVERAGED_TURNS;
        self.callers_per_turn > MANY_CALLERS && self.destination().is_some()
    }

    /// Notes a wake-up from a caller, which is on this `runtime` or on none.
    pub(super) fn note_wake_up(
        &mut self,
        runtime: Option<Id>,
        now: impl Fn() -> Instant,
    ) -> Poller {
        let earlier = match &mut self.place {
            Place::Away(there, task) if runtime == Some(there.id()) => {
                return Poller::Away(task.clone());
            }
            Place::Away(..) => return Poller::Recalled,
            Place::Invited(there) if runtime == Some(*there) => return Poller::Home,
            Place::Invited(_) => None,
            Place::Home(streak) => streak.take(),
        };
        let now = now();
        let may_leave =
            self.callers_per_turn < FEW_CALLERS && self.rests_until.is_some_and(|at| at <= now);
        let Some(runtime) = runtime.filter(|_| may_leave) else {
            self.place = Place::Home(None);
            return Poller::Home;
        };
        let unbroken = earlier.filter(|it| it.runtime == runtime && now < it.latest + TICK);
        let length = unbroken.map_or(1, |it| it.length + 1);
        if length < STREAK {
            self.place = Place::Home(Some(Streak { runtime, length, latest: now }));
            return Poller::Home;
        }
        (self.place, self.trip) = (Place::Invited(runtime), self.trip + 1);
        Poller::Inviting(self.trip)
    }

    /// Begins a trip, unless its invitation has been withdrawn.
    pub(super) fn leave(&mut self, trip: u64, runtime: Handle, task: Waker) -> bool {
        let is_invited = self.trip == trip && matches!(self.place, Place::Invited(_));
        if is_invited {
            self.place = Place::Away(runtime, task);
        }
        is_invited
    }

    pub(super) fn is_on(&self, trip: u64) -> bool {
        self.destination().is_some_and(|(current, _)| current == trip)
    }

    /// The current trip and its runtime, if the I/O is away.
    pub(super) fn destination(&self) -> Option<(u64, &Handle)> {
        if let Place::Away(runtime, _) = &self.place { Some((self.trip, runtime)) } else { None }
    }

    /// Ends this `trip`, or with `None`, any trip. Returns its task, which must be woken to end.
    pub(super) fn come_home(
        &mut self,
        trip: Option<u64>,
        why: Homecoming,
        now: Instant,
    ) -> Option<Waker> {
        if trip.is_some_and(|trip| trip != self.trip || matches!(self.place, Place::Home(_))) {
            return None;
        }
        self.rests_until = match why {
            Homecoming::Needless => self.rests_until,
            Homecoming::Disturbed => self.rests_until.map(|_| now + REST),
            Homecoming::ForGood => None,
        };
        match std::mem::replace(&mut self.place, Place::Home(None)) {
            Place::Away(_, task) => Some(task),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::runtime::{Builder, Runtime};

    use super::*;

    struct Rig(Itinerary, [Runtime; 2], Instant);

    impl Rig {
        fn new() -> Self {
            let runtime = |()| Builder::new_current_thread().build().unwrap();
            Self(Itinerary::new(true), [(); 2].map(runtime), Instant::now())
        }

        fn wake_from(&mut self, runtime: usize, after: Duration) -> Poller {
            self.2 += after;
            self.0.note_wake_up(Some(self.1[runtime].handle().id()), || self.2)
        }

        /// Wakes it from these runtimes, at intervals of `gap`. Returns whether it then leaves.
        fn leaves(&mut self, mut runtimes: impl Iterator<Item = u32>, gap: Duration) -> bool {
            runtimes.any(|runtime| match self.wake_from(runtime as usize, gap) {
                Poller::Inviting(trip) => {
                    self.0.leave(trip, self.1[0].handle().clone(), Waker::noop().clone())
                }
                _ => false,
            })
        }

        fn leaves_for_a_streak(&mut self) -> bool {
            self.leaves((0..STREAK).map(|_| 0), TICK / 2)
        }
    }

    #[test]
    fn only_a_quick_streak_from_one_runtime_begins_a_trip() {
        assert!(Rig::new().leaves_for_a_streak());
        assert!(!Rig::new().leaves((1..STREAK).map(|_| 0), TICK / 2));
        assert!(!Rig::new().leaves((0..10 * STREAK).map(|_| 0), TICK));
        assert!(!Rig::new().leaves((0..10 * STREAK).map(|turn| turn % 2), TICK / 2));
    }

    #[test]
    fn a_steady_crowd_ends_a_trip_but_one_burst_does_not() {
        let mut rig = Rig::new();
        assert!(rig.leaves_for_a_streak());
        assert!(!rig.0.note_callers(32));
        assert!(!(0..1000).any(|_| rig.0.note_callers(2)));
        assert!((0..100).any(|_| rig.0.note_callers(3)));
    }

    #[test]
    fn a_caller_elsewhere_recalls_the_io_which_then_rests() {
        let mut rig = Rig::new();
        assert!(rig.leaves_for_a_streak());
        assert!(matches!(rig.wake_from(0, TICK), Poller::Away(_)));
        assert!(matches!(rig.wake_from(1, TICK), Poller::Recalled));
        assert!(rig.0.come_home(None, Homecoming::Disturbed, rig.2).is_some());
        assert!(!rig.leaves_for_a_streak());
        rig.2 += REST;
        assert!(rig.leaves_for_a_streak());
        assert!(
            rig.0.come_home(Some(1), Homecoming::Needless, rig.2).is_none(),
            "that trip is over"
        );
        assert!(rig.0.is_on(2));
    }
}
