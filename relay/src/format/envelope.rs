//! A whole Kafka record as one booblik record. `docs/envelope.md` describes the format.
//!
//! Records from Kafka also wait in the window in this form, whether or not it is what booblik gets.

use bytes::{Buf, BufMut};

use crate::core::Cause;

/// No UTF-8 text starts like this. The last byte is the version.
const MAGIC: [u8; 4] = [0xB0, b'K', b'E', 1];
/// The most that Kafka's client reads back.
pub const MAX_HEADERS: u32 = 100_000;
pub const NO_TIMESTAMP: i64 = -1;
/// The names of the headers that say where in booblik a record came from.
pub const PROVENANCE: [&str; 3] = ["booblik.topic", "booblik.partition", "booblik.offset"];

/// Those that say where in Kafka an envelope's record came from.
pub const KAFKA_PROVENANCE: [&str; 3] = ["kafka.topic", "kafka.partition", "kafka.offset"];

pub type Header<'a> = (&'a str, Option<&'a [u8]>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope<'a> {
    pub timestamp_ms: i64,
    pub key: Option<&'a [u8]>,
    pub headers: Vec<Header<'a>>,
    pub value: Option<&'a [u8]>,
}

impl<'a> Envelope<'a> {
    /// A record that is only a value.
    pub fn plain(value: &'a [u8]) -> Self {
        Self { timestamp_ms: NO_TIMESTAMP, key: None, headers: Vec::new(), value: Some(value) }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.put_slice(&MAGIC);
        out.put_i64(self.timestamp_ms);
        put_field(out, self.key);
        out.put_uint(self.headers.len() as u64, 4);
        for (name, value) in &self.headers {
            put_field(out, Some(name.as_bytes()));
            put_field(out, *value);
        }
        put_field(out, self.value);
    }

    /// `None` unless the bytes are exactly one envelope.
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let rest = &mut bytes.strip_prefix(&MAGIC)?;
        let (timestamp_ms, key) = (rest.try_get_i64().ok()?, field(rest, int32).ok()?);
        let count = rest.try_get_u32().ok().filter(|&count| count <= MAX_HEADERS)?;
        let header =
            |_| Some((str::from_utf8(field(rest, int32).ok()??).ok()?, field(rest, int32).ok()?));
        let headers = (0..count).map(header).collect::<Option<_>>()?;
        let value = field(rest, int32).ok()?;
        rest.is_empty().then_some(Self { timestamp_ms, key, headers, value })
    }

    /// For a record of the window that has lost its headers, and so must not pass for an envelope.
    pub fn write_incomplete(&self, out: &mut Vec<u8>) {
        out.push(0);
        self.write(out);
    }

    /// Reads what either way of writing wrote.
    pub fn salvage(bytes: &'a [u8]) -> Option<Self> {
        Self::read(bytes.strip_prefix(&[0]).unwrap_or(bytes))
    }

    /// Its key, headers and value, without their framing. Kafka needs more room than that.
    pub fn content_bytes(&self) -> usize {
        let bytes = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len);
        let headers = self.headers.iter().map(|(name, value)| name.len() + bytes(*value));
        bytes(self.key) + headers.sum::<usize>() + bytes(self.value)
    }
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    match field {
        None => out.put_i32(-1),
        Some(bytes) => {
            out.put_uint(bytes.len() as u64, 4);
            out.put_slice(bytes);
        }
    }
}

/// Bytes with their length before them, as `length` reads it. The length -1 stands for null.
pub(crate) fn field<'a>(
    rest: &mut &'a [u8],
    length: impl Fn(&mut &[u8]) -> Option<i64>,
) -> Result<Option<&'a [u8]>, Cause> {
    match length(rest) {
        Some(-1) => Ok(None),
        size => {
            let bytes = size.and_then(|size| rest.split_off(..usize::try_from(size).ok()?));
            bytes.map(Some).ok_or(Cause::Unreadable)
        }
    }
}

pub(crate) fn int32(rest: &mut &[u8]) -> Option<i64> {
    rest.try_get_i32().ok().map(i64::from)
}
