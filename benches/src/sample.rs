//! Repeated measurements of one thing.

use std::fmt;

use testkit::Server;

#[derive(Clone, Default)]
pub struct Sample(Vec<f64>);

impl Sample {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn quantile(&self, fraction: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * fraction).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The ratio in each round, so that a slow spell of the machine falls on both sides.
    pub fn over(&self, other: &Self) -> Self {
        self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect()
    }
}

impl FromIterator<f64> for Sample {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(0);
        write!(
            f,
            "{:.digits$} ({:.digits$}–{:.digits$})",
            self.median(),
            self.quantile(0.25),
            self.quantile(0.75)
        )
    }
}

/// The order in which `count` contenders go. It is shuffled, since a slice's speed depends on which
/// contender had the one before.
pub fn turns(round: usize, count: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..count);
    fastrand::Rng::with_seed(round as u64).shuffle(&mut order);
    order
}

/// The processor time that `server` has used, in µs.
pub fn cpu_micros(server: &Server) -> f64 {
    ["used_cpu_sys", "used_cpu_user"]
        .iter()
        .map(|field| server.info::<f64>(field).unwrap() * 1e6)
        .sum()
}
