//! Java's ways of writing settings: the properties file, and the JAAS line in it.

use std::io::Read;
use std::path::Path;

use java_properties::{LineContent, PropertiesIter};

use crate::core::{Error, Result};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A file's first MiB and one byte more.
pub(crate) fn read_file(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// Each setting's line, name and value.
pub(super) fn read_properties(path: &Path) -> Result<Vec<(usize, String, String)>> {
    let cannot = |reason: String| {
        Error::usage(format!("cannot read KAFKA_PROPERTIES {}: {reason}", path.display()))
    };
    let bytes = read_file(path).map_err(|error| cannot(error.to_string()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(cannot("it is larger than 1 MiB".to_owned()));
    }
    // The parser takes a byte order mark's word for the encoding, and otherwise Latin-1, as Java does.
    let bytes = str::from_utf8(&bytes).map_or(bytes.clone(), |text| {
        format!("\u{feff}{}", text.trim_start_matches('\u{feff}')).into()
    });
    let mut settings = Vec::new();
    for line in PropertiesIter::new(&bytes[..]) {
        let line = line.map_err(|error| {
            cannot(format!(
                "line {} has a bad \\u escape; write a backslash as two",
                error.line_number().unwrap_or(0)
            ))
        })?;
        if let (number, LineContent::KVPair(name, value)) =
            (line.line_number(), line.consume_content())
        {
            settings.push((number, name, value));
        }
    }
    Ok(settings)
}

/// The user and the password of a `sasl.jaas.config`, under librdkafka's names.
pub(super) fn credentials(jaas: &str) -> Result<[(String, String); 2]> {
    let words = words(jaas);
    let module = words.first().map_or("", String::as_str);
    if !module.ends_with("PlainLoginModule") && !module.ends_with("ScramLoginModule") {
        return Err(Error::usage(
            "sasl.jaas.config must name PlainLoginModule or ScramLoginModule; the relay has no other",
        ));
    }
    let option = |name: &str| {
        let found =
            words.get(2..)?.chunks(3).find(|it| it.len() == 3 && it[0] == name && it[1] == "=")?;
        Some((format!("sasl.{name}"), found[2].clone()))
    };
    let both = option("username").zip(option("password"));
    both.map(Into::into).ok_or_else(|| {
        Error::usage("write sasl.jaas.config as MODULE required username=\"NAME\" password=\"SECRET\"; a line that goes on must end with a backslash and nothing after it")
    })
}

/// Words, quoted strings and equals signs. A string that is not closed is left out.
fn words(text: &str) -> Vec<String> {
    let (mut words, mut rest) = (Vec::new(), text.chars().peekable());
    while let Some(first) = rest.next() {
        let mut word = String::new();
        match first {
            '"' | '\'' => loop {
                match rest.next() {
                    None => return words,
                    Some('\\') => word.extend(rest.next()),
                    Some(c) if c == first => break,
                    Some(c) => word.push(c),
                }
            },
            '=' => word.push(first),
            _ if first == ';' || first.is_whitespace() => continue,
            _ => {
                word.push(first);
                word.extend(std::iter::from_fn(|| {
                    rest.next_if(|c| !"=;".contains(*c) && !c.is_whitespace())
                }));
            }
        }
        words.push(word);
    }
    words
}
