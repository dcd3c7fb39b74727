//! Connects direct producers to the simulated Kafka through memory, on a clock that jumps ahead.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use booblik_relay::app::command_line;
use booblik_relay::kafka::producer::DirectSink;
use booblik_relay::ports::{Dial, Socket};
use booblik_sim::history::Recorder;
use booblik_sim::models::kafka::{GROUP, PORTS, SimKafka};
use booblik_sim::plan::Setup;
use futures_util::future::join_all;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::runtime::Builder;
use tokio::sync::{Mutex, mpsc};

/// Is shown all bytes as they are read, and may change them. The flag is true for a broker's replies.
type See = Rc<dyn Fn(&mut [u8], bool)>;
type Stream = Box<dyn Socket>;

pub struct Pipes {
    pub kafka: SimKafka,
    pub history: Recorder,
    see: See,
    brokers: [(mpsc::UnboundedSender<Stream>, Mutex<mpsc::UnboundedReceiver<Stream>>); PORTS.len()],
}

impl Pipes {
    pub fn new(seed: u64, transactions_v2: bool, see: impl Fn(&mut [u8], bool) + 'static) -> Self {
        let (history, setup) =
            (Recorder::default(), Setup { transactions_v2, mirror: true, ..Setup::default() });
        let brokers = PORTS
            .map(|_| mpsc::unbounded_channel())
            .map(|(pipe, accepted)| (pipe, Mutex::new(accepted)));
        Self {
            kafka: SimKafka::new(history.clone(), seed, &setup),
            history,
            see: Rc::new(see),
            brokers,
        }
    }

    pub fn sink(&self, relay: u8) -> DirectSink {
        let flags = format!(
            "--direction booblik-to-kafka --state kafka --state-topic {GROUP} --kafka-bootstrap kafka:9092 --booblik-topic in --kafka-topic {}",
            self.kafka.cluster().topics[0].name
        );
        let settings = command_line::read(flags.split(' ').map(Into::into)).1.settings();
        let (see, pipes) = (self.see.clone(), self.brokers.each_ref().map(|it| it.0.clone()));
        self.kafka.sink(&settings, relay, move |address| {
            let broker = PORTS.iter().position(|&port| port == address.port);
            Pipe(broker.map(|broker| pipes[broker].clone()), see.clone())
        })
    }

    /// Runs a job while Kafka serves. `tick` is called every 10 ms.
    pub fn run<T>(&self, tick: impl Fn(), job: impl Future<Output = T>) -> T {
        let brokers = self.brokers.iter().enumerate().map(|(broker, (_, accepted))| {
            self.kafka
                .brokers
                .serve(broker, async || Ok(accepted.lock().await.recv().await.unwrap()))
        });
        let clock = async {
            loop {
                tokio::time::sleep(Duration::from_millis(10)).await;
                self.history.advance(10);
                self.kafka.tick();
                tick();
            }
        };
        Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(
            async {
                tokio::select! {
                    biased;
                    result = job => result,
                    errors = join_all(brokers) => unreachable!("{errors:?}"),
                    never = clock => never,
                }
            },
        )
    }
}

struct Pipe(Option<mpsc::UnboundedSender<Stream>>, See);

impl Dial for Pipe {
    type Stream = Stream;

    async fn dial(&self) -> io::Result<Stream> {
        let broker = self.0.as_ref().ok_or(io::ErrorKind::ConnectionRefused)?;
        let (near, far) = tokio::io::duplex(1 << 16);
        let [near, far] = [(near, true), (far, false)].map(|(end, is_reply)| {
            let (reader, writer) = tokio::io::split(end);
            Box::new(tokio::io::join(Seen(reader, self.1.clone(), is_reply), writer)) as Stream
        });
        broker.send(far).map(|()| near).map_err(|_| io::ErrorKind::ConnectionRefused.into())
    }
}

struct Seen<R>(R, See, bool);

impl<R: AsyncRead + Unpin> AsyncRead for Seen<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(cx, buffer))?;
        (self.1)(&mut buffer.filled_mut()[before..], self.2);
        Poll::Ready(Ok(()))
    }
}
