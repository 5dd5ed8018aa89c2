//! The options for `rediss://` URLs.

use std::path::{Path, PathBuf};

use batchlock::Builder;

use crate::failure::{Failure, USAGE};

#[derive(clap::Args)]
pub struct Tls {
    /// The certificates to trust, as PEM, in place of the system's
    #[arg(long, global = true, value_name = "FILE")]
    tls_roots: Option<PathBuf>,
    /// A client certificate chain, as PEM
    #[arg(long, global = true, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, global = true, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The name that certificates must have, in place of the host's
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<String>,
}

impl Tls {
    pub fn apply(&self, mut builder: Builder) -> Result<Builder, Failure> {
        if let Some(roots) = &self.tls_roots {
            builder = builder.tls_roots(read(roots)?);
        }
        if let Some(name) = &self.tls_server_name {
            builder = builder.tls_server_name(name);
        }
        match (&self.tls_cert, &self.tls_key) {
            (Some(chain), Some(key)) => Ok(builder.tls_identity(read(chain)?, read(key)?)),
            (None, None) => Ok(builder),
            _ => Err(Failure::new(USAGE, "--tls-cert and --tls-key go together; give both")),
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    std::fs::read(path)
        .map_err(|error| Failure::new(USAGE, format!("cannot read {path:?}: {error}")))
}
