//! One connection to a Kafka broker, with one request on its way at a time. After any error it must be dropped.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::{self, ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, StrBytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::decode::decode;
use super::tls;
use crate::adapters::kafka::ClientSettings;
use crate::adapters::tcp::Address;
use crate::ports::{Dial, Socket};

/// How long the broker may say nothing. It applies to each read, so a slow link still works.
const SILENCE: Duration = Duration::from_secs(15);
/// The largest reply that is accepted before a peer has shown that it is Kafka.
const MAX_GREETING_BYTES: usize = 4096;
/// What a fetch reply has beside its largest batch.
const FRAMING_BYTES: usize = 1 << 20;

/// A request that the relay makes, and the newest version of it that the relay speaks.
pub(crate) trait Call: Encodable + HeaderVersion {
    const KEY: i16;
    const NEWEST: i16;
    type Response: Decodable + HeaderVersion;
}

/// The crate pairs requests with their responses only if its broker's half is built too.
macro_rules! calls {
    ($($key:ident up to $newest:literal: $request:ident => $response:ident,)+) => {$(
        impl Call for messages::$request {
            const KEY: i16 = ApiKey::$key as i16;
            const NEWEST: i16 = $newest;
            type Response = messages::$response;
        }
    )+};
}
calls! {
    ApiVersions up to 0: ApiVersionsRequest => ApiVersionsResponse,
    SaslHandshake up to 1: SaslHandshakeRequest => SaslHandshakeResponse,
    SaslAuthenticate up to 1: SaslAuthenticateRequest => SaslAuthenticateResponse,
    Metadata up to 12: MetadataRequest => MetadataResponse,
    ListOffsets up to 5: ListOffsetsRequest => ListOffsetsResponse,
    Fetch up to 13: FetchRequest => FetchResponse,
    DescribeConfigs up to 2: DescribeConfigsRequest => DescribeConfigsResponse,
}

/// When several brokers fail, the relay reports the variant that comes last here, since it says most.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum WireError {
    #[error(
        "does not answer ({0}); check that Kafka runs at KAFKA_BOOTSTRAP, and security.protocol"
    )]
    Silent(String),
    #[error(
        "fails TLS ({0}); check the trusted authorities, the host's name and the client's certificate"
    )]
    Tls(String),
    #[error("refuses the login ({0}); check the user, the password and sasl.mechanism")]
    Login(String),
    #[error("sends a reply of {0} bytes, which is more than receive.message.max.bytes")]
    Oversized(usize),
}

impl From<std::io::Error> for WireError {
    fn from(error: std::io::Error) -> Self {
        // Under TLS 1.3 a refused certificate shows only after the handshake.
        let is_tls = error
            .get_ref()
            .is_some_and(<dyn std::error::Error + Send + Sync>::is::<openssl::ssl::Error>);
        if is_tls { Self::Tls(error.to_string()) } else { Self::Silent(error.to_string()) }
    }
}

fn garbled(error: impl fmt::Display) -> WireError {
    WireError::Silent(format!("the exchange is not in Kafka's protocol: {error}"))
}

pub(crate) struct Connection {
    stream: Box<dyn Socket>,
    client_id: StrBytes,
    /// The newest version of each request that the broker takes.
    versions: BTreeMap<i16, i16>,
    max_reply_bytes: usize,
    correlation_id: i32,
    /// When the login expires. The relay then opens a new connection, which is simpler than logging in again.
    pub(super) expires: Option<Instant>,
}

impl Connection {
    pub(super) async fn open(
        address: &Address,
        client: &ClientSettings,
    ) -> Result<Self, WireError> {
        let connect = async {
            let stream = address.dial().await?;
            Ok::<Box<dyn Socket>, WireError>(if client.protocol().ends_with("ssl") {
                Box::new(tls::secure(stream, &address.host, client).await?)
            } else {
                Box::new(stream)
            })
        };
        let mut this = Self {
            stream: patiently(connect).await?,
            client_id: client.value("client.id").unwrap_or("booblik-relay").to_owned().into(),
            versions: BTreeMap::new(),
            max_reply_bytes: MAX_GREETING_BYTES,
            correlation_id: 0,
            expires: None,
        };
        let greeting =
            this.call(&ApiVersionsRequest::default(), 0).await.map_err(|error| match error {
                WireError::Oversized(_) => garbled("its greeting is too long"),
                error => error,
            })?;
        this.versions = greeting.api_keys.iter().map(|it| (it.api_key, it.max_version)).collect();
        this.max_reply_bytes = client.max_batch_bytes() + FRAMING_BYTES;
        Ok(this)
    }

    /// The newest version that both sides speak.
    pub(super) fn version<R: Call>(&self) -> i16 {
        self.versions.get(&R::KEY).map_or(0, |&newest| newest.min(R::NEWEST))
    }

    pub(super) async fn call<R: Call>(
        &mut self,
        request: &R,
        version: i16,
    ) -> Result<R::Response, WireError> {
        decode(self.exchange(request, version).await?, version).map_err(garbled)
    }

    async fn exchange<R: Call>(&mut self, request: &R, version: i16) -> Result<Bytes, WireError> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = vec![0; 4];
        header.encode(&mut frame, R::header_version(version)).map_err(garbled)?;
        request.encode(&mut frame, version).map_err(garbled)?;
        let length = u32::try_from(frame.len() - 4).map_err(garbled)?;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        patiently(self.stream.write_all(&frame)).await?;

        let length = patiently(self.stream.read_u32()).await? as usize;
        if length > self.max_reply_bytes {
            return Err(WireError::Oversized(length));
        }
        let mut reply = Vec::with_capacity(length);
        while reply.len() < length {
            let mut rest = (&mut self.stream).take((length - reply.len()) as u64);
            if patiently(rest.read_buf(&mut reply)).await? == 0 {
                return Err(WireError::Silent("it closed the connection".to_owned()));
            }
        }
        let mut reply = Bytes::from(reply);
        let header = ResponseHeader::decode(&mut reply, R::Response::header_version(version));
        let is_ours = header.map_err(garbled)?.correlation_id == self.correlation_id;
        is_ours.then_some(reply).ok_or_else(|| garbled("it answers another request"))
    }
}

async fn patiently<T, E: Into<WireError>>(
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, WireError> {
    let silent = |_| WireError::Silent("it was silent for 15 s".to_owned());
    timeout(SILENCE, step).await.map_err(silent)?.map_err(Into::into)
}
