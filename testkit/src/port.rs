use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Mutex;

use socket2::{Domain, Socket, Type};

/// No port is used twice, since the lockers of a test that has ended may still be dialling theirs.
static USED: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

/// A TCP port kept for one server, across its restarts.
///
/// It lies below the ports that the system hands out, as does its cluster bus port 10,000 above.
/// Holding the UDP port of the same number keeps other tests, in any process, from choosing it.
pub struct Port {
    pub number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let try_one = |_| {
            let number = fastrand::u16(12_000..22_000);
            if !USED.lock().unwrap().insert(number) {
                return None;
            }
            let claim = UdpSocket::bind(("127.0.0.1", number)).ok()?;
            (is_free(number) && is_free(number + 10_000)).then_some(Self { number, _claim: claim })
        };
        (0..1000).find_map(try_one).expect("a free port")
    }
}

/// The probe must not listen. A child that another thread is starting has a copy of it until `exec`,
/// and a copy that listened would keep the server from the port.
fn is_free(port: u16) -> bool {
    let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    probe.set_reuse_address(true).unwrap();
    probe.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()).is_ok()
}
