//! Serves a [`Broker`] over real TCP, on a thread of its own.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread::{self, JoinHandle};

use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::Broker;

/// A running server, which stops when it is dropped.
pub struct Server {
    address: SocketAddr,
    restarts: mpsc::UnboundedSender<()>,
    thread: JoinHandle<io::Result<()>>,
}

impl Server {
    pub fn start(broker: Broker, address: impl ToSocketAddrs) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (restarts, mut restart) = mpsc::unbounded_channel();
        let serve = async move || {
            let listener = TcpListener::from_std(listener)?;
            let accept = async || {
                let (stream, _) = listener.accept().await?;
                // This fails only on a connection that is already gone.
                stream.set_nodelay(true).ok();
                Ok(stream)
            };
            loop {
                tokio::select! {
                    biased;
                    restart = restart.recv() => if restart.is_none() {
                        return Ok(());
                    },
                    error = broker.serve(accept) => return Err(error),
                }
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self {
            address,
            restarts,
            thread: thread::Builder::new().spawn(move || runtime.block_on(serve()))?,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Breaks every connection, as a restart of the broker does.
    pub fn restart(&self) {
        self.restarts.send(()).ok();
    }

    /// Serves until accepting fails.
    pub fn wait(self) -> io::Result<()> {
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
