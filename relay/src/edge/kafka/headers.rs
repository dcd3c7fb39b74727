//! A record's headers, to and from rdkafka's types.

use rdkafka::message::{self, Headers, OwnedHeaders};

use super::errors::if_utf8;
use crate::decide::envelope::Header;

pub(super) fn write<'a>(headers: impl Iterator<Item = Header<'a>>) -> Option<OwnedHeaders> {
    let insert = |all: Option<OwnedHeaders>, (key, value)| {
        Some(all.unwrap_or_default().insert(message::Header { key, value }))
    };
    headers.fold(None, insert)
}

/// `None` if a name is not UTF-8. Brokers let such a name through.
pub(super) fn read(headers: &impl Headers) -> Option<Vec<Header<'_>>> {
    if_utf8(|| headers.iter().map(|header| (header.key, header.value)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a name as rdkafka does.
    struct Named(&'static [u8]);

    impl Headers for Named {
        fn count(&self) -> usize {
            1
        }

        fn try_get(&self, _: usize) -> Option<message::Header<'_, &[u8]>> {
            Some(message::Header { key: str::from_utf8(self.0).unwrap(), value: None })
        }
    }

    #[test]
    fn a_name_that_is_not_text_is_survived() {
        assert_eq!((read(&Named(b"\xFF")), read(&Named(b"a"))), (None, Some(vec![("a", None)])));
    }
}
