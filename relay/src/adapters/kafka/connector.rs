//! Opens real connections to Kafka's brokers: TCP, then TLS and a login if the settings ask for them.

use futures_util::future::LocalBoxFuture;

use super::{ClientSettings, sasl, tls};
use crate::core::address::Address;
use crate::kafka::connection::{Connection, Connector, WireError, patiently};
use crate::ports::{Dial, Socket};

/// What a fetch reply has beside its largest batch.
const FRAMING_BYTES: usize = 1 << 20;

impl Connector for ClientSettings {
    fn connect<'a>(
        &'a self,
        address: &'a Address,
    ) -> LocalBoxFuture<'a, Result<Connection, WireError>> {
        let open = async {
            let stream = address.dial().await?;
            Ok::<Box<dyn Socket>, WireError>(if self.protocol().ends_with("ssl") {
                Box::new(tls::secure(stream, &address.host, self).await?)
            } else {
                Box::new(stream)
            })
        };
        Box::pin(async move {
            let client_id = self.value("client.id").unwrap_or("booblik-relay");
            let (stream, max_reply_bytes) =
                (patiently(open).await?, self.max_batch_bytes() + FRAMING_BYTES);
            let mut connection = Connection::greet(stream, client_id, max_reply_bytes).await?;
            if self.protocol().starts_with("sasl") {
                sasl::log_in(&mut connection, self).await?;
            }
            Ok(connection)
        })
    }
}
