//! What `on_cancel = finish` adds to a locked function.

use std::sync::Arc;

use super::gate::Gate;
use crate::api::body::finish::Finishing;

#[diagnostic::on_unimplemented(
    message = "`on_cancel = finish` needs arguments that are `Send + 'static`, and `{Self}` is not `Send`",
    label = "the body takes this with it to a task of its own",
    note = "use `Arc` in place of `Rc`, or pass only the data that the body needs"
)]
pub trait Movable {}

#[diagnostic::do_not_recommend]
impl<T: Send> Movable for T {}

pub fn check_movable<T: Movable>() {}

/// Makes a `call` with a new gate. Once that has opened, dropping this does not stop the call.
pub fn finish_on_cancel<F: Future + Send + 'static>(
    call: impl FnOnce(Arc<Gate>) -> F,
) -> impl Future<Output = F::Output> {
    let gate = Arc::new(Gate::default());
    Finishing::new(call(gate.clone()), move || gate.has_opened())
}
