/// What happens to a running body when its lock is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnLost {
    /// Drop the body at its next `.await`, and fail with [`Lost`](crate::ErrorKind::Lost). If the
    /// loss is found only as the body ends, or by the release, `Lost` takes the place of its value.
    ///
    /// Cancelling undoes nothing, so keep writes that belong together in one transaction. Work
    /// already handed to another task or server goes on: guard it with a [fence](crate::sql).
    #[default]
    Cancel,
    /// Let the body end, and return its value. An enclosing body that cancels still drops it.
    Finish,
    /// As `Cancel`, and also ask Redis about the keys that the call will not release, because they
    /// are borrowed, lent, kept or shared.
    ///
    /// That costs such a call one more round trip. If Redis does not answer, no loss has been found,
    /// and the value is returned.
    Fail,
}
