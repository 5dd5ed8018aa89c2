//! The servers of a quorum, and the faults that strike a minority of them.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use testkit::{Process, Quorum, Relay, Server, as_user};

use crate::LEASE;
use crate::faults::{Fault, WORKERS};
use crate::forgetting;

/// What a server's clock would do to its fence counter, if it were ahead by ARGV[1] µs.
const SKEW: &str = "
    local time, counter = redis.call('TIME'), redis.call('GET', KEYS[1]) or 0
    local ahead = math.max(counter + 0, time[1] * 1e6 + time[2] + ARGV[1])
    redis.call('SET', KEYS[1], string.format('%.0f', ahead))";

pub struct Members {
    pub quorum: Quorum,
    /// For each worker, its relay to each server.
    pub links: Vec<Vec<Relay>>,
}

impl Members {
    pub fn start(size: usize) -> Self {
        let quorum = Quorum::start(size);
        Self { links: (0..WORKERS).map(|_| quorum.relays()).collect(), quorum }
    }

    pub fn urls(&self, worker: usize) -> String {
        Vec::from_iter(self.links[worker].iter().map(|link| as_user(&link.url()))).join(" ")
    }

    /// Returns once the lockers have had time to get over it, so that the next fault's minority is
    /// the only one.
    pub fn suffer(
        &mut self,
        fault: Fault,
        worker: (usize, &Process),
        span: Duration,
        rng: &mut Rng,
    ) {
        let mut servers = Vec::from_iter(self.quorum.servers.iter_mut().enumerate());
        rng.shuffle(&mut servers);
        let half = servers.len() / 2;
        let (indices, mut servers): (Vec<usize>, Vec<&mut Server>) = servers.into_iter().unzip();
        let (minority, rest) = servers.split_at_mut(half);
        // This strikes the links of one worker, or of all.
        let is_of_all = fault != Fault::RestartBehindCut && rng.bool();
        let links = if is_of_all { &self.links[..] } else { &self.links[worker.0..=worker.0] };
        let links =
            || links.iter().flat_map(|own| indices[..half].iter().map(|index| &own[*index]));
        match fault {
            Fault::KillMinority => {
                minority.iter_mut().for_each(|server| server.process.kill());
                sleep(span);
                minority.iter_mut().for_each(|server| server.restart());
            }
            Fault::RestartMinority => {
                let snapshot_age = rng.bool().then_some(span / 2);
                minority
                    .iter_mut()
                    .for_each(|server| _ = forgetting::restart(server, snapshot_age));
            }
            Fault::RestartAll => {
                links().for_each(Relay::cut);
                worker.1.freeze();
                minority.iter_mut().chain(rest).for_each(|server| server.restart());
                sleep(LEASE / 2);
                worker.1.thaw();
            }
            Fault::FreezeMinority => {
                minority.iter().for_each(|server| server.process.freeze());
                sleep(span);
                minority.iter().for_each(|server| server.process.thaw());
            }
            Fault::CutMinority => {
                links().for_each(Relay::cut);
                sleep(span);
            }
            Fault::SilenceMinority => {
                links().for_each(Relay::silence);
                sleep(span);
                links().for_each(Relay::cut);
            }
            Fault::SkewClock => {
                let ahead = LEASE.mul_f64(0.9).as_micros() as u64;
                minority[0].run(("EVAL", SKEW, 1, b"lock:\xfffence", ahead));
            }
            // The worker's holds are on a bare majority, and the worker cannot restore the keys
            // that those servers forget.
            _ => {
                links().for_each(Relay::cut);
                sleep(LEASE / 4);
                worker.1.freeze();
                rest[..half].iter_mut().for_each(|server| server.restart());
                sleep(LEASE / 2);
                worker.1.thaw();
            }
        }
        links().for_each(Relay::mend);
        sleep(LEASE);
    }
}
