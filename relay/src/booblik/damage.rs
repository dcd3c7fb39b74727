//! Finds where booblik's records can be read again after a damaged size.
//!
//! booblik finds a record by adding up the sizes since an entry of its index. So from a damaged size to
//! the next entry it answers with nothing or with garbage, or it closes the connection.

use super::client::{Client, ClientError, Lookup};
use super::frames::HEADER_BYTES;
use crate::ports::Dial;

/// The index has an entry for every 4 KiB, which hold fewer records than this.
const INDEX_RECORDS: u64 = 512;
/// One bad answer can be spurious.
const TRIES: u32 = 2;

/// The first offset from `from` on that has a good record, or else where the search has ended.
pub async fn first_readable(
    dial: &impl Dial,
    topic: &str,
    partition: u32,
    from: u64,
) -> Result<u64, ClientError> {
    // A closed connection is blamed on the log only if that connection has just worked.
    let connect = async || {
        let mut client = Client::connect(dial, topic).await?;
        let end = client.describe().await?.get(&partition).map_or(0, |log| log.end);
        Ok::<_, ClientError>((client, end))
    };
    let (mut client, end) = connect().await?;
    let end = end.clamp(from, from + INDEX_RECORDS);
    for offset in from..end {
        for _ in 0..TRIES {
            match client.look_up(partition, offset, HEADER_BYTES).await {
                Ok(Lookup::Batch(_)) => return Ok(offset),
                Ok(_) => {}
                Err(ClientError::Closed) => client = connect().await?.0,
                Err(error) => return Err(error),
            }
        }
    }
    Ok(end)
}
