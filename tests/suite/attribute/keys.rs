use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use batchlock::ErrorKind::{Busy, InvalidInput};
use batchlock::{Locker, locked};
use testkit::Server;

use super::{assert_send, isolated, locked_now};
use crate::support::{assert_fails, connect};

struct Order {
    id: u32,
    r#type: &'static str,
    items: Vec<(u32, String)>,
    coupon: Option<String>,
}

impl Order {
    #[locked(keys = "item:{self.items[..].0}", shared = "shop:{shops[..]}", held = held, blocking)]
    fn keys(&self, shops: impl IntoIterator<Item = u8> + Clone) -> batchlock::Result<String> {
        Ok(Vec::from_iter(held.keys()).join(" "))
    }
}

fn order() -> Order {
    Order { id: 7, r#type: "gift", items: vec![(1, "x".into()), (2, "y".into())], coupon: None }
}

/// Declares a locked function, calls it, and compares the keys that its body finds held. The body
/// takes every argument by value, which shows that naming one only borrowed it.
macro_rules! check {
    (($($name:ident: $ty:ty = $value:expr),*), $keys:expr, $expected:literal) => {{
        #[locked(keys = $keys)]
        async fn function($($name: $ty),*) -> Result<String> {
            let _still_owned = ($($name,)*);
            Ok(locked_now().await)
        }
        assert_eq!(assert_send(function($($value),*)).await.unwrap(), $expected);
    }};
}

#[tokio::test]
async fn a_template_is_one_key() {
    isolated(async {
        check!((), "fixed", "fixed");
        check!((id: String = "é".into()), "user:{id}", "user:é");
        check!((n: u8 = 5, width: usize = 3), "{n:04}:{n:width$}:{n:#x}", "0005:  5:0x5");
        check!((order: Order = order()), "{{{order.id:02}}}:{order.type}:{order.coupon:?}", "{07}:gift:None");
        check!((pair: (u8, (u8, u8)) = (1, (2, 3))), "{pair.0}{pair.1.1}", "13");
        check!((id: u8 = 1), "{{id}}:{id}", "{id}:1");
        check!((id: u8 = 1), format!("user:{}", id + 1), "user:2");
        check!((id: u8 = 1), std::format!("user:{id}"), "user:1");
    })
    .await;
}

#[tokio::test]
async fn a_template_over_a_list_is_one_key_for_each_element() {
    isolated(async {
        check!((skus: Vec<u8> = vec![8, 7, 8]), "sku:{skus[..]}", "sku:7 sku:8");
        check!((skus: &[&str] = &["é"], shop: String = "s".into()), "{shop}:{skus[..]}", "s:é");
        check!((order: Order = order()), "{order.id}:{order.items[..].1}", "7:x 7:y");
        check!((order: &Order = &order()), "{order.items[..].0:02}{order.items[..].1}", "01x 02y");
        check!((orders: Arc<[Order]> = [order()].into()), "{{{orders[..].type}}}", "{gift}");
        check!((ids: Range<u8> = 1..3, width: usize = 2), "{ids[..]:0width$}", "01 02");
        check!((map: BTreeMap<u8, u8> = [(1, 0)].into()), "{map[..].0}", "1");
        check!((ids: &HashSet<u8> = &[1].into()), ["a:{ids[..]}", "b", .."c:{ids[..]}"], "a:1 b c:1");
        check!((some: Option<u8> = Some(1), none: Option<u8> = None), ["{some[..]}", "{none[..]}"], "1");
        check!((ids: Vec<u8> = vec![]), "sku:{ids[..]}", "");
        check!((id: u8 = 1), "{id}[..]:{{id[..]}}", "1[..]:{id[..]}");
    })
    .await;
}

#[tokio::test]
async fn a_template_over_a_list_works_for_shared_keys_methods_and_blocking_code() {
    isolated(async {
        let reader = batchlock::global().unwrap().lock_shared(["shop:1"]).await.unwrap();
        assert_eq!(order().keys([1]).unwrap(), "item:1 item:2 shop:1");
        drop(reader);
    })
    .await;
}

#[tokio::test]
async fn a_template_over_an_endless_list_is_refused() {
    #[locked(keys = "sku:{ids[..]}", held = held)]
    async fn count(ids: impl Iterator<Item = u64> + Clone) -> batchlock::Result<usize> {
        Ok(held.keys().len())
    }
    isolated(async {
        assert_eq!(count(0..10_000).await.unwrap(), 10_000);
        assert_fails(count(0..).await, InvalidInput, "max_keys");
    })
    .await;
}

#[tokio::test]
async fn a_list_is_one_key_for_each_element() {
    isolated(async {
        check!((id: u8 = 1, name: String = "n".into()), ["a:{id}", name, id + 1, name.to_uppercase()], "2 N a:1 n");
        check!((id: u8 = 1), &["a:{id}", "b:{id}"], "a:1 b:1");
        check!((id: u8 = 1), vec!["a:{id}", "a:{id}"], "a:1");
        check!((order: Order = order()), ["o:{order.id}", ..order.items.iter().map(|item| &item.1), ..order.coupon], "o:7 x y");
        check!((a: Option<u8> = Some(1), b: &Option<u8> = &Some(2)), [..a, ..b, ..a.map(|a| a + 2)], "1 2 3");
        check!((none: Option<u8> = None), [..none], "");
    })
    .await;
}

#[tokio::test]
async fn anything_else_is_an_iterable() {
    isolated(async {
        check!((names: Vec<String> = vec!["a".into()]), names, "a");
        check!((names: Vec<String> = vec!["a".into()]), &names, "a");
        check!((names: &[&str] = &["a", "b"]), names, "a b");
        check!((names: [u8; 2] = [1, 2]), names[1..], "2");
        check!((names: &mut Vec<u8> = &mut vec![1]), names, "1");
        check!((names: &HashSet<u8> = &[1].into()), names, "1");
        check!((names: Arc<[u8]> = [1].into()), names, "1");
        check!((names: &Arc<Vec<u8>> = &Arc::new(vec![1])), names, "1");
        check!((ids: Range<u8> = 1..3), ids, "1 2");
        check!((last: u8 = 2), 1..=last, "1 2");
        check!((ids: impl IntoIterator<Item: Display> + Clone = [1]), ids, "1");
        check!((map: BTreeMap<u8, u8> = [(1, 0)].into()), map.keys(), "1");
        check!((ids: Vec<u8> = vec![1], shop: &str = "s"), ids.iter().map(|id| format!("{shop}:{id}")), "s:1");
    })
    .await;
}

#[tokio::test]
async fn keys_are_evaluated_once_and_may_fail_or_await() {
    #[locked(keys = [text.parse::<u8>()?, { *count += 1; *count }, async { "late" }.await.to_owned()])]
    async fn parse(text: &str, count: &mut u8) -> Result<String> {
        Ok(locked_now().await)
    }
    isolated(async {
        let mut count = 0;
        assert_eq!(parse("9", &mut count).await.unwrap(), "1 9 late");
        assert!(parse("x", &mut count).await.unwrap_err().is::<std::num::ParseIntError>());
        assert_eq!(count, 1);
    })
    .await;
}

#[tokio::test]
async fn functions_exclude_each_other_by_key_alone() {
    #[locked(keys = "item:{id}", locker = locker, wait = "0s")]
    async fn first(
        locker: &Locker,
        id: u32,
        inside: impl Future<Output = batchlock::Result<()>>,
    ) -> batchlock::Result<()> {
        inside.await
    }
    #[locked(keys = "item:{id}", locker = locker, wait = "0s")]
    async fn second(locker: &Locker, id: u32) -> batchlock::Result<()> {
        Ok(())
    }
    let server = Server::start();
    let (one, other) = (connect(server.url()).await, connect(server.url()).await);
    assert_fails(first(&one, 1, second(&other, 1)).await, Busy, "::first\" (pid");
    for _ in 0..50 {
        first(&one, 1, second(&other, 2)).await.unwrap();
        second(&other, 1).await.unwrap();
    }
}
