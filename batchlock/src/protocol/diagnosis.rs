/// What [`Locker::diagnose`](crate::Locker::diagnose) found. Its text is for people, and may
/// change.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub(crate) facts: Vec<String>,
    pub(crate) warnings: Vec<String>,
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
}
