//! Opens Redis stores, and implements the store interface for them.

use std::time::Instant;

use futures_util::future::BoxFuture;

use super::client::{Redis, RedisSettings};
use super::connect::roster::Roster;
use super::connect::url;
use crate::protocol::{
    Call, Capabilities, Diagnosis, Fault, Key, Reply, Result, Route, SignalSender, Store,
};

/// Checks the URLs and the settings, and makes a store for each URL. Nothing connects yet.
///
/// Several URLs form a quorum. `signals` gives the channel for the store at each position.
pub(crate) fn open_redis(
    urls: &[String],
    settings: &RedisSettings,
    signals: impl Fn(usize) -> SignalSender,
) -> Result<Vec<Box<dyn Store>>> {
    let targets =
        urls.iter().map(|text| url::parse(text.trim_ascii())).collect::<Result<Vec<_>>>()?;
    let roster =
        (targets.len() > 1).then(|| Roster::new(&targets, &settings.options)).transpose()?;
    let open = |(position, target)| {
        Ok(Box::new(Redis::new(signals(position), target, roster.clone(), settings)?) as _)
    };
    targets.into_iter().enumerate().map(open).collect()
}

impl Store for Redis {
    fn capabilities(&self) -> Capabilities {
        Capabilities::FULL
    }

    fn call<'a>(
        &'a self,
        call: &'a Call,
        route: Route,
        _: Instant,
    ) -> BoxFuture<'a, Result<Reply, Fault>> {
        Box::pin(self.send(call, route))
    }

    fn scan<'a>(
        &'a self,
        start: &'a str,
        limit: usize,
        _: Instant,
    ) -> BoxFuture<'a, Result<Vec<Key>>> {
        Box::pin(self.find_keys(start, limit))
    }

    fn diagnose(&self) -> BoxFuture<'_, Result<Diagnosis>> {
        Box::pin(self.examine_all())
    }

    fn reach(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.connect_once())
    }

    fn maintain(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            tokio::join!(
                self.listen(),
                self.follow_primaries(),
                self.follow_clocks(),
                self.report_endings(),
                self.topology.watch(&self.stale)
            );
        })
    }
}
