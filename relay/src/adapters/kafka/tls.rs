//! TLS to a broker, from the same settings and the same OpenSSL as librdkafka's.

use std::path::Path;
use std::pin::Pin;

use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::ssl::{
    Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslMode, SslVerifyMode,
};
use openssl::x509::X509;
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::X509VerifyFlags;
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

use super::ClientSettings;
use super::settings::read_file;
use crate::kafka::connection::WireError;

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

pub(super) async fn secure(
    stream: TcpStream,
    host: &str,
    client: &ClientSettings,
) -> Result<SslStream<TcpStream>, WireError> {
    // No certificate has the dot that can end a full name.
    let host = host.trim_end_matches('.');
    let start = || -> Fallible<_> {
        let mut ssl = Ssl::new(&*context(client)?)?;
        let address = host.parse().ok();
        if address.is_none() {
            ssl.set_hostname(host)?;
        }
        match address {
            _ if !client.verifies_host() => {}
            Some(address) => ssl.param_mut().set_ip(address)?,
            None => ssl.param_mut().set_host(host)?,
        }
        Ok(SslStream::new(ssl, stream)?)
    };
    let mut stream = start().map_err(|error| WireError::Tls(error.to_string()))?;
    let handshake = Pin::new(&mut stream).connect().await;
    handshake.map_err(|error| {
        WireError::Tls(format!("{error}; certificate: {}", stream.ssl().verify_result()))
    })?;
    Ok(stream)
}

/// The files are read for each connection, as each new client of librdkafka reads them.
fn context(client: &ClientSettings) -> Fallible<SslContext> {
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    // Otherwise a large request on a slow link would show no progress, and be taken for silence.
    context.set_mode(SslMode::ENABLE_PARTIAL_WRITE | SslMode::ACCEPT_MOVING_WRITE_BUFFER);
    context.set_verify(if client.verifies_certificate() {
        SslVerifyMode::PEER
    } else {
        SslVerifyMode::NONE
    });
    trust(&mut context, client)?;
    identify(&mut context, client)?;
    client.value("ssl.cipher.suites").map(|it| context.set_cipher_list(it)).transpose()?;
    client.value("ssl.curves.list").map(|it| context.set_groups_list(it)).transpose()?;
    client.value("ssl.sigalgs.list").map(|it| context.set_sigalgs_list(it)).transpose()?;
    Ok(context.build())
}

fn trust(context: &mut SslContextBuilder, client: &ClientSettings) -> Fallible<()> {
    for authority in client
        .value("ssl.ca.pem")
        .map(|it| X509::stack_from_pem(it.as_bytes()))
        .transpose()?
        .into_iter()
        .flatten()
    {
        context.cert_store_mut().add_cert(authority)?;
    }
    let locations = match client.value("ssl.ca.location") {
        Some("probe") => {
            let found = openssl_probe::probe();
            found.cert_file.into_iter().chain(found.cert_dir).collect()
        }
        location => Vec::from_iter(location.map(Into::into)),
    };
    for location in locations.iter().map(|it| it as &Path) {
        let (file, dir) =
            if location.is_dir() { (None, Some(location)) } else { (Some(location), None) };
        context.load_verify_locations(file, dir)?;
    }
    if let Some(path) = client.value("ssl.crl.location") {
        let store = context.cert_store_mut();
        store.add_lookup(X509Lookup::file())?.load_crl_file(path, SslFiletype::PEM)?;
        store.set_flags(X509VerifyFlags::CRL_CHECK)?;
    }
    Ok(())
}

fn identify(context: &mut SslContextBuilder, client: &ClientSettings) -> Fallible<()> {
    let pem = |name: &str| match client.value(&format!("ssl.{name}.pem")) {
        Some(text) => Some(Ok(text.as_bytes().to_vec())),
        None => client.value(&format!("ssl.{name}.location")).map(|path| read_file(path.as_ref())),
    };
    let password = |name| client.value(name).unwrap_or_default();
    let (mut chain, mut key) = (Vec::new(), None);
    if let Some(path) = client.value("ssl.keystore.location") {
        let store = Pkcs12::from_der(&read_file(path.as_ref())?)?
            .parse2(password("ssl.keystore.password"))?;
        chain.extend(store.cert.into_iter().chain(store.ca.into_iter().flatten()));
        key = store.pkey;
    } else if let Some((certificates, private)) = pem("certificate").zip(pem("key")) {
        chain = X509::stack_from_pem(&certificates?)?;
        key = Some(PKey::private_key_from_pem_passphrase(
            &private?,
            password("ssl.key.password").as_bytes(),
        )?);
    }
    let mut chain = chain.into_iter();
    if let Some((own, key)) = chain.next().zip(key) {
        context.set_certificate(&own)?;
        context.set_private_key(&key)?;
    }
    Ok(chain.try_for_each(|certificate| context.add_extra_chain_cert(certificate))?)
}
