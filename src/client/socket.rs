//! Opens a socket to whichever of a name's addresses answers first.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::timeout;

/// How long an address may stay silent before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(200);

pub(super) async fn connect(name: &str) -> io::Result<TcpStream> {
    first_to_answer(lookup_host(name).await?.collect()).await
}

async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let (mut untried, mut tries) = (addresses.into_iter(), JoinSet::new());
    let mut failure = io::Error::other("the name has no address");
    loop {
        if let Some(address) = untried.next() {
            tries.spawn(TcpStream::connect(address));
        }
        match timeout(HEAD_START, tries.join_next()).await {
            Ok(Some(Ok(Ok(socket)))) => return Ok(socket),
            Ok(Some(Ok(Err(error)))) => failure = error,
            Ok(None) => return Err(failure),
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn an_address_that_drops_packets_does_not_hide_the_next() {
        // A listener whose queue is full drops what comes.
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let silent = socket.listen(0).unwrap();
        let _queued = TcpStream::connect(silent.local_addr().unwrap()).await.unwrap();
        let open = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addresses = [&silent, &open].map(|listener| listener.local_addr().unwrap());
        let socket = first_to_answer(addresses.into()).await.unwrap();
        assert_eq!(socket.peer_addr().unwrap(), addresses[1]);
    }
}
