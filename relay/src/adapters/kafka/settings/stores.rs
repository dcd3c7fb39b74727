//! Java's trust and key stores, as librdkafka takes them. A file's content shows its kind.

use super::Values;
use super::java::read_file;
use crate::core::{Error, Result};

const JKS_MAGIC: [u8; 4] = [0xFE, 0xED, 0xFE, 0xED];

/// Returns what is wrong with each store that cannot be used.
pub(super) fn translate(values: &mut Values) -> Vec<String> {
    [texts, trust_store, key_store]
        .iter()
        .filter_map(|step| Some(step(values).err()?.to_string()))
        .collect()
}

fn texts(values: &mut Values) -> Result<()> {
    for (java, ours) in [
        ("ssl.truststore.certificates", "ssl.ca.pem"),
        ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
        ("ssl.keystore.key", "ssl.key.pem"),
    ] {
        if let Some(text) = values.remove(java).or_else(|| values.remove(ours)) {
            let text = pem(&text).ok_or(Error::usage(format!(
                "{java} is not PEM text, from -----BEGIN to -----END"
            )))?;
            rename(values, java, ours, &text)?;
        }
    }
    Ok(())
}

fn trust_store(values: &mut Values) -> Result<()> {
    if let Some(path) = values.remove("ssl.truststore.location") {
        if !is_pem(&read("ssl.truststore.location", &path)?) {
            return Err(Error::usage("ssl.truststore.location must be a PEM file")
                .remedy(format!("make one with `keytool -list -rfc -keystore {path} > ca.pem`")));
        }
        rename(values, "ssl.truststore.location", "ssl.ca.location", &path)?;
    }
    Ok(())
}

fn key_store(values: &mut Values) -> Result<()> {
    if let Some(path) = values.get("ssl.keystore.location").cloned() {
        let bytes = read("ssl.keystore.location", &path)?;
        if bytes.starts_with(&JKS_MAGIC) {
            return Err(Error::usage("ssl.keystore.location must be PEM or PKCS12, not JKS").remedy(format!(
                "convert it with `keytool -importkeystore -srckeystore {path} -destkeystore client.p12 -deststoretype PKCS12`"
            )));
        }
        if is_pem(&bytes) {
            values.retain(|name, _| !name.starts_with("ssl.keystore."));
            for name in ["ssl.certificate.location", "ssl.key.location"] {
                rename(values, "ssl.keystore.location", name, &path)?;
            }
        }
    }
    Ok(())
}

fn rename(values: &mut Values, java: &str, ours: &str, value: &str) -> Result<()> {
    let other = values.insert(ours.to_owned(), value.to_owned()).filter(|other| other != value);
    other.map_or(Ok(()), |_| {
        Err(Error::usage(format!("{java} and {ours} mean the same")).remedy("keep one of them"))
    })
}

fn read(name: &str, path: &str) -> Result<Vec<u8>> {
    read_file(path.as_ref()).map_err(|error| {
        Error::usage(format!("cannot read the file that {name} names: {error}"))
            .remedy("check the path, and write it without quotes")
    })
}

fn is_pem(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).contains("-----BEGIN ")
}

/// Gives PEM text back the line ends that continuation lines and variables take from it.
fn pem(text: &str) -> Option<String> {
    let (text, mut lines) = (text.replace("\\n", " "), Vec::new());
    for block in text.split("-----BEGIN ").skip(1) {
        let (label, rest) = block.split_once("-----")?;
        let body: Vec<_> =
            rest.split_once("-----END ")?.0.split_whitespace().flat_map(str::chars).collect();
        lines.push(format!("-----BEGIN {label}-----\n"));
        lines.extend(
            body.chunks(64).map(|line| line.iter().chain(['\n'].iter()).collect::<String>()),
        );
        lines.push(format!("-----END {label}-----\n"));
    }
    Some(lines.concat()).filter(|text| !text.is_empty())
}
