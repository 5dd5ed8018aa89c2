//! Unusual keys, large batches, and texts that are not tokens.

use batchlock::Locker;
use testkit::{Cluster, Quorum};

use crate::support::*;

on_both_databases! {
    keys_of_any_length_case_or_content_stay_distinct,
    a_key_is_named_with_its_prefix,
    the_largest_batch_is_fenced_whole,
    a_cluster_and_a_quorum_give_tokens_too,
    a_malformed_token_is_refused_and_records_nothing,
}

async fn keys_of_any_length_case_or_content_stay_distinct(it: Fenced) {
    let long = |last: &str| "k".repeat(4095) + last;
    let odd =
        ["a", "A", "a ", "á", "a\u{301}", "a\0", "a\0b", "a\0c", "'", "''", "\"", "\\", "%", "🔒"];
    let mut keys = Vec::from(odd.map(String::from));
    keys.extend([
        long("a"),
        long("A"),
        "'); DROP TABLE batchlock_fences; --".into(),
        ":end".into(),
    ]);
    let mut tokens = Vec::new();
    for key in &keys {
        tokens.push(it.writer(key).await);
    }
    // If two keys had one row, the earlier token would be refused.
    for token in tokens.iter().rev() {
        assert!(token.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b':'), "{token}");
        assert_eq!(it.visit(token).await, Ok(()));
    }
    it.visit(&token(it.locker.lock(&keys)).await).await.unwrap();
    for token in &tokens {
        assert_eq!(it.visit(token).await, Err(STALE.into()));
    }
    assert_eq!(it.rows().await, keys.len() as i64);
}

async fn a_key_is_named_with_its_prefix(it: Fenced) {
    let store = batchlock::MemoryStore::new();
    for (prefix, key, rows) in [("a:", "b:c", 1), ("other:", "b:c", 2), ("a:b:", "c", 2)] {
        let locker = Locker::builder().prefix(prefix).memory_store(&store).unwrap();
        it.visit(&token(locker.lock([key])).await).await.unwrap();
        assert_eq!(it.rows().await, rows);
    }
}

async fn the_largest_batch_is_fenced_whole(it: Fenced) {
    let batch = token(it.locker.lock(0..5_000).shared(5_000..10_000)).await;
    assert_eq!((it.visit(&batch).await, it.rows().await), (Ok(()), 10_000));
    it.visit(&it.writer("7777").await).await.unwrap();
    assert_eq!(it.visit(&batch).await, Err(STALE.into()));
}

/// On a cluster, each slot gives its keys a fence of their own.
async fn a_cluster_and_a_quorum_give_tokens_too(it: Fenced) {
    let (cluster, quorum) = (Cluster::start(), Quorum::start(3));
    let on_a_cluster = Locker::builder().prefix("cluster:").connect(cluster.url()).await;
    let on_a_quorum = Locker::builder().prefix("quorum:").connect_quorum(quorum.urls()).await;
    for locker in [on_a_cluster.unwrap(), on_a_quorum.unwrap()] {
        for key in [0, 50, 99] {
            let batch = token(locker.lock(0..100)).await;
            assert_eq!(it.visit(&batch).await, Ok(()));
            assert_eq!(it.visit(&token(locker.lock([key])).await).await, Ok(()));
            assert_eq!(it.visit(&batch).await, Err(STALE.into()));
        }
    }
}

async fn a_malformed_token_is_refused_and_records_nothing(it: Fenced) {
    let good = token(it.locker.lock(["a", "b"])).await;
    let [version, first, second, end] = good.split(':').collect::<Vec<_>>()[..] else { panic!() };
    let mut texts = vec![
        good.to_uppercase(),
        format!("{good}\n"),
        format!(" {good}"),
        good.repeat(2),
        good.replace(version, "batchlock2"),
        good.replace('x', "p"),
        good.replace('x', "X"),
        good.replace("x1", "x-"),
        good.replace("x1", "x"),
        good.replace("x1", "x11"),
        good.replace(&first[..2], "é"),
        [version, second, first, end].join(":"),
        [version, first, first, end].join(":"),
        [version, "", end].join(":"),
        [version, first, &second[..45], end].join(":"),
        "1800000000000000".into(),
        "'; DROP TABLE batchlock_fences; --".into(),
        format!("{version}:{}:{end}", "0".repeat(1 << 20)),
    ];
    texts.extend((0..good.len()).map(|length| good[..length].to_owned()));
    for text in &texts {
        assert_eq!(it.visit(text).await, Err(MALFORMED.into()), "{text:.200}");
    }
    let null = it.either("SELECT batchlock_fence(NULL)", "CALL batchlock_fence(NULL)");
    assert!(it.database.try_script(null).unwrap_err().contains("token is malformed"));
    assert_eq!(it.number("SELECT COUNT(*) FROM batchlock_fences WHERE fence > 0").await, 0);
    assert_eq!(it.visit(&good).await, Ok(()));
}
