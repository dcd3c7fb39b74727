//! Reads the values of flags and variables as people really write them.
//!
//! An env file saved on Windows leaves a carriage return, and `docker --env-file` keeps quotes.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::decide::trim;

const MAX_TEXT_BYTES: usize = 4096;

pub(super) fn clean(text: &str) -> &str {
    let text = trim(text);
    let unquoted =
        ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    unquoted.map_or(text, trim)
}

pub(super) fn text(raw: &str) -> Result<String, String> {
    match clean(raw) {
        "" => Err("it is empty".to_owned()),
        text if text.len() > MAX_TEXT_BYTES => {
            Err(format!("it is longer than {MAX_TEXT_BYTES} bytes"))
        }
        text if text.contains(char::is_control) => Err("it holds a control character".to_owned()),
        text => Ok(text.to_owned()),
    }
}

pub(super) fn path(raw: &str) -> Result<PathBuf, String> {
    std::path::absolute(text(raw)?).map_err(|error| error.to_string())
}

pub(super) fn topic(
    check: fn(&str) -> Result<(), &'static str>,
) -> impl Fn(&str) -> Result<String, &'static str> + Clone {
    move |raw| check(clean(raw)).map(|()| clean(raw).to_owned())
}

/// One of `words`, in any case and with `-` or `_`.
pub(super) fn word<T: Copy>(
    words: &'static [(&str, T)],
) -> impl Fn(&str) -> Result<T, String> + Clone {
    move |raw| {
        let given = clean(raw).to_lowercase().replace('_', "-");
        words.iter().find(|(word, _)| *word == given).map(|(_, value)| *value).ok_or_else(|| {
            format!("use {}", words.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(" or "))
        })
    }
}

pub(super) fn switch(raw: &str) -> Result<bool, &'static str> {
    match clean(raw).to_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err("use on or off"),
    }
}

pub(super) fn number<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: std::str::FromStr + std::fmt::Display + PartialOrd + Clone,
{
    move |raw| {
        let number = clean(raw).parse().ok().filter(|number| range.contains(number));
        number
            .ok_or_else(|| format!("use a whole number from {} to {}", range.start(), range.end()))
    }
}

pub(super) fn host(raw: &str) -> Result<String, String> {
    let text = text(raw)?;
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(&text);
    let is_name =
        !bare.is_empty() && bare.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if is_name || bare.parse::<Ipv6Addr>().is_ok() {
        return Ok(bare.to_owned());
    }
    Err("use a host name or an IP address, without a scheme or a port".to_owned())
}

/// A port, or the `tcp://host:port` that Kubernetes puts into `BOOBLIK_PORT` for a Service called booblik.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Port {
    pub(super) host: Option<String>,
    pub(super) number: u16,
}

pub(super) fn port(raw: &str) -> Result<Port, String> {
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
    /// As for Java, a listener's name before an address sets nothing. But one that asks for TLS must get it.
    pub(super) asks_for_tls: bool,
}

/// Kafka's brokers, as `host:port` with commas or spaces between them.
pub(super) fn brokers(raw: &str) -> Result<Bootstrap, String> {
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
            .map_err(|_| "use host:port, with commas between brokers".to_owned())
    };
    let brokers = text
        .split([',', ' '])
        .filter(|entry| !entry.is_empty())
        .map(broker)
        .collect::<Result<Vec<_>, _>>()?;
    if brokers.is_empty() {
        return Err("it names no broker".to_owned());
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
        let parse = word(&[("a-b", 1), ("c", 2)]);
        assert_eq!(parse("A_B\r"), Ok(1));
        assert_eq!(parse("x"), Err("use a-b or c".to_owned()));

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
