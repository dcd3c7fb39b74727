//! Stands before one broker, so that a test can act between two requests that were sent together.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use booblik_sim::cluster::Node;

const PRODUCE: [u8; 2] = [0, 0];
const MAX_CONNECTIONS: usize = 16;

/// Each connection's second produce request waits until the value that it puts here is dropped.
pub(crate) fn hold_second_produce(node: &Node) -> Receiver<Sender<()>> {
    let listener = TcpListener::bind(("127.0.0.1", node.proxy_port)).unwrap();
    let ((holds, held), broker) = (channel(), node.proxied_port);
    thread::spawn(move || {
        for client in listener.incoming().take(MAX_CONNECTIONS).flatten() {
            let holds = holds.clone();
            thread::spawn(move || {
                forward(&client, &TcpStream::connect(("127.0.0.1", broker))?, &holds)
            });
        }
    });
    held
}

fn forward(
    mut client: &TcpStream,
    mut broker: &TcpStream,
    holds: &Sender<Sender<()>>,
) -> io::Result<()> {
    let mut produces = 0;
    loop {
        let request = frame(client)?;
        if request[4..6] == PRODUCE {
            produces += 1;
            match produces {
                // Time for the client to send its second, before it hears of the first.
                1 => thread::sleep(Duration::from_millis(500)),
                2 => {
                    let (hold, released) = channel();
                    holds.send(hold).ok();
                    released.recv().ok();
                }
                _ => {}
            }
        }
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
