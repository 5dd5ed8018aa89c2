//! Opens Redis stores, and implements the store interface for them.

use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;

use super::client::{Common, Redis};
use super::connect::options::ConnectOptions;
use super::connect::roster::Roster;
use super::connect::url::{self, Layout, Target};
use crate::protocol::{
    Call, Capabilities, Diagnosis, Fault, Key, Reply, Result, Route, SignalSender, Store,
};
use crate::stores::recovery::{Generations, HANDOVER, RecoverySettings};
use crate::stores::settings::StoreSettings;

/// Checks the URLs and the settings, and makes a store for each URL. Nothing connects yet.
///
/// Several URLs form a quorum. `signals` gives the channel for the store at each position.
pub(crate) fn open_redis(
    urls: &[String],
    settings: &StoreSettings,
    options: &ConnectOptions,
    signals: impl Fn(usize) -> SignalSender,
) -> Result<Vec<Box<dyn Store>>> {
    let targets =
        urls.iter().map(|text| url::parse(text.trim_ascii())).collect::<Result<Vec<_>>>()?;
    let roster = (targets.len() > 1).then(|| Roster::new(&targets, options)).transpose()?;
    let (recovery, generations) = (recovery_settings(&targets, settings), Generations::default());
    let common = Common { settings, options, roster, recovery, generations };
    let open =
        |(position, target)| Ok(Box::new(Redis::new(signals(position), target, &common)?) as _);
    targets.into_iter().enumerate().map(open).collect()
}

/// The builder's grace takes precedence over the longest in any URL.
fn recovery_settings(targets: &[Target], settings: &StoreSettings) -> RecoverySettings {
    let (in_urls, is_quorum_member) = (targets.iter().map(|it| it.recovery), targets.len() > 1);
    let default = if is_quorum_member { settings.lease } else { RecoverySettings::DEFAULT_GRACE };
    let grace = settings.recovery.grace.or(in_urls.clone().filter_map(|it| it.grace).max());
    let has_sentinels = matches!(targets[0].layout, Layout::Sentinel { .. });
    RecoverySettings {
        allows_eviction: in_urls.chain([settings.recovery]).any(|it| it.allows_eviction),
        handover: if has_sentinels { HANDOVER } else { Duration::ZERO },
        is_quorum_member,
        ..RecoverySettings::new(grace.unwrap_or(default))
    }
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

    fn grace(&self) -> Duration {
        self.recovery.settings.grace
    }

    fn wait_out_grace(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.wait_out_graces())
    }

    fn maintain(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            tokio::join!(
                self.listen(),
                self.follow_primaries(),
                self.follow_clocks(),
                self.report_endings(),
                self.watch_for_restarts(),
                self.watch_for_long_leases(),
                self.keep_endorsed(),
                self.topology.watch(&self.stale)
            );
        })
    }
}
