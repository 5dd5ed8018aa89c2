//! One face for today's crate and the first release, so that both run the same measurements.

use std::any::Any;
use std::time::Duration;

use anyhow::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    Today,
    Released,
}

impl Build {
    pub const BOTH: [Self; 2] = [Self::Today, Self::Released];
}

/// That of every locker which keeps.
pub const KEEP: Duration = Duration::from_millis(10);

/// What differs from the defaults.
#[derive(Clone, Copy, Default)]
pub struct Setup {
    pub is_on_runtime: bool,
    pub lease: Option<Duration>,
    pub max_keys: Option<usize>,
    /// The release cannot.
    pub keeps: bool,
}

pub enum Locker {
    Today(batchlock::Locker),
    Released(released::Locker),
}

macro_rules! calls {
    ($module:ident, $krate:ident) => {
        mod $module {
            use anyhow::Result;
            use $krate::{Builder, Locker, locked};

            pub async fn connect(
                mut builder: Builder,
                setup: super::Setup,
                url: &str,
            ) -> Result<Locker> {
                if setup.is_on_runtime {
                    builder = builder.runtime(tokio::runtime::Handle::current());
                }
                if let Some(lease) = setup.lease {
                    builder = builder.lease(lease);
                }
                if let Some(max_keys) = setup.max_keys {
                    builder = builder.max_keys(max_keys);
                }
                Ok(builder.connect(url).await?)
            }

            #[locked(keys = keys, locker = locker, crate = $krate)]
            pub async fn confirmed(locker: &Locker, keys: &[String]) -> Result<()> {
                Ok(())
            }

            #[locked(keys = keys, locker = locker, release = background, crate = $krate)]
            pub async fn background(locker: &Locker, keys: &[String]) -> Result<()> {
                Ok(())
            }
        }
    };
}
calls!(today, batchlock);
calls!(first, released);

/// Runs the same code on either kind of locker.
macro_rules! either {
    ($this:expr, |$locker:ident $(, $calls:ident)?| $code:expr) => {
        match $this {
            Locker::Today($locker) => {
                $(use today as $calls;)?
                $code
            }
            Locker::Released($locker) => {
                $(use first as $calls;)?
                $code
            }
        }
    };
}

impl Locker {
    pub async fn connect(build: Build, setup: Setup, url: &str) -> Result<Self> {
        Ok(match build {
            Build::Today => {
                let keep = if setup.keeps { KEEP } else { Duration::ZERO };
                let builder = batchlock::Locker::builder().keep(keep);
                Self::Today(today::connect(builder, setup, url).await?)
            }
            Build::Released => {
                Self::Released(first::connect(released::Locker::builder(), setup, url).await?)
            }
        })
    }

    /// `#[locked]` on an empty body.
    pub async fn cycle(&self, keys: &[String]) -> Result<()> {
        either!(self, |locker, calls| calls::confirmed(locker, keys).await)
    }

    pub async fn cycle_in_background(&self, keys: &[String]) -> Result<()> {
        either!(self, |locker, calls| calls::background(locker, keys).await)
    }

    pub async fn run<T>(&self, keys: &[String], body: impl Future<Output = T>) -> Result<T> {
        either!(self, |locker| Ok(locker.lock(keys).run(async |_| body.await).await?))
    }

    /// Takes `count` guards, of one key each.
    pub async fn guards(&self, count: usize) -> Result<Box<dyn Any + Send>> {
        either!(self, |locker| {
            let mut guards = Vec::with_capacity(count);
            for key in 0..count {
                guards.push(locker.lock([format!("item:{key}")]).await?);
            }
            Ok(Box::new(guards))
        })
    }

    pub fn lost(&self) -> u64 {
        either!(self, |locker| locker.stats().lost())
    }
}
