//! Decodes a reply without believing the counts in it.
//!
//! `kafka-protocol` reserves memory for as many entries as a list claims, and a failed reservation
//! ends the process. So a reply is first decoded through a buffer that lets no number exceed the bytes
//! that are left. A list that claims too much fails there, and any other number does no harm.

use std::ops::Range;

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::ByteBuf;

use crate::core::{Error, Result};

pub fn decode<T: Decodable>(mut reply: Bytes, version: i16) -> Result<T> {
    T::decode(&mut BoundedBuf { rest: reply.clone(), varint: (0, 0) }, version)
        .and_then(|_| T::decode(&mut reply, version))
        .map_err(Error::retry)
}

struct BoundedBuf {
    rest: Bytes,
    /// The value and the bits of a number that is being read in groups of seven.
    varint: (usize, u32),
}

impl Buf for BoundedBuf {
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.rest
    }

    fn advance(&mut self, bytes: usize) {
        self.rest.advance(bytes);
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        let number = self.rest.try_get_i32()?;
        Ok(number.min((self.rest.len() + 1).try_into().unwrap_or(i32::MAX)))
    }

    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        let (byte, (value, bits)) = (self.rest.try_get_u8()?, self.varint);
        let (requested, available) = (value | usize::from(byte & 0x7F) << bits, self.rest.len());
        if bits > 0 && requested > available + 1 || bits >= 28 {
            return Err(TryGetError { requested, available });
        }
        self.varint = if byte < 0x80 { (0, 0) } else { (requested, bits + 7) };
        Ok(byte)
    }
}

impl ByteBuf for BoundedBuf {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.rest.peek_bytes(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.rest.get_bytes(size)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataResponse;

    use super::*;

    #[test]
    fn a_list_that_claims_billions_of_entries_is_an_error() {
        let brokers = |reply: &[u8], version| {
            decode::<MetadataResponse>(reply.to_vec().into(), version).map(|it| it.brokers)
        };
        assert!(brokers(b"\x7f\xff\xff\xff\0\0\0\0", 0).is_err());
        assert!(brokers(b"\0\0\0\0\xff\xff\xff\xff\x0f\0", 12).is_err());
        let good = brokers(b"\0\0\0\x01\0\0\0\x07\0\x01k\0\0\x23\x84\0\0\0\0", 0);
        assert_eq!(good.unwrap()[0].port, 9092);
    }
}
