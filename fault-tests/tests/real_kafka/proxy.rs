//! A proxy in front of one broker, with which a test can delay a request or send it again later.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use booblik_sim::real::cluster::Node;
use fault_tests::until;

const PRODUCE: [u8; 2] = [0, 0];
const END_TXN: [u8; 2] = [0, 26];
const CONCURRENT_TRANSACTIONS: [u8; 2] = [0, 51];
const MAX_CONNECTIONS: usize = 10_000;

/// Delays each connection's second produce request. The proxy puts a value into the returned
/// channel, and the request waits until the test drops that value.
pub(crate) fn hold_second_produce(node: &Node) -> Receiver<Sender<()>> {
    let ((sender, held), mut count) = (channel(), 0);
    serve(node, move |request| {
        count += u32::from(request[4..6] == PRODUCE);
        match count {
            _ if request[4..6] != PRODUCE => {}
            // This gives the client time to send its second request before the first is answered.
            1 => thread::sleep(Duration::from_millis(500)),
            2 => {
                let (token, released) = channel();
                sender.send(token).ok();
                released.recv().ok();
            }
            _ => {}
        }
    });
    held
}

/// Keeps a copy of the latest commit or abort request. The returned function sends that copy, and
/// waits until the coordinator has carried it out.
pub(crate) fn copy_ends(node: &Node) -> impl Fn() + use<> {
    let (latest, broker) = (Arc::new(Mutex::new(Vec::new())), node.proxied_port);
    let copy = latest.clone();
    serve(node, move |request| {
        if request[4..6] == END_TXN {
            *copy.lock().unwrap() = request.to_vec();
        }
    });
    move || {
        let mut broker = TcpStream::connect(("127.0.0.1", broker)).unwrap();
        broker.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let request = latest.lock().unwrap().clone();
        let mut is_pending = || {
            broker.write_all(&request).unwrap();
            frame(&broker).unwrap()[12..14] == CONCURRENT_TRANSACTIONS
        };
        is_pending();
        until(|| "the markers".to_owned(), || (!is_pending()).then_some(()));
    }
}

/// Puts a proxy in front of every broker. Once the returned function is called, the next commit or abort
/// of new records waits until that function's result is dropped. Before those records, a producer may repeat
/// its last commit, and that passes.
pub(crate) fn hold_next_end(nodes: &[Node]) -> impl Fn(&dyn Fn()) -> Sender<()> + use<> {
    let armed = Arc::new(Mutex::new(None::<(Sender<Sender<()>>, bool)>));
    for node in nodes {
        let armed = armed.clone();
        serve(node, move |request| {
            let sender = armed.lock().unwrap().take_if(|(_, has_records)| {
                *has_records |= request[4..6] == PRODUCE;
                *has_records && request[4..6] == END_TXN
            });
            if let Some((sender, _)) = sender {
                let (token, released) = channel();
                sender.send(token).ok();
                released.recv().ok();
            }
        });
    }
    move |cause| {
        let (sender, held) = channel();
        *armed.lock().unwrap() = Some((sender, false));
        cause();
        held.recv_timeout(Duration::from_secs(60)).unwrap()
    }
}

/// Each connection has its own clone of `see`, which is shown every request and may change it.
pub(crate) fn serve(node: &Node, see: impl FnMut(&mut [u8]) + Clone + Send + 'static) {
    let listener = TcpListener::bind(("127.0.0.1", node.proxy_port)).unwrap();
    let broker = node.proxied_port;
    thread::spawn(move || {
        for client in listener.incoming().take(MAX_CONNECTIONS).flatten() {
            let see = see.clone();
            thread::spawn(move || {
                forward(&client, &TcpStream::connect(("127.0.0.1", broker))?, see)
            });
        }
    });
}

fn forward(
    mut client: &TcpStream,
    mut broker: &TcpStream,
    mut see: impl FnMut(&mut [u8]),
) -> io::Result<()> {
    loop {
        let mut request = frame(client)?;
        see(&mut request);
        broker.write_all(&request)?;
        client.write_all(&frame(broker)?)?;
    }
}

fn frame(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut body)?;
    Ok([&length[..], &body].concat())
}
