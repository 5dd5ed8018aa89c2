//! The expansion adds no warning under strict lints, and needs no name from the prelude.

#![deny(warnings, unused_qualifications, unused_results, clippy::pedantic, clippy::nursery)]
#![forbid(unsafe_code)]

use batchlock::locked;

use super::isolated;

struct Service(batchlock::Locker);

#[async_trait::async_trait]
trait Job {
    async fn run(&self, ids: Vec<u8>) -> batchlock::Result<usize>;
}

#[async_trait::async_trait]
impl Job for Service {
    #[locked(keys = ids, locker = self.0)]
    async fn run(&self, ids: Vec<u8>) -> batchlock::Result<usize> {
        Ok(ids.len())
    }
}

impl Service {
    #[locked(keys = ["{id}", id + 1, ..names, ..(0..id)], locker = &self.0, wait = "60s", held = held)]
    async fn all(
        &self,
        id: u8,
        names: &[&str],
        _unused: u8,
        (mut total, _): (usize, u8),
    ) -> batchlock::Result<usize> {
        total += held.keys().len();
        Ok(total)
    }
}

#[locked(keys = format!("{id}"), on_error = drop, release = background, on_lost = finish)]
async fn nothing(id: u8) {}

#[locked(keys = "{rows[..].0}", on_cancel = finish)]
async fn finishes(rows: Vec<(u8, u8)>) -> batchlock::Result<usize> {
    Ok(rows.len())
}

#[allow(dead_code, non_upper_case_globals)]
mod shadowed {
    #![no_implicit_prelude]

    struct Result;
    struct Option;
    struct Ok;
    struct Err;
    struct Some;
    struct None;
    const value: () = ();
    const request: () = ();
    mod std {}
    mod core {}

    #[::batchlock::locked(keys = ["{id}", ..ids], wait = "1s")]
    pub(super) async fn function(id: u8, ids: &[u8]) -> ::batchlock::Result<u8> {
        ::core::result::Result::Ok(id)
    }

    #[::batchlock::locked(keys = "{ids[..]}", on_cancel = finish)]
    pub(super) async fn finishes(ids: [u8; 1]) -> ::batchlock::Result<u8> {
        ::core::result::Result::Ok(ids[0])
    }
}

#[tokio::test]
async fn strictly_linted_functions_run() {
    let service = Service(batchlock::Locker::in_memory());
    assert_eq!(service.run(vec![1]).await.unwrap(), 1);
    assert_eq!(service.all(2, &["a"], 0, (10, 0)).await.unwrap(), 15);
    isolated(async {
        nothing(1).await;
        assert_eq!(finishes(vec![(1, 2)]).await.unwrap(), 1);
        assert_eq!(shadowed::finishes([3]).await.unwrap(), 3);
        assert_eq!(shadowed::function(1, &[2]).await.unwrap(), 1);
    })
    .await;
}
