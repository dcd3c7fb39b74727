//! Reads the routes file into tables of settings, and says where in it each mistake is.
//!
//! No message from here quotes a line or a value, since a setting of Kafka's client may be a secret.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::keys::{Keys, Values};
use crate::app::values::switch;
use crate::core::text::clean;
use crate::core::{Error, Result};

pub(super) const MAX_ROUTES: usize = 1000;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 100;
/// The keys that are no flag's name, or only that of the short flag `-X`.
const OWN_KEYS: [&str; 3] = ["routes", "paused", "x"];

/// The top level, or one route.
#[derive(Default)]
pub(super) struct Table {
    /// The file and the line of its heading.
    pub(super) place: String,
    pub(super) values: Values,
    /// As `-X` takes them.
    pub(super) client_flags: Vec<String>,
    pub(super) is_paused: Option<bool>,
}

#[derive(Default)]
pub(super) struct Tables {
    pub(super) top: Table,
    pub(super) routes: BTreeMap<String, Table>,
}

/// It blocks. Links are followed anew each time, so it sees Kubernetes swap a volume's contents.
pub(super) fn read(path: &Path) -> Result<String> {
    let (mut text, name) = (String::new(), path.display());
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    match read {
        Ok(bytes) if bytes as u64 <= MAX_FILE_BYTES => Ok(text),
        Ok(_) => Err(Error::usage(format!("{name} is larger than 1 MiB"))
            .remedy("use patterns, or several relays")),
        Err(error) => Err(Error::usage(format!("cannot read {name}: {error}"))
            .remedy("RELAY_CONFIG must name a TOML file in UTF-8")),
    }
}

pub(super) fn parse(path: &Path, text: &str, keys: &Keys) -> Result<Tables> {
    let reader = Reader { path, text, keys };
    let root = DeTable::parse(text).map_err(|error| {
        let place = reader.place(error.span().unwrap_or_default().start);
        Error::usage(format!("this is not TOML: {}", error.message())).context(place)
    })?;
    let mut tables = Tables::default();
    tables.top = reader.table(root.get_ref(), Some(&mut tables.routes))?;
    if tables.routes.is_empty() {
        return Err(Error::usage(format!("{} has no route", path.display()))
            .remedy("add a table [routes.NAME]"));
    }
    Ok(tables)
}

/// The top level's settings, as far as they can be read from a file with mistakes.
pub(super) fn salvage(path: &Path, text: &str, keys: &Keys) -> Table {
    let (reader, mut top) = (Reader { path, text, keys }, Table::default());
    for (key, value) in DeTable::parse_recoverable(text).0.get_ref() {
        reader.set(&mut top, &usual_spelling(key.get_ref()), value.get_ref()).ok();
    }
    top
}

fn usual_spelling(key: &str) -> String {
    key.to_lowercase().replace('_', "-")
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    keys: &'a Keys,
}

impl Reader<'_> {
    fn place(&self, offset: usize) -> String {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{} line {line}", self.path.display())
    }

    fn at<T: AsRef<str>>(&self, key: &Spanned<T>) -> impl Fn(Error) -> Error {
        move |error| {
            let name: String = key.get_ref().as_ref().chars().take(MAX_NAME_BYTES).collect();
            error.context(format!("{}: {}", self.place(key.span().start), name.escape_debug()))
        }
    }

    /// Only the top level is given a place for `routes`.
    fn table(
        &self,
        table: &DeTable,
        mut routes: Option<&mut BTreeMap<String, Table>>,
    ) -> Result<Table> {
        let (mut found, mut seen) = (Table::default(), Vec::new());
        for (written, value) in table {
            let (key, value, at) =
                (usual_spelling(written.get_ref()), value.get_ref(), self.at(written));
            match (&key[..], &mut routes, value) {
                _ if seen.contains(&key) => return Err(at(Error::usage("it is given twice"))),
                ("routes", Some(routes), DeValue::Table(each)) => **routes = self.routes(each)?,
                ("routes", ..) => {
                    return Err(at(Error::usage("write each route as [routes.NAME]")));
                }
                (key, None, DeValue::Table(_)) if key != "x" => {
                    return Err(at(Error::usage("a route has no tables")
                        .remedy("if this is a part of its name, put the whole name in quotes")));
                }
                (key, None, _) if self.keys.is_of_process(key) => {
                    return Err(at(Error::usage("it is for the whole process")
                        .remedy("move it above the first route")));
                }
                _ => self.set(&mut found, &key, value).map_err(at)?,
            }
            seen.push(key);
        }
        Ok(found)
    }

    fn routes(&self, each: &DeTable) -> Result<BTreeMap<String, Table>> {
        let route = |(count, (written, value)): (
            usize,
            (&Spanned<std::borrow::Cow<str>>, &Spanned<DeValue>),
        )| {
            let (name, at) = (written.get_ref(), self.at(written));
            let is_name = name.len() <= MAX_NAME_BYTES
                && name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            let table = match value.get_ref() {
                _ if count > MAX_ROUTES => {
                    Err(format!("a file has at most {MAX_ROUTES} routes; use several relays"))
                }
                DeValue::Table(table) if is_name => Ok(table),
                DeValue::Table(_) => Err(format!(
                    "a route's name is up to {MAX_NAME_BYTES} ASCII letters, digits, '.', '_' or '-', and starts with a letter or a digit"
                )),
                _ => Err("write each route as [routes.NAME]".to_owned()),
            };
            let table = self.table(table.map_err(Error::usage).map_err(at)?, None)?;
            Ok((name.to_string(), Table { place: self.place(written.span().start), ..table }))
        };
        (1..).zip(each).map(route).collect()
    }

    fn set(&self, table: &mut Table, key: &str, value: &DeValue) -> Result<()> {
        let known = || self.keys.names().chain(OWN_KEYS);
        if !known().any(|it| it == key) {
            let key: String =
                key.trim_start_matches("relay-").chars().take(MAX_NAME_BYTES).collect();
            let likeness = |other: &str| strsim::normalized_damerau_levenshtein(&key, other);
            let nearest =
                known().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
            return Err(
                Error::usage("there is no such key").remedy(format!("did you mean {nearest}?"))
            );
        }
        let text = match (key, value) {
            ("x", _) => return texts(value).map(|flags| table.client_flags = flags),
            ("paused", _) => return switch(&scalar(value)?).map(|it| table.is_paused = Some(it)),
            ("kafka-bootstrap", _) => texts(value)?.join(","),
            ("topics" | "exclude", _) => texts(value)?.join("|"),
            ("state-dir" | "kafka-properties", DeValue::String(path))
                if !clean(path).is_empty() =>
            {
                self.path.with_file_name(clean(path)).to_string_lossy().into_owned()
            }
            _ => scalar(value)?,
        };
        self.keys.check(key, &text)?;
        table.values.insert(key.to_owned(), text);
        Ok(())
    }
}

fn scalar(value: &DeValue) -> Result<String> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(switch) => Ok(switch.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        _ => Err(Error::usage("use text in quotes, a whole number, true or false")),
    }
}

/// One value, or a list of them.
fn texts(value: &DeValue) -> Result<Vec<String>> {
    match value {
        DeValue::Array(list) => list.iter().map(|it| scalar(it.get_ref())).collect(),
        DeValue::Table(_) => Err(Error::usage("use text in quotes, or a list of such texts")),
        _ => Ok(vec![scalar(value)?]),
    }
}
