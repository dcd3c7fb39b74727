//! Dials a broker. The name is resolved at every connect, and every address gets its try.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::core::address::Address;
use crate::ports::Dial;

/// If an address has not answered within this time, the next one is tried alongside it.
const HEAD_START: Duration = Duration::from_millis(250);

impl Dial for Address {
    type Stream = TcpStream;

    async fn dial(&self) -> io::Result<TcpStream> {
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{self}: {error}"));
        let addresses = lookup_host((self.host.as_str(), self.port)).await.map_err(named)?;
        let stream = connect_any(addresses).await.map_err(named)?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

async fn connect_any(mut addresses: impl Iterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("the name has no address");
    loop {
        attempts.extend(addresses.next().map(TcpStream::connect));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn every_address_is_tried() {
        // Bound and not listening: it refuses, and no other process can take the port meanwhile.
        let closed = TcpSocket::new_v4().unwrap();
        closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let open = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (closed, open) = (closed.local_addr().unwrap(), open.local_addr().unwrap());

        let stream = connect_any([closed, closed, open].into_iter()).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), open);
        assert_eq!(
            connect_any([closed].into_iter()).await.unwrap_err().kind(),
            io::ErrorKind::ConnectionRefused
        );
        assert_eq!(
            connect_any([].into_iter()).await.unwrap_err().to_string(),
            "the name has no address"
        );
    }
}
