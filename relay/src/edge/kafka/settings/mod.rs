//! The operator's own settings for Kafka's client, in Java's words or in librdkafka's.
//!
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

use self::rules::Verdict;
use crate::edge::values::clean;

const VARIABLE_PREFIX: &str = "KAFKA_X_";

type Values = BTreeMap<String, String>;

/// It has no `Debug` on purpose.
#[derive(Clone, Default)]
pub struct ClientSettings {
    values: Values,
    pub bootstrap: Option<String>,
    pub group: Option<String>,
    /// Names that mean something only to Java's client or to other tools.
    pub ignored: Vec<String>,
}

impl ClientSettings {
    /// Later sources win: the file, then variables, then `-X`.
    pub fn read(
        file: Option<&Path>,
        variables: impl Iterator<Item = (String, String)>,
        flags: &[String],
    ) -> Result<Self, String> {
        // Before any client does it: this leaves out OpenSSL's exit handler, which would free what
        // librdkafka's threads still use, and turn a clean exit into a crash.
        openssl_sys::init();
        let mut settings = Self::default();
        if let Some(path) = file {
            for (line, name, value) in java::read_properties(path)? {
                settings
                    .set(&name, &value)
                    .map_err(|error| format!("{} line {line}: {error}", path.display()))?;
            }
        }
        for (variable, value) in variables.filter(|(_, value)| !clean(value).is_empty()) {
            if let Some(name) = variable.strip_prefix(VARIABLE_PREFIX) {
                settings
                    .set(&name.replace('_', "."), clean(&value))
                    .map_err(|error| format!("{variable}: {error}"))?;
            }
        }
        for flag in flags {
            let (name, value) = flag.split_once('=').ok_or("-X takes NAME=VALUE")?;
            settings.set(name, value).map_err(|error| format!("-X: {error}"))?;
        }
        stores::translate(&mut settings.values)?;
        settings.validate().map(|()| settings)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let (name, value) = (name.trim().to_lowercase(), value.trim());
        match name.as_str() {
            "bootstrap.servers" | "metadata.broker.list" => self.bootstrap = Some(value.to_owned()),
            "group.id" => self.group = Some(value.to_owned()),
            "sasl.jaas.config" => self.values.extend(java::credentials(value)?),
            "sasl.mechanism" | "sasl.mechanisms" => {
                self.admit("sasl.mechanism", value.to_uppercase())?
            }
            "security.protocol" => self.admit(&name, value.to_lowercase())?,
            "compression.type" | "compression.codec" => {
                self.admit("compression.type", value.to_lowercase())?
            }
            "ssl.endpoint.identification.algorithm" if value.is_empty() => {
                self.admit(&name, "none".to_owned())?
            }
            _ => self.admit(&name, value.to_owned())?,
        }
        Ok(())
    }

    fn admit(&mut self, name: &str, value: String) -> Result<(), String> {
        match rules::judge(name, &value)? {
            Verdict::Pass => drop(self.values.insert(name.to_owned(), value)),
            Verdict::Ignore => self.ignored.push(name.to_owned()),
            Verdict::AsItIs => {}
        }
        Ok(())
    }

    fn get(&self, name: &str) -> &str {
        self.values.get(name).map_or("", String::as_str)
    }

    pub fn protocol(&self) -> &str {
        self.values.get("security.protocol").map_or("plaintext", String::as_str)
    }

    /// If they weaken the protection that they ask for.
    pub fn warning(&self) -> Option<&'static str> {
        let is_off = |name, words: &[&str]| words.contains(&self.get(name).to_lowercase().as_str());
        if is_off("enable.ssl.certificate.verification", &["false", "f", "0"])
            || is_off("ssl.endpoint.identification.algorithm", &["none"])
        {
            Some(
                "Kafka's certificate or its host name is not verified, so another server could pose as it",
            )
        } else {
            (self.protocol() == "sasl_plaintext" && self.get("sasl.mechanism") == "PLAIN")
                .then_some("the password travels unencrypted; use SASL_SSL or SCRAM")
        }
    }

    fn validate(&mut self) -> Result<(), String> {
        let has = |prefix| self.values.keys().any(|name| name.starts_with(prefix));
        if !self.values.contains_key("security.protocol") && (has("sasl.") || has("ssl.")) {
            return Err("TLS or SASL settings have no effect without security.protocol; set it to SSL, SASL_SSL, SASL_PLAINTEXT or PLAINTEXT".to_owned());
        }
        if self.protocol().starts_with("sasl") {
            if !["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"].contains(&self.get("sasl.mechanism")) {
                return Err("set sasl.mechanism to PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512; the relay has no other".to_owned());
            }
            if self.get("sasl.username").is_empty() || self.get("sasl.password").is_empty() {
                return Err(
                    "SASL needs sasl.username and sasl.password, or a sasl.jaas.config with both"
                        .to_owned(),
                );
            }
        }
        // The built-in OpenSSL does not know where this system keeps its authorities.
        if self.protocol().ends_with("ssl") && !has("ssl.ca.") {
            self.values.insert("ssl.ca.location".to_owned(), "probe".to_owned());
        }
        if self.values.is_empty() {
            return Ok(());
        }
        // A client without brokers reads the certificates and keys, and connects to nothing.
        match self.apply(&mut ClientConfig::new()).create::<BaseConsumer>() {
            Ok(_) => Ok(()),
            Err(KafkaError::ClientConfig(_, reason, name, value)) => {
                let reason = reason.replace(&format!("\"{value}\""), "given");
                Err(format!(
                    "Kafka's client refuses {name}: {}",
                    if reason.contains(&value) { "its value is not valid" } else { &reason }
                ))
            }
            Err(KafkaError::ClientCreation(reason)) => Err(format!(
                "Kafka's client cannot start: {reason}; check the certificates, the key and its password"
            )),
            Err(_) => Err("a setting of Kafka's client holds a NUL".to_owned()),
        }
    }

    /// Call it last: the operator's tuning wins over the relay's.
    pub(super) fn apply<'a>(&self, config: &'a mut ClientConfig) -> &'a mut ClientConfig {
        config.extend(self.values.clone());
        config
    }
}
