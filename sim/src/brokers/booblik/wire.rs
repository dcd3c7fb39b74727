//! The broker's half of booblik's wire protocol.
//!
//! It shares nothing with the relay's codec on purpose: two copies of one mistake would agree.

use std::collections::BTreeSet;
use std::time::Duration;

pub(super) const MAX_FRAME_BYTES: usize = 8 << 20;
const MAX_WAIT_MILLIS: usize = 60_000;

#[derive(Clone, Copy, Debug)]
pub(super) enum Code {
    UnknownTopic = 1,
    OutOfRange = 2,
    TooLarge = 3,
    Unsupported = 4,
    Corrupt = 5,
    Unavailable = 6,
}

pub(super) enum Request<'a> {
    Produce { topic: &'a str, partition: usize, ack: u8, records: Vec<&'a [u8]> },
    Fetch(Fetch<'a>),
    Metadata { topics: BTreeSet<&'a str> },
}

pub(super) struct Fetch<'a> {
    pub(super) topic: &'a str,
    pub(super) partition: usize,
    pub(super) offset: u64,
    pub(super) max_bytes: usize,
    pub(super) wait: Duration,
    pub(super) min_bytes: usize,
}

/// A frame's correlation id, and its request or the error that answers it.
pub(super) fn decode(frame: &[u8]) -> ([u8; 4], Result<Request<'_>, Code>) {
    let mut reader = Reader(frame);
    let Some((api, id)) = reader.array().zip(reader.array()) else {
        return ([0; 4], Err(Code::Corrupt));
    };
    let request = match api {
        [0, 1, 0, 1] => reader.produce(),
        [0, 2, 0, version @ (1 | 2)] => reader.fetch(version),
        [0, 3, 0, 1] => reader.metadata(),
        _ => return (id, Err(Code::Unsupported)),
    };
    (id, request.ok_or(Code::Corrupt))
}

pub fn is_topic_name(name: &str) -> bool {
    let is_allowed = |unit: u16| {
        char::from_u32(unit.into())
            .is_some_and(|c| c.is_alphanumeric() || matches!(c, '.' | '_' | '-'))
    };
    !name.is_empty() && name.encode_utf16().count() < 250 && name.encode_utf16().all(is_allowed)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.0.split_off(..bytes)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    /// Reads a 32-bit number that must not be negative.
    fn count(&mut self) -> Option<usize> {
        i32::from_be_bytes(self.array()?).try_into().ok()
    }

    fn positive(&mut self) -> Option<usize> {
        self.count().filter(|&count| count > 0)
    }

    fn topic(&mut self) -> Option<&'a str> {
        let bytes = u16::from_be_bytes(self.array()?);
        str::from_utf8(self.take(bytes.into())?).ok().filter(|name| is_topic_name(name))
    }

    fn produce(&mut self) -> Option<Request<'a>> {
        let (topic, partition, [ack]) = (self.topic()?, self.count()?, self.array()?);
        let records = (0..self.positive()?)
            .map(|_| self.positive().and_then(|bytes| self.take(bytes)))
            .collect::<Option<_>>()?;
        (ack <= 2).then_some(Request::Produce { topic, partition, ack, records })
    }

    fn fetch(&mut self, version: u8) -> Option<Request<'a>> {
        let (topic, partition) = (self.topic()?, self.count()?);
        let (offset, max_bytes) =
            (i64::from_be_bytes(self.array()?).try_into().ok()?, self.positive()?);
        let (wait_millis, min_bytes) =
            if version == 2 { (self.count()?, self.count()?) } else { (0, 0) };
        let wait = Duration::from_millis(wait_millis.min(MAX_WAIT_MILLIS) as u64);
        (min_bytes <= max_bytes).then_some(Request::Fetch(Fetch {
            topic,
            partition,
            offset,
            max_bytes,
            wait,
            min_bytes,
        }))
    }

    fn metadata(&mut self) -> Option<Request<'a>> {
        Some(Request::Metadata {
            topics: (0..self.count()?).map(|_| self.topic()).collect::<Option<_>>()?,
        })
    }
}

/// The size of a reply's head: the length, the correlation id and the error code.
const HEAD_BYTES: usize = 10;

/// A reply's body, built field by field. The buffer starts with room for the head.
pub(super) struct Body(Vec<u8>);

impl Default for Body {
    fn default() -> Self {
        Self(vec![0; HEAD_BYTES])
    }
}

impl Body {
    pub(super) fn offset(self, offset: u64) -> Self {
        self.bytes(&offset.to_be_bytes())
    }

    pub(super) fn count(self, count: usize) -> Self {
        self.bytes(&(count as u64).to_be_bytes()[4..])
    }

    pub(super) fn name(self, name: &str) -> Self {
        self.bytes(&(name.len() as u64).to_be_bytes()[6..]).bytes(name.as_bytes())
    }

    pub(super) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }
}

pub(super) fn encode(id: [u8; 4], answer: Result<Body, Code>) -> Vec<u8> {
    let (code, Body(mut frame)) = match answer {
        Ok(body) => (0, body),
        Err(code) => (code as u8, Body::default()),
    };
    let length = (frame.len() as u64 - 4).to_be_bytes();
    frame[..HEAD_BYTES].copy_from_slice(&[&length[4..], &id, &[0, code]].concat());
    frame
}
