//! Reads the values of flags and variables as people really write them.
//!
//! An env file saved on Windows leaves a carriage return, and `docker --env-file` keeps quotes.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::ValueEnum;
use regex_lite::Regex;
use tracing::Level;

use crate::core::key_pointer::KeyPointer;
use crate::core::text::clean;
use crate::core::{Error, Result};

const MAX_TEXT_BYTES: usize = 4096;
/// With several routes, this stands for the name of each one's source topic.
pub(super) const TOPIC: &str = "{topic}";

pub(super) fn text(raw: &str) -> Result<String> {
    match clean(raw) {
        "" => Err(Error::usage("it is empty")),
        text if text.len() > MAX_TEXT_BYTES => {
            Err(Error::usage(format!("it is longer than {MAX_TEXT_BYTES} bytes")))
        }
        text if text.contains(char::is_control) => {
            Err(Error::usage("it holds a control character"))
        }
        text => Ok(text.to_owned()),
    }
}

pub(super) fn path(raw: &str) -> Result<PathBuf> {
    std::path::absolute(text(raw)?).map_err(Error::usage)
}

pub(super) fn pointer(raw: &str) -> Result<KeyPointer> {
    KeyPointer::parse(&text(raw)?)
}

pub(super) fn topic(check: fn(&str) -> Result<()>) -> impl Fn(&str) -> Result<String> + Clone {
    move |raw| check(&clean(raw).replace(TOPIC, "t")).map(|()| clean(raw).to_owned())
}

/// A regular expression that must match the whole of a topic's name.
#[derive(Clone, Debug)]
pub(super) struct Pattern {
    pub(super) text: String,
    pub(super) whole: Regex,
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

pub(super) fn pattern(raw: &str) -> Result<Pattern> {
    let text = text(raw)?;
    // It is read by itself first, so that no bracket of its own can close the group around it.
    let whole = Regex::new(&text).and_then(|_| Regex::new(&format!("^(?:{text})$")));
    let whole = whole
        .map_err(|error| Error::usage(error).remedy("use a regular expression, such as logs-.*"))?;
    Ok(Pattern { text, whole })
}

/// One of a setting's words, in any letter case and with `-` or `_`.
pub(super) fn word<T: ValueEnum>(raw: &str) -> Result<T> {
    T::from_str(&clean(raw).replace('_', "-"), true).map_err(|_| {
        let words = T::value_variants().iter().filter_map(T::to_possible_value);
        let words: Vec<_> = words.map(|word| word.get_name().to_owned()).collect();
        Error::usage(format!("use {}", words.join(" or ")))
    })
}

pub(super) fn level(raw: &str) -> Result<Level> {
    let level = clean(raw).parse().ok().filter(|&level| level <= Level::DEBUG);
    level.ok_or(Error::usage("use error or warn or info or debug"))
}

pub(super) fn switch(raw: &str) -> Result<bool> {
    match clean(raw).to_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err(Error::usage("use on or off")),
    }
}

pub(super) fn number<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T> + Clone
where
    T: std::str::FromStr + std::fmt::Display + PartialOrd + Clone,
{
    move |raw| {
        let number = clean(raw).parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            Error::usage(format!("use a whole number from {} to {}", range.start(), range.end()))
        })
    }
}

pub(super) fn host(raw: &str) -> Result<String> {
    let text = text(raw)?;
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(&text);
    let is_name =
        !bare.is_empty() && bare.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if is_name || bare.parse::<Ipv6Addr>().is_ok() {
        return Ok(bare.to_owned());
    }
    Err(Error::usage("use a host name or an IP address, without a scheme or a port"))
}

/// A port, or the `tcp://host:port` that Kubernetes puts into `BOOBLIK_PORT` for a Service called booblik.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Port {
    pub(super) host: Option<String>,
    pub(super) number: u16,
}

pub(super) fn port(raw: &str) -> Result<Port> {
    let given = clean(raw).to_lowercase();
    match given.strip_prefix("tcp://").and_then(|address| address.rsplit_once(':')) {
        Some((name, port)) => {
            Ok(Port { host: Some(host(name)?), number: number(1..=u16::MAX)(port)? })
        }
        None => Ok(Port { host: None, number: number(1..=u16::MAX)(&given)? }),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Bootstrap {
    /// As `host:port`, with commas between.
    pub(super) addresses: String,
    /// Whether an address starts with a scheme such as `SSL://`. As in Java, a scheme sets nothing, but
    /// the relay refuses to run without TLS if one asks for it.
    pub(super) asks_for_tls: bool,
}

/// Kafka's brokers, as `host:port` with commas or spaces between them.
pub(super) fn brokers(raw: &str) -> Result<Bootstrap> {
    let text = text(raw)?;
    let broker = |entry: &str| {
        let address = entry.split_once("://").map_or(entry, |(_, address)| address);
        let (name, port) = address
            .rsplit_once(':')
            .filter(|_| !address.ends_with(']'))
            .unwrap_or((address, "9092"));
        let valid = host(name).and(number(1..=u16::MAX)(port));
        valid
            .map(|port| format!("{name}:{port}"))
            .map_err(|_| Error::usage("use host:port, with commas between brokers"))
    };
    let brokers = text
        .split([',', ' '])
        .filter(|entry| !entry.is_empty())
        .map(broker)
        .collect::<Result<Vec<_>, _>>()?;
    if brokers.is_empty() {
        return Err(Error::usage("it names no broker"));
    }
    Ok(Bootstrap {
        addresses: brokers.join(","),
        asks_for_tls: text.to_lowercase().contains("ssl://"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_survive_editors_and_env_files() {
        for raw in ["orders", " orders\r", "\u{feff}orders\r\n", "\"orders\"\r", "' orders '"] {
            assert_eq!(text(raw).as_deref(), Ok("orders"), "{raw:?}");
        }
        assert!(
            text("two\nlines").is_err() && text(" ").is_err() && text(&"a".repeat(4097)).is_err()
        );
    }

    #[test]
    fn words_take_any_case_and_name_the_choices() {
        #[derive(Clone, Debug, PartialEq, ValueEnum)]
        enum Word {
            #[value(name = "a-b")]
            AB,
            C,
        }
        let parse = word::<Word>;
        assert_eq!(parse("A_B\r"), Ok(Word::AB));
        assert_eq!(parse("x"), Err(Error::usage("use a-b or c")));

        assert_eq!((level("Warn\r"), level("trace").ok()), (Ok(Level::WARN), None));
        assert_eq!((switch("Yes"), switch("OFF"), switch("2").ok()), (Ok(true), Ok(false), None));
    }

    #[test]
    fn a_kubernetes_service_link_is_a_port_and_a_typo_is_not() {
        assert_eq!(port("9093"), Ok(Port { host: None, number: 9093 }));
        assert_eq!(
            port("tcp://10.0.0.1:9092"),
            Ok(Port { host: Some("10.0.0.1".into()), number: 9092 })
        );
        assert_eq!(port("tcp://[::1]:1"), Ok(Port { host: Some("::1".into()), number: 1 }));
        for typo in ["909z", "0", "65536", "tcp://host", "tcp://:9092", "udp://host:1", "host:9092"]
        {
            assert!(port(typo).is_err(), "{typo}");
        }
        assert!(host("booblik:9092").is_err());
    }

    #[test]
    fn broker_lists_are_checked_and_normalised() {
        let found = brokers("SASL_PLAINTEXT://a:1, b ,[::1]:2,[::1],").unwrap();
        assert_eq!(
            (&*found.addresses, found.asks_for_tls),
            ("a:1,b:9092,[::1]:2,[::1]:9092", false)
        );
        assert!(brokers("SSL://a:1").unwrap().asks_for_tls);
        for bad in [",", "a:x", "a:1;b:2", "user:secret@a:1"] {
            assert!(brokers(bad).is_err(), "{bad}");
        }
    }
}
