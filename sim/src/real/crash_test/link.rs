//! The wire between the program and one broker, which can hold up, slow down or break what passes.
//!
//! Both protocols begin a frame with its length. A request goes on with its API key, its version and its
//! correlation id, and a reply with that id. So one link serves both brokers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Buf;
use futures_util::stream::{FuturesUnordered, StreamExt};
use kafka_protocol::messages::ApiKey;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, Notify, mpsc};
use tokio::time::sleep;

/// No request of either broker is longer.
const MAX_FRAME_BYTES: u64 = 100 << 20;
const SLOW: Duration = Duration::from_millis(400);
const POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Mode {
    #[default]
    Open,
    /// Each new connection is closed at once.
    Away,
    /// Each write is answered late.
    Slow,
    /// A write is taken, and waits before it reaches the broker.
    Stalled,
    /// A write reaches the broker, and its answer waits.
    Mute,
    /// A fetch from Kafka closes its connection.
    Unreadable,
}

/// An address of a broker, and the broker's ends of the connections that were made to it.
pub(super) struct Port {
    listener: TcpListener,
    pub(super) address: SocketAddr,
    opened: mpsc::UnboundedSender<DuplexStream>,
    unaccepted: Mutex<mpsc::UnboundedReceiver<DuplexStream>>,
}

impl Port {
    pub(super) async fn bind() -> io::Result<Self> {
        let (listener, (opened, unaccepted)) =
            (TcpListener::bind("127.0.0.1:0").await?, mpsc::unbounded_channel());
        Ok(Self {
            address: listener.local_addr()?,
            listener,
            opened,
            unaccepted: unaccepted.into(),
        })
    }

    pub(super) async fn accept(&self) -> io::Result<DuplexStream> {
        self.unaccepted.lock().await.recv().await.ok_or(io::ErrorKind::NotConnected.into())
    }
}

#[derive(Default)]
pub(super) struct Link {
    /// The API key of the request that writes: records, or a group's offsets.
    write_key: i16,
    pub(super) mode: Cell<Mode>,
    /// Whether a write or its answer has had to wait, or a fetch was turned away.
    pub(super) has_held: Cell<bool>,
    /// Whether the program has ended a transaction. From then on, only the answer to that is an acknowledgement.
    pub(super) has_transactions: Cell<bool>,
    /// It is called as soon as the next acknowledgement has left.
    pub(super) on_ack: RefCell<Option<Box<dyn FnOnce()>>>,
    closing: Notify,
    silencing: Notify,
}

impl Link {
    pub(super) fn new(write_key: i16) -> Self {
        Self { write_key, ..Self::default() }
    }

    pub(super) fn close_connections(&self) {
        self.closing.notify_waiters();
    }

    /// Nothing passes any more through the connections that are open now, and they stay open.
    pub(super) fn silence_connections(&self) {
        self.silencing.notify_waiters();
    }

    /// Carries the connections of one port, until accepting fails.
    pub(super) async fn serve(&self, port: &Port) -> io::Error {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                accepted = port.listener.accept() => match accepted {
                    Ok(_) if self.mode.get() == Mode::Away => {}
                    Ok((client, _)) => connections.push(self.carry(client, port)),
                    Err(error) => return error,
                },
                // However a connection ends, the others go on.
                Some(_) = connections.next() => {}
            }
        }
    }

    async fn carry(&self, mut client: TcpStream, port: &Port) -> io::Result<()> {
        client.set_nodelay(true)?;
        let (near, far) = duplex(64 << 10);
        port.opened.send(far).ok();
        let ((mut from_client, mut to_client), (mut from_broker, mut to_broker)) =
            (client.split(), split(near));
        // The API key of each request that has no reply yet, by its correlation id.
        let asked = RefCell::new(BTreeMap::new());
        let requests = async {
            loop {
                let frame = read_frame(&mut from_client).await?;
                let mut head = &frame[4..];
                let (key, _version, id) =
                    (head.try_get_i16()?, head.try_get_i16()?, head.try_get_i32()?);
                if self.mode.get() == Mode::Unreadable && key == ApiKey::Fetch as i16 {
                    self.has_held.set(true);
                    return Ok(());
                }
                asked.borrow_mut().insert(id, key);
                self.hold(key, Mode::Stalled).await;
                to_broker.write_all(&frame).await?;
            }
        };
        let replies = async {
            loop {
                let frame = read_frame(&mut from_broker).await?;
                let key = asked.borrow_mut().remove(&(&frame[4..]).try_get_i32()?).unwrap_or(-1);
                self.hold(key, Mode::Mute).await;
                if key == self.write_key && self.mode.get() == Mode::Slow {
                    sleep(SLOW).await;
                }
                to_client.write_all(&frame).await?;
                self.note_answer(key);
            }
        };
        tokio::select! {
            biased;
            () = self.closing.notified() => return Ok(()),
            () = self.silencing.notified() => {}
            ended = replies => return ended,
            ended = requests => return ended,
        }
        tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)
    }

    async fn hold(&self, key: i16, mode: Mode) {
        while key == self.write_key && self.mode.get() == mode {
            self.has_held.set(true);
            sleep(POLL).await;
        }
    }

    fn note_answer(&self, key: i16) {
        let ends_transaction = key == ApiKey::EndTxn as i16;
        self.has_transactions.set(self.has_transactions.get() || ends_transaction);
        let is_ack =
            if self.has_transactions.get() { ends_transaction } else { key == self.write_key };
        if is_ack && let Some(on_ack) = self.on_ack.take() {
            on_ack();
        }
    }
}

/// Reads a frame, with its length in front.
pub(super) async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = from.read_u32().await?;
    let mut frame = length.to_be_bytes().to_vec();
    let read = from.take(u64::from(length).min(MAX_FRAME_BYTES)).read_to_end(&mut frame).await?;
    if read == length as usize { Ok(frame) } else { Err(io::ErrorKind::InvalidData.into()) }
}
