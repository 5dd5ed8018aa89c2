use std::collections::BTreeSet;
use std::net::{TcpListener, UdpSocket};
use std::sync::Mutex;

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
            let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
            (is_free(number) && is_free(number + 10_000)).then_some(Self { number, _claim: claim })
        };
        (0..1000).find_map(try_one).expect("a free port")
    }
}
