//! Adds what `keys`, `shared` and `permit` name to a request, and refuses what would lock the
//! wrong thing.

use std::fmt::{self, Display, Formatter};
use std::ops::Deref;
use std::{option, result};

use crate::api::permit::Permit;
use crate::api::request::Request;

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key, because it does not implement `Display`",
    label = "each element here is one key",
    note = "name a key by its fields, as in `\"order:{{order.id}}\"`",
    note = "put `..` before a collection or an `Option`, and `?` after a `Result`"
)]
pub trait Key {
    fn text(&self) -> impl Display;
}

#[diagnostic::do_not_recommend]
impl<T: Display + ?Sized> Key for T {
    fn text(&self) -> impl Display {
        self
    }
}

pub fn add_key<K: Key + ?Sized>(request: &mut Request, key: &K) {
    request.spec.extend([key.text()]);
}

/// What is added from now on is shared.
pub fn turn_to_shared(request: &mut Request) {
    request.spec.turn_to_shared();
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a permit's key, because it does not implement `Display`",
    label = "this must be one key, not a list",
    note = "name one key, as in `permit = \"partner:{{name}}\"`",
    note = "for a permit of each of several keys, call `Request::permit` for each"
)]
pub trait PermitKey {
    fn text(&self) -> impl Display;
}

#[diagnostic::do_not_recommend]
impl<T: Display + ?Sized> PermitKey for T {
    fn text(&self) -> impl Display {
        self
    }
}

pub fn permit<K: PermitKey + ?Sized>(key: &K, limit: u32) -> Permit {
    Permit::new(key.text(), limit)
}

pub fn add_permit(request: &mut Request, permit: Permit) {
    request.spec.add_permit(permit);
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a list of keys",
    label = "this must be iterable",
    note = "for one key, write `keys = [name]` or a template such as `keys = \"user:{{id}}\"`",
    note = "a variable is only borrowed; to use up an iterator, write `name.into_iter()`"
)]
pub trait List<I> {
    fn iterate(self) -> I;
}

#[diagnostic::do_not_recommend]
impl<T: IntoIterator<IntoIter = I>, I> List<I> for T {
    fn iterate(self) -> I {
        self.into_iter()
    }
}

pub fn iterate<I>(list: impl List<I>) -> Listed<I> {
    Listed(list.iterate())
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key, because it does not implement `Display`",
    label = "each item of this is one key",
    note = "name each key by its fields, as in `\"order:{{orders[..].id}}\"`"
)]
pub trait Item: Sized {
    fn into_text(self) -> impl Display;
}

#[diagnostic::do_not_recommend]
impl<T: Display> Item for T {
    fn into_text(self) -> impl Display {
        self
    }
}

pub fn add_keys<I: Iterator<Item = K>, K: Item>(request: &mut Request, keys: Listed<I>) {
    request.spec.extend(keys.0.map(Item::into_text));
}

/// Adds a key for each element of a template's list. `write` fills the template in.
pub fn add_each<I: Iterator>(
    request: &mut Request,
    list: Listed<I>,
    write: impl Fn(&I::Item, &mut Formatter<'_>) -> fmt::Result,
) {
    struct Filled<T, W>(T, W);
    impl<T, W: Fn(&T, &mut Formatter<'_>) -> fmt::Result> Display for Filled<T, W> {
        fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
            self.1(&self.0, f)
        }
    }
    request.spec.extend(list.0.map(|element| Filled(element, &write)));
}

/// A variable named as a list, which the body must still own afterwards.
///
/// The macro calls [`Borrowing::list`] on `&&&&Named`. Method lookup strips one `&` at a time, so
/// the first of the impls below that fits is used.
#[derive(Debug)]
pub struct Named<'a, T: ?Sized>(pub &'a T);

pub trait Borrowing {
    type List;
    fn list(&self) -> Self::List;
}

macro_rules! borrowing {
    ($self:ty, [$($bounds:tt)*], |$named:ident| -> $list:ty $body:block) => {
        impl<'a, T: ?Sized> Borrowing for $self where $($bounds)* {
            type List = $list;
            fn list(&self) -> $list {
                let $named = self.0;
                $body
            }
        }
    };
}

type Inside<T> = <T as Deref>::Target;

// `Vec<T>`, `HashSet<T>`, `Option<T>`
borrowing!(&&&&Named<'a, T>, [&'a T: IntoIterator], |named| -> &'a T { named });
// `&[T]`, `&mut Vec<T>`, `Arc<[T]>`
borrowing!(&&&Named<'a, T>, [T: Deref, &'a Inside<T>: IntoIterator],
    |named| -> &'a Inside<T> { &**named });
// `&Arc<Vec<T>>`
borrowing!(&&Named<'a, T>, [T: Deref<Target: Deref>, &'a Inside<Inside<T>>: IntoIterator],
    |named| -> &'a Inside<Inside<T>> { &***named });
// `Range<u64>`, `impl IntoIterator + Clone`
borrowing!(&Named<'a, T>, [T: IntoIterator + Clone], |named| -> T { named.clone() });
// Anything else, which `iterate` then explains.
borrowing!(Named<'a, T>, [], |named| -> &'a T { named });

/// A list on its way into a request. An `Option` and a `Result` are iterable too, and would lock
/// nothing in silence. For their iterators, inherent methods that cannot compile hide those of
/// [`Allowed`].
#[derive(Debug)]
pub struct Listed<I>(I);

pub trait Allowed: Sized {
    fn not_an_option(self) -> Self {
        self
    }

    fn not_a_result(self) -> Self {
        self
    }
}

impl<I> Allowed for Listed<I> {}

#[diagnostic::on_unimplemented(
    message = "an `Option` cannot be the batch: `None` would run the body with nothing locked",
    label = "this is an `Option`",
    note = "if the key is optional, say so by spreading it: `keys = [..key]`"
)]
pub trait NotAnOption {}

#[diagnostic::on_unimplemented(
    message = "a `Result` cannot be the batch: `Err` would run the body with nothing locked",
    label = "this is a `Result`",
    note = "put `?` after it, which returns the error from the function"
)]
pub trait NotAResult {}

macro_rules! refuse {
    ($method:ident, $bound:ident, $($iterator:ty),*) => {$(
        impl<T> Listed<$iterator> {
            #[must_use]
            pub fn $method(self) -> Listed<std::iter::Empty<String>> where T: $bound {
                Listed(std::iter::empty())
            }
        }
    )*};
}

refuse!(
    not_an_option,
    NotAnOption,
    option::IntoIter<T>,
    option::Iter<'_, T>,
    option::IterMut<'_, T>
);
refuse!(not_a_result, NotAResult, result::IntoIter<T>, result::Iter<'_, T>, result::IterMut<'_, T>);
