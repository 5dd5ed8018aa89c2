//! Checks that a quorum's servers are independent, and that each tells when it has restarted.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::address::Address;
use super::info::Info;
use super::options::ConnectOptions;
use super::replies::{self, Meaning};
use super::socket::{Socket, pipeline};
use super::url::{Layout, Target};
use crate::protocol::{Error, Fault, Result};

/// The `run_id` to which each of a quorum's addresses last led.
#[derive(Clone)]
pub(crate) struct Roster(Arc<Mutex<HashMap<Address, String>>>);

impl Roster {
    /// Checks what a quorum needs, as far as that shows before connecting.
    pub(crate) fn new(targets: &[Target], options: &ConnectOptions) -> Result<Self> {
        if options.min_replicas > 0 {
            return Err(Error::invalid(
                "a quorum does not take min_replicas, since its servers stand in for replicas; \
             leave that out",
            ));
        }
        for (position, Target { layout, addresses, .. }) in targets.iter().enumerate() {
            match layout {
                Layout::Plain => {}
                Layout::Cluster => return Err(Self::not_single("a cluster")),
                Layout::Sentinel { .. } => return Err(Self::not_single("a Sentinel")),
            }
            if targets[..position].iter().any(|earlier| earlier.addresses == *addresses) {
                return Err(Self::named_twice(&addresses[0], &addresses[0]));
            }
        }
        Ok(Self(Arc::default()))
    }

    pub(super) async fn call(&self, socket: &mut Socket<'_>) -> Result<(), Fault> {
        let (address, ask) = (socket.address, pipeline([redis::cmd("INFO").arg("server").take()]));
        let reply = socket.ask(&ask).await?.pop().unwrap_or_default();
        let passing =
            replies::error_of(&reply).filter(|it| replies::meaning(it) != Meaning::Refused);
        if let Some(error) = passing {
            return Err(replies::fault(address, error));
        }
        let info = Info::read(&reply);
        let Some((id, _)) = info.text("run_id").zip(info.uptime()) else {
            return Err(Fault::Rejected(Error::rejected(format_args!(
                "{address} does not give its run_id and uptime by INFO, and a quorum must know \
                 when a server has restarted; grant this user +info"
            ))));
        };
        if info.is_in_a_cluster() {
            return Err(Fault::Rejected(Self::not_single(&format!("the cluster node {address}"))));
        }
        let mut known = self.0.lock();
        if let Some((other, _)) = known.iter().find(|(at, it)| *at != address && **it == id) {
            return Err(Fault::Rejected(Self::named_twice(other, address)));
        }
        known.insert(address.clone(), id.to_owned());
        Ok(())
    }

    fn named_twice(one: &Address, other: &Address) -> Error {
        Error::invalid(format_args!(
            "{one} and {other} are the same server, which would vote twice; \
             give the quorum independent servers"
        ))
    }

    fn not_single(what: &str) -> Error {
        Error::invalid(format_args!(
            "a quorum cannot include {what}, where a failover would lose locks with no restart \
             to show it; name single servers"
        ))
    }
}
