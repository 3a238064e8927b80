//! Listening sockets that refuse to share their port, and accepting from them on an executor.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::time::Duration;

use glommio::net::TcpStream;
use nix::errno::Errno;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::timer::sleep;

/// Binds a port. Glommio's own `bind` would let a second broker share it in silence.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    // A killed process keeps its port until its ring has closed.
    for _ in 0..25 {
        match socket.bind(&address.into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                std::thread::sleep(Duration::from_millis(20))
            }
            bound => return bound.and_then(|()| socket.listen(4096)).map(|()| socket.into()),
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

/// Accepts from a listener that must outlive it.
pub struct Acceptor(std::mem::ManuallyDrop<glommio::net::TcpListener>);

impl Acceptor {
    /// Attaches `listener` to this executor. Several executors may share one.
    #[allow(unsafe_code, reason = "glommio has no safe way to adopt a listener")]
    pub fn new(listener: &std::sync::Arc<TcpListener>) -> Self {
        std::mem::forget(listener.clone());
        // SAFETY: the descriptor is a listening socket that the leaked `Arc` keeps open for good,
        // and `ManuallyDrop` keeps this second owner from closing it.
        Self(std::mem::ManuallyDrop::new(unsafe {
            glommio::net::TcpListener::from_raw_fd(listener.as_raw_fd())
        }))
    }

    /// The next connection. Out of descriptors, it waits for some to be closed.
    pub async fn accept(&self) -> TcpStream {
        let mut complained = false;
        loop {
            let error = match self.0.accept().await {
                Ok(socket) => return socket,
                Err(error) => error,
            };
            let cause = error.raw_os_error().map(Errno::from_raw);
            let Some(fix) = advice(cause) else {
                sleep(Duration::from_millis(1)).await;
                continue;
            };
            if !std::mem::replace(&mut complained, true) {
                tracing::warn!("cannot accept a connection: {error}; {fix}");
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}

/// What to do about a failed `accept`, unless it is harmless. Before Linux 5.18, io_uring gives
/// `EAGAIN` to the executors that lose the race for a connection.
fn advice(cause: Option<Errno>) -> Option<&'static str> {
    match cause {
        Some(Errno::EAGAIN | Errno::EINTR | Errno::ECONNABORTED) => None,
        Some(Errno::EMFILE | Errno::ENFILE) => Some("raise `ulimit -n`"),
        _ => Some("check the host's memory and its network"),
    }
}

/// Makes a dead peer show within seconds, even on a link that carries nothing.
#[allow(unsafe_code, reason = "glommio's stream gives only its raw descriptor")]
pub(super) fn tune_for_peer(socket: &TcpStream) -> io::Result<()> {
    // SAFETY: `socket` is borrowed for the whole call, so its descriptor stays open.
    let descriptor = unsafe { BorrowedFd::borrow_raw(socket.as_raw_fd()) };
    let (socket, second) = (SockRef::from(&descriptor), Duration::from_secs(1));
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(2 * second).with_interval(second))?;
    socket.set_tcp_user_timeout(Some(5 * second))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lack_of_descriptors_is_blamed_on_their_limit() {
        assert_eq!(advice(Some(Errno::EAGAIN)), None);
        let blames = |cause| advice(Some(cause)).is_some_and(|fix| fix.contains("ulimit"));
        assert_eq!([Errno::EMFILE, Errno::ENOMEM].map(blames), [true, false]);
    }
}
