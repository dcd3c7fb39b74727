//! Finds a Kafka key inside a record that is JSON, by a JSON Pointer (RFC 6901).

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Error, Result};

/// The names and indexes that lead to the key. There is at least one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPointer(Vec<String>);

impl KeyPointer {
    pub fn parse(text: &str) -> Result<Self> {
        let is_escaped = |text: &&str| text.split('~').skip(1).all(|it| it.starts_with(['0', '1']));
        let tokens = text.strip_prefix('/').filter(is_escaped).ok_or(Error::usage(
            "use a JSON Pointer such as /customer/id, with ~0 for a ~ and ~1 for a / in a name",
        ))?;
        Ok(Self(tokens.split('/').map(|it| it.replace("~1", "/").replace("~0", "~")).collect()))
    }

    /// A string is the key without its quotes and escapes, and a number is the key as it is written.
    /// Anything else is no key, and a record that is not wholly JSON has none.
    pub fn key<'a>(&self, record: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let mut json = str::from_utf8(record).ok()?;
        for token in &self.0 {
            let mut reader = serde_json::Deserializer::from_str(json);
            json = reader.deserialize_any(Child(token)).ok()??.get();
            reader.end().ok()?;
        }
        match json.as_bytes() {
            number @ [b'-' | b'0'..=b'9', ..] => Some(number.into()),
            _ => unquote(json),
        }
    }
}

fn unquote(json: &str) -> Option<Cow<'_, [u8]>> {
    match json.as_bytes() {
        [b'"', text @ .., b'"'] if !text.contains(&b'\\') => Some(text.into()),
        _ => Some(serde_json::from_str::<String>(json).ok()?.into_bytes().into()),
    }
}

/// Picks one member of an object or one element of an array, and builds none of the others.
struct Child<'a>(&'a str);

impl<'de> Visitor<'de> for Child<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    /// Of two members with one name the last counts, as it does for most readers of JSON.
    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some((name, value)) = members.next_entry::<&RawValue, _>()? {
            if unquote(name.get()).as_deref() == Some(self.0.as_bytes()) {
                found = Some(value);
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Self::Value, A::Error> {
        let (mut found, mut index) = (None, 0_u32);
        while let Some(element) = elements.next_element()? {
            if itoa::Buffer::new().format(index) == self.0 {
                found = Some(element);
            }
            index += 1;
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_string_or_a_number_at_the_pointer_is_a_key() {
        for (pointer, record, expected) in [
            ("/a/b", r#" {"b": 0, "a": {"b" : "x y"}} "#, Some("x y")),
            ("/a", r#"{"\u0061": "\"\u00e9\n"}"#, Some("\"é\n")),
            ("/a", r#"{"a": ""}"#, Some("")),
            ("/a", r#"{"a": 1.50E+999 }"#, Some("1.50E+999")),
            ("/a", r#"{"a": -123456789012345678901234}"#, Some("-123456789012345678901234")),
            ("/a", r#"{"a": 1, "a": 2}"#, Some("2")),
            ("/a~1b/~01/", r#"{"a/b": {"~1": {"": 7}}}"#, Some("7")),
            ("/1", "[5, 6]", Some("6")),
            ("/01", "[5, 6]", None),
            ("/a", r#"{"a": null}"#, None),
            ("/a", r#"{"a": true}"#, None),
            ("/a", r#"{"a": [1]}"#, None),
            ("/a", r#"{"A": 1}"#, None),
            ("/a", r#"{"a": "\ud800"}"#, None),
            ("/a/b", r#"{"a": 1}"#, None),
            ("/a", r#"{"a": 1"#, None),
            ("/a", r#"{"a": 1} x"#, None),
        ] {
            let key = KeyPointer::parse(pointer).unwrap().key(record.as_bytes());
            assert_eq!(key.as_deref(), expected.map(str::as_bytes), "{pointer} in {record}");
        }
    }

    #[test]
    fn deep_nesting_beside_the_key_does_not_overflow_the_stack() {
        let record = format!("[{}{}, 1]", "[".repeat(200_000), "]".repeat(200_000));
        assert_eq!(*KeyPointer::parse("/1").unwrap().key(record.as_bytes()).unwrap(), *b"1");
    }

    #[test]
    fn a_path_in_another_syntax_is_refused() {
        for text in ["", "id", "$.id", "/a~", "/a~2"] {
            assert!(KeyPointer::parse(text).is_err(), "{text}");
        }
    }
}
