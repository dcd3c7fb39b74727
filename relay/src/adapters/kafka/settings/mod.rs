//! The operator's own settings for Kafka's client, in Java's words or in librdkafka's.
//!
//! Whatever Kafka's own tools take should start the relay. So a setting is refused only where going on
//! without it would be less secure than it asks, and all such settings are reported together.
//! No message from here has a value in it, since any value may be a secret.

mod java;
mod rules;
mod stores;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;

use rdkafka::ClientConfig;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::KafkaError;

pub(super) use self::java::read_file;
use self::rules::Verdict;
use crate::core::text::clean;
use crate::core::{Error, Result};

const MAX_LINGER_MS: f64 = 100.0;
const VARIABLE_PREFIX: &str = "KAFKA_X_";

/// librdkafka's default for `receive.message.max.bytes`.
const MAX_BATCH_BYTES: i32 = 100_000_000;
/// A request must have room for the state topic's records.
const MIN_REQUEST_BYTES: usize = 4096;

type Values = BTreeMap<String, String>;

/// It does not implement `Debug`, because its values may be secrets.
#[derive(Clone, Default)]
pub struct ClientSettings {
    values: Values,
    pub bootstrap: Option<String>,
    pub group: Option<String>,
    /// Names that mean something only to Java's client or to other tools.
    pub ignored: Vec<String>,
    /// One for each setting that is overridden, unknown or unusable.
    pub warnings: Vec<String>,
    pub(super) batch_bytes: Option<usize>,
    pub max_request_bytes: Option<usize>,
}

/// The warnings are left out, since they change with a line's number.
impl PartialEq for ClientSettings {
    fn eq(&self, other: &Self) -> bool {
        let Self {
            values,
            bootstrap,
            group,
            batch_bytes,
            max_request_bytes,
            ignored: _,
            warnings: _,
        } = self;
        (values, bootstrap, group, batch_bytes, max_request_bytes)
            == (
                &other.values,
                &other.bootstrap,
                &other.group,
                &other.batch_bytes,
                &other.max_request_bytes,
            )
    }
}

impl ClientSettings {
    /// Later sources win: the file, then variables, then `-X`.
    pub fn read(
        file: Option<&Path>,
        variables: impl Iterator<Item = (String, String)>,
        flags: &[String],
    ) -> Result<Self> {
        // Before any client does it: this leaves out OpenSSL's exit handler, which would free what
        // librdkafka's threads still use, and turn a clean exit into a crash.
        openssl::init();
        let mut given = Vec::new();
        if let Some(path) = file {
            let lines = java::read_properties(path)?.into_iter();
            given.extend(lines.map(|(line, name, value)| {
                (format!("{} line {line}", path.display()), name, value)
            }));
        }
        for (variable, value) in variables.filter(|(_, value)| !clean(value).is_empty()) {
            if let Some(name) = variable.strip_prefix(VARIABLE_PREFIX) {
                given.push((variable.clone(), name.replace('_', "."), clean(&value).to_owned()));
            }
        }
        for flag in flags {
            let (name, value) = flag.split_once('=').ok_or(Error::usage("-X takes NAME=VALUE"))?;
            given.push(("-X".to_owned(), name.to_owned(), value.to_owned()));
        }

        let (mut settings, mut refusals) = (Self::default(), Vec::new());
        for (place, name, value) in given {
            let name = name.trim().to_lowercase();
            match settings.set(rules::usual_name(&name), value.trim()) {
                Verdict::Ignore => settings.ignored.push(name),
                Verdict::Warn(warning) => settings.warnings.push(format!("{place}: {warning}")),
                Verdict::Refuse(refusal) => refusals.push(format!("{place}: {refusal}")),
                Verdict::Pass | Verdict::AlreadyApplies => {}
            }
        }
        refusals.extend(settings.settle_security());
        if refusals.is_empty() {
            refusals.extend(settings.try_client().err().map(|error| error.to_string()));
        }
        if refusals.is_empty() { Ok(settings) } else { Err(Error::usage(refusals.join("\n"))) }
    }

    fn set(&mut self, name: &str, value: &str) -> Verdict {
        let unusable = || {
            Verdict::Warn(format!("{name} has a value that the relay cannot use, and is ignored"))
        };
        let bytes = value.parse().ok();
        let value = match name {
            "bootstrap.servers" => return keep(&mut self.bootstrap, value.to_owned()),
            "group.id" => return keep(&mut self.group, value.to_owned()),
            "batch.size" => {
                return bytes
                    .map_or_else(unusable, |it: usize| keep(&mut self.batch_bytes, it.max(1)));
            }
            "max.request.size" => {
                let bytes = bytes.filter(|&bytes| bytes >= MIN_REQUEST_BYTES);
                return bytes
                    .map_or_else(unusable, |bytes| keep(&mut self.max_request_bytes, bytes));
            }
            "sasl.jaas.config" if value.is_empty() => return Verdict::Ignore,
            "sasl.jaas.config" => {
                let login = java::credentials(value).map(|login| self.values.extend(login));
                return login
                    .map_or_else(|error| Verdict::Refuse(error.to_string()), |()| Verdict::Pass);
            }
            "linger.ms" if value.parse().is_ok_and(|ms: f64| ms > MAX_LINGER_MS) => {
                self.values.insert(name.to_owned(), MAX_LINGER_MS.to_string());
                return Verdict::Warn(format!(
                    "{name} is lowered to {MAX_LINGER_MS}, because the relay would take a longer wait for a slow Kafka, and send ever less"
                ));
            }
            "sasl.mechanism" => value.to_uppercase(),
            "security.protocol" | "compression.type" => value.to_lowercase(),
            "ssl.endpoint.identification.algorithm" if value.is_empty() => "none".to_owned(),
            "ssl.cipher.suites" => match cipher_suites(value) {
                Ok(suites) => suites,
                Err(refusal) => return Verdict::Refuse(refusal.to_string()),
            },
            // Java's -1 is librdkafka's 0: no limit, or the system's default.
            "connections.max.idle.ms"
            | "socket.send.buffer.bytes"
            | "socket.receive.buffer.bytes"
                if value == "-1" =>
            {
                "0".to_owned()
            }
            _ => value.to_owned(),
        };
        match rules::judge(name, &value) {
            // As in Java, an empty value unsets a setting. But it must not silently turn off a security
            // protocol.
            Verdict::Pass if value.is_empty() && name != "security.protocol" => {
                self.values.remove(name);
                Verdict::Ignore
            }
            Verdict::Pass
                if !rules::is_about_security(name)
                    && ClientConfig::new().set(name, &value).create_native_config().is_err() =>
            {
                unusable()
            }
            Verdict::Pass => {
                self.values.insert(name.to_owned(), value);
                Verdict::Pass
            }
            verdict => verdict,
        }
    }

    pub(super) fn value(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub(super) fn number(&self, name: &str, default: i32) -> i32 {
        self.get(name).parse().unwrap_or(default)
    }

    /// The largest batch that the relay reads, packed or unpacked.
    pub(super) fn max_batch_bytes(&self) -> usize {
        self.number("receive.message.max.bytes", MAX_BATCH_BYTES).unsigned_abs() as usize
    }

    pub fn compresses(&self) -> bool {
        !["", "none"].contains(&self.get("compression.type"))
    }

    /// For a switch that is on by default.
    pub(super) fn is_on(&self, name: &str) -> bool {
        !["false", "f", "0"].contains(&self.get(name).to_lowercase().as_str())
    }

    pub(super) fn verifies_certificate(&self) -> bool {
        self.is_on("enable.ssl.certificate.verification")
    }

    /// The names of the given settings that only librdkafka's producer has, if there are any.
    pub fn needs_librdkafka(&self) -> Option<String> {
        let given = self.values.iter().filter(|(name, value)| rules::needs_librdkafka(name, value));
        let names: Vec<_> = given.map(|(name, _)| name.as_str()).collect();
        (!names.is_empty()).then(|| names.join(", "))
    }

    pub(super) fn verifies_host(&self) -> bool {
        !self.get("ssl.endpoint.identification.algorithm").eq_ignore_ascii_case("none")
    }

    fn get(&self, name: &str) -> &str {
        self.values.get(name).map_or("", String::as_str)
    }

    pub fn protocol(&self) -> &str {
        self.values.get("security.protocol").map_or("plaintext", String::as_str)
    }

    /// What the relay does otherwise than the settings say, and where they weaken the protection that
    /// they ask for.
    pub fn warnings(&self) -> impl Iterator<Item = &str> {
        let weakness = if !self.verifies_certificate() || !self.verifies_host() {
            Some(
                "Kafka's certificate or its host name is not verified, so another server could pose as it",
            )
        } else {
            (self.protocol() == "sasl_plaintext" && self.get("sasl.mechanism") == "PLAIN")
                .then_some("the password travels unencrypted; use SASL_SSL or SCRAM")
        };
        self.warnings.iter().map(String::as_str).chain(weakness)
    }

    /// Returns every reason why the relay would be less secure than the settings ask.
    fn settle_security(&mut self) -> Vec<String> {
        let has = |values: &Values, prefix| values.keys().any(|name| name.starts_with(prefix));
        let mut refusals = Vec::new();
        if !self.values.contains_key("security.protocol")
            && (has(&self.values, "sasl.") || has(&self.values, "ssl."))
        {
            refusals.push("TLS or SASL settings have no effect without security.protocol; set it to SSL, SASL_SSL, SASL_PLAINTEXT or PLAINTEXT".to_owned());
        } else if self.protocol().ends_with("plaintext") {
            self.ignored.extend(self.values.keys().filter(|name| name.contains("ssl.")).cloned());
            self.values.retain(|name, _| !name.contains("ssl."));
        }
        refusals.extend(stores::translate(&mut self.values));
        if self.protocol().starts_with("sasl") {
            if !["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"].contains(&self.get("sasl.mechanism")) {
                refusals.push("set sasl.mechanism to PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512; the relay has no other".to_owned());
            } else if self.get("sasl.username").is_empty() || self.get("sasl.password").is_empty() {
                refusals.push(
                    "SASL needs sasl.username and sasl.password, or a sasl.jaas.config with both"
                        .to_owned(),
                );
            }
        }
        // The built-in OpenSSL does not know where this system keeps its authorities.
        if self.protocol().ends_with("ssl") && !has(&self.values, "ssl.ca.") {
            self.values.insert("ssl.ca.location".to_owned(), "probe".to_owned());
        }
        refusals
    }

    fn try_client(&self) -> Result<()> {
        if self.values.is_empty() {
            return Ok(());
        }
        // A client without brokers reads the certificates and keys, and connects to nothing.
        match self.apply(&mut ClientConfig::new()).create::<BaseConsumer>() {
            Ok(_) => Ok(()),
            Err(KafkaError::ClientConfig(_, reason, name, value)) => {
                let reason = reason.replace(&format!("\"{value}\""), "given");
                let reason =
                    if reason.contains(&value) { "its value is not valid" } else { &reason };
                Err(Error::usage(format!("Kafka's client refuses {name}: {reason}")))
            }
            Err(KafkaError::ClientCreation(reason)) => {
                Err(Error::usage(format!("Kafka's client cannot start: {reason}"))
                    .remedy("check the certificates, the key and its password"))
            }
            Err(_) => Err(Error::usage("a setting of Kafka's client holds a NUL")),
        }
    }

    /// Call it last: the operator's tuning wins over the relay's.
    pub(super) fn apply<'a>(&self, config: &'a mut ClientConfig) -> &'a mut ClientConfig {
        // librdkafka fetches nothing, and would refuse some mixes of these.
        let is_for_reading =
            |name: &str| name.contains("fetch.") || name == "receive.message.max.bytes";
        config.extend(self.values.clone().into_iter().filter(|(name, _)| !is_for_reading(name)));
        // It also wants at least a session's time between polls, though the member is polled all the time. More
        // than its default would do harm: it waits that long for the answer to a join, even on a dead connection.
        let between_polls = self.number("session.timeout.ms", 0).max(300_000);
        config.set("max.poll.interval.ms", between_polls.to_string())
    }
}

fn keep<T>(setting: &mut Option<T>, value: T) -> Verdict {
    *setting = Some(value);
    Verdict::Pass
}

/// Java has the standard's names for cipher suites, and OpenSSL its own. Its list leaves out those of TLS 1.3.
fn cipher_suites(value: &str) -> Result<String> {
    if !value.starts_with("TLS_") {
        return Ok(value.to_owned());
    }
    let older = value
        .split(',')
        .map(str::trim)
        .filter(|name| name.contains("_WITH_") && !name.contains('\0'));
    let names: Vec<_> =
        older.map(openssl::ssl::cipher_name).filter(|name| *name != "(NONE)").collect();
    if names.is_empty() {
        return Err(Error::usage("ssl.cipher.suites cannot rule out TLS 1.2 here")
            .remedy("do that on the brokers, and remove it"));
    }
    Ok(names.join(":"))
}
