use std::borrow::Cow;
use std::rc::Rc;

use batchlock::{Result, locked};

#[locked(keys = "a", on_cancel = finish)]
async fn reference(id: u64, name: &str) -> Result<()> { Ok(()) }

#[locked(keys = "a", on_cancel = finish)]
async fn lifetime(names: Vec<Cow<'_, str>>) -> Result<()> { Ok(()) }

struct Shop;

impl Shop {
    #[locked(keys = "a", on_cancel = finish)]
    async fn method(&self) -> Result<()> { Ok(()) }
}

#[locked(keys = "a", on_cancel = finish)]
async fn not_send(_count: Rc<u8>) -> Result<()> { Ok(()) }

#[locked(keys = "a", on_cancel = finish)]
async fn unbounded<T: 'static>(_value: T) -> Result<()> { Ok(()) }

#[locked(keys = "a", on_cancel = finish)]
async fn may_borrow<T: Send>(_value: T) -> Result<()> { Ok(()) }

#[locked(keys = "a", on_cancel = finish)]
async fn opaque(_value: impl Clone + 'static) -> Result<()> { Ok(()) }

#[locked(keys = "a", on_cancel = finish)]
async fn local_not_send() -> Result<u8> {
    let count = Rc::new(1);
    std::future::ready(()).await;
    Ok(*count)
}

#[locked(keys = "a", on_cancel = finish, blocking)]
fn blocking() -> Result<()> { Ok(()) }

#[locked(keys = "a", on_cancel = fail)]
async fn unknown() -> Result<()> { Ok(()) }

fn main() {}
