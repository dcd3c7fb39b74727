//! Models the relay's connections, on turmoil's TCP. Those to booblik add the faults that turmoil lacks.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use booblik_relay::core::address::Address;
use booblik_relay::ports::Dial;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use turmoil::net::TcpStream;

use crate::history::{Fault, Recorder};

pub(crate) const BOOBLIK: &str = "booblik";
pub(crate) const PORT: u16 = 9092;

#[derive(Default)]
pub(crate) struct Faults {
    pub(crate) refusals: u8,
    pub(crate) split_bytes: Option<u8>,
    /// A reset or a silence, which strikes whichever connection is reading after this many more
    /// bytes.
    pub(crate) cut: Option<(Fault, usize)>,
}

#[derive(Clone, Default)]
pub(crate) struct Network {
    pub(crate) faults: Rc<RefCell<Faults>>,
    pub(crate) history: Recorder,
}

impl Dial for Network {
    type Stream = Stream;

    async fn dial(&self) -> io::Result<Stream> {
        let refusals = self.faults.borrow().refusals;
        if refusals > 0 {
            self.faults.borrow_mut().refusals -= 1;
            self.history.fired(Fault::RefusedConnect);
            return Err(ErrorKind::ConnectionRefused.into());
        }
        // turmoil's own messages have port numbers in them, which would only clutter a trace.
        let tcp = TcpStream::connect((BOOBLIK, PORT)).await.map_err(|error| error.kind())?;
        Ok(Stream { tcp, network: self.clone(), cut: None, has_split: false })
    }
}

/// One of Kafka's brokers. Its faults are the broker's own.
pub(crate) struct KafkaBroker(pub(crate) Address);

impl Dial for KafkaBroker {
    type Stream = TcpStream;

    async fn dial(&self) -> io::Result<TcpStream> {
        TcpStream::connect((self.0.host.as_str(), self.0.port)).await
    }
}

pub(crate) struct Stream {
    tcp: TcpStream,
    network: Network,
    cut: Option<Fault>,
    has_split: bool,
}

impl Stream {
    fn poll_alive(&self) -> Poll<io::Result<()>> {
        match self.cut {
            None => Poll::Ready(Ok(())),
            Some(Fault::Reset) => Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
            Some(_) => Poll::Pending,
        }
    }

    fn split(&self, bytes: usize) -> usize {
        self.network.faults.borrow().split_bytes.map_or(bytes, |most| bytes.min(most.max(1).into()))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_alive())?;
        let mut bytes = vec![0; self.split(buffer.remaining())];
        let mut part = ReadBuf::new(&mut bytes);
        ready!(Pin::new(&mut self.tcp).poll_read(cx, &mut part))?;

        let (Network { faults, history }, mut read) = (self.network.clone(), part.filled());
        if part.remaining() == 0
            && read.len() < buffer.remaining()
            && !std::mem::replace(&mut self.has_split, true)
        {
            history.fired(Fault::SplitFrame);
        }
        let cut = &mut faults.borrow_mut().cut;
        match *cut {
            Some((fault, left)) if left < read.len() => {
                history.fired(fault);
                (self.cut, *cut, read) = (Some(fault), None, &read[..left]);
            }
            Some((fault, left)) => *cut = Some((fault, left - read.len())),
            None => {}
        }
        buffer.put_slice(read);
        // An empty read would mean an orderly close.
        if read.is_empty() { self.poll_alive() } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_alive())?;
        // turmoil makes a message of each write, so at least half is written to keep the messages
        // few.
        let length = self.split(bytes.len()).max(bytes.len() / 2);
        Pin::new(&mut self.tcp).poll_write(cx, &bytes[..length])
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}
