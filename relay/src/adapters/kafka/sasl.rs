//! Logs in with PLAIN or SCRAM (RFC 5802).
//!
//! Kafka uses names and passwords byte for byte. SASL libraries normalise them first, as the RFC asks,
//! and would be refused where librdkafka is let in. So the exchange is built here, on OpenSSL's functions.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use openssl::error::ErrorStack;
use openssl::hash::{MessageDigest, hash};
use openssl::pkey::PKey;
use openssl::sign::Signer;
use tokio::time::Instant;

use super::ClientSettings;
use crate::kafka::connection::{Connection, WireError};

/// Kafka's own range. A server that asks for more could keep the relay busy.
const ITERATIONS: std::ops::RangeInclusive<usize> = 4096..=16_384;

pub(super) async fn log_in(
    connection: &mut Connection,
    client: &ClientSettings,
) -> Result<(), WireError> {
    let [mechanism, user, password] = ["sasl.mechanism", "sasl.username", "sasl.password"]
        .map(|it| client.value(it).unwrap_or_default());
    let handshake = SaslHandshakeRequest::default().with_mechanism(mechanism.to_owned().into());
    let offer = connection.call(&handshake, 1).await?;
    if offer.error_code != 0 {
        let offered: Vec<_> = offer.mechanisms.iter().map(ToString::to_string).collect();
        return Err(WireError::Login(format!("the listener offers the mechanisms {offered:?}")));
    }
    let digest = match mechanism {
        "SCRAM-SHA-256" => MessageDigest::sha256(),
        "SCRAM-SHA-512" => MessageDigest::sha512(),
        _ => return step(connection, format!("\0{user}\0{password}")).await.map(drop),
    };
    let refused = |error: ErrorStack| WireError::Login(error.to_string());
    let mut nonce = [0; 24];
    openssl::rand::rand_bytes(&mut nonce).map_err(refused)?;
    let nonce = BASE64_STANDARD.encode(nonce);
    let first = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
    let challenge = step(connection, format!("n,,{first}")).await?;

    let field = |name| challenge.split(',').find_map(|it| it.strip_prefix(name));
    let parse = || {
        let iterations = field("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;
        Some((
            field("r=").filter(|it| it.starts_with(&nonce))?,
            BASE64_STANDARD.decode(field("s=")?).ok()?,
            iterations,
        ))
    };
    let (nonce, salt, iterations) =
        parse().ok_or(WireError::Login("its challenge is not valid".to_owned()))?;
    let last = format!("c=biws,r={nonce}");
    let transcript = format!("{first},{challenge},{last}");
    let (proof, signature) =
        prove(digest, password, &salt, iterations, &transcript).map_err(refused)?;
    let answer = step(connection, format!("{last},p={proof}")).await?;
    if answer.split(',').next() != Some(&format!("v={signature}")) {
        return Err(WireError::Login("the server does not know the password".to_owned()));
    }
    Ok(())
}

/// The client's proof, and the signature that the server must answer with.
fn prove(
    digest: MessageDigest,
    password: &str,
    salt: &[u8],
    iterations: usize,
    transcript: &str,
) -> Result<(String, String), ErrorStack> {
    let hmac = |key: &[u8], text: &str| {
        Signer::new(digest, &*PKey::hmac(key)?)?.sign_oneshot_to_vec(text.as_bytes())
    };
    let mut salted = vec![0; digest.size()];
    openssl::pkcs5::pbkdf2_hmac(password.as_bytes(), salt, iterations, digest, &mut salted)?;
    let key = hmac(&salted, "Client Key")?;
    let mask = hmac(&hash(digest, &key)?, transcript)?;
    let proof: Vec<_> = key.iter().zip(mask).map(|(a, b)| a ^ b).collect();
    Ok((
        BASE64_STANDARD.encode(proof),
        BASE64_STANDARD.encode(hmac(&hmac(&salted, "Server Key")?, transcript)?),
    ))
}

async fn step(connection: &mut Connection, message: String) -> Result<String, WireError> {
    let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
    let answer = connection.call(&request, connection.version::<SaslAuthenticateRequest>()).await?;
    if answer.error_code != 0 {
        return Err(WireError::Login(answer.error_message.unwrap_or_default().to_string()));
    }
    let lifetime_ms =
        u32::try_from(answer.session_lifetime_ms.min(u32::MAX.into())).ok().filter(|&ms| ms > 0);
    connection.expires =
        lifetime_ms.map(|ms| Instant::now() + Duration::from_millis(ms.into()) / 2);
    Ok(String::from_utf8_lossy(&answer.auth_bytes).into_owned())
}
