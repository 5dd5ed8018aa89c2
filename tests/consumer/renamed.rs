#![deny(warnings)]

use std::cell::RefCell;

use locks::{ErrorKind, Locker, Result, locked};

#[locked(keys = ["user:{id}", ..names], crate = locks, held = held)]
async fn count(id: u64, names: Vec<String>, extra: RefCell<usize>) -> Result<usize> {
    // In this edition, a tail's temporaries outlive the block's locals.
    Ok(held.keys().len() + *extra.borrow())
}

#[tokio::main]
async fn main() -> Result<()> {
    locks::init(Locker::in_memory())?;
    assert_eq!(count(1, vec!["a".into()], RefCell::new(10)).await?, 12);

    for (scheme, feature) in
        [("rediss", "tls"), ("redis+cluster", "cluster"), ("redis+sentinel", "sentinel")]
    {
        let error = Locker::builder().connect_lazy(format!("{scheme}://localhost/0")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(&format!("{feature:?} feature")), "{error}");
    }
    println!("ok");
    Ok(())
}
