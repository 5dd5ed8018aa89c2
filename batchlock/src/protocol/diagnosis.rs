use std::time::Duration;

/// What [`Locker::diagnose`](crate::Locker::diagnose) found. Its text is for people, and may
/// change.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub(crate) facts: Vec<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) grace_left: Option<Duration>,
}

impl Diagnosis {
    /// The set-up, and then a line for each primary.
    pub fn facts(&self) -> impl Iterator<Item = &str> {
        self.facts.iter().map(String::as_str)
    }

    /// Each setting that is unsafe or missing, with its fix.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        self.warnings.iter().map(String::as_str)
    }

    /// How long new locks stay paused, if a server is in a [grace](crate::Builder::grace). One of
    /// the warnings then says why.
    pub fn grace_left(&self) -> Option<Duration> {
        self.grace_left
    }

    pub(crate) fn empty() -> Self {
        Self { facts: Vec::new(), warnings: Vec::new(), grace_left: None }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.facts.extend(other.facts);
        self.warnings.extend(other.warnings);
        self.grace_left = self.grace_left.max(other.grace_left);
    }
}
