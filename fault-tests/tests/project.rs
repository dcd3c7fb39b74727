//! What the project says about itself must stay true: its import order, and its settings reference.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use booblik_relay::app::command_line;
use clap::{Arg, Command};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.with_extension("rs")] };
    let paths = entries.map(|entry| entry.unwrap().path());
    let is_source = |path: &PathBuf| path.is_dir() || path.extension().is_some_and(|it| it == "rs");
    paths.filter(is_source).flat_map(|path| rust_files(&path)).collect()
}

/// Each place where a crate's module names one that its `lib.rs` lists later.
fn imports_from_below(package: &str) -> Vec<String> {
    let source = root().join(package).join("src");
    let lib = fs::read_to_string(source.join("lib.rs")).unwrap();
    let order: Vec<_> =
        lib.lines().filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';')).collect();
    assert!(order.len() >= 10, "{order:?}");
    let mut found = Vec::new();
    for (index, module) in order.iter().enumerate() {
        for file in rust_files(&source.join(module)) {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            // The last two spellings would hide a module's name from this test.
            let mut forbidden: Vec<_> =
                order[index + 1..].iter().map(|later| format!("crate::{later}")).collect();
            forbidden.extend(["crate::{".to_owned(), "super::super".to_owned()]);
            let broken = code.filter(|line| forbidden.iter().any(|it| line.contains(it)));
            found.extend(broken.map(|line| format!("{}: {line}", file.display())));
        }
    }
    found
}

#[test]
fn each_module_imports_only_from_those_above_it() {
    assert_eq!([imports_from_below("relay"), imports_from_below("sim")].concat(), [""; 0]);
}

/// The files of the same folder that this one imports.
fn siblings_used(file: &Path) -> Vec<PathBuf> {
    let text = fs::read_to_string(file).unwrap();
    let imports = text.split("\nuse super::").skip(1).filter_map(|rest| rest.split(';').next());
    let words = imports.flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let siblings = words.map(|word| file.with_file_name(format!("{word}.rs")));
    siblings.filter(|it| it.exists() && !file.ends_with("mod.rs")).collect()
}

#[test]
fn no_files_of_one_folder_import_each_other_in_a_cycle() {
    let files = ["relay/src", "sim/src"].into_iter().flat_map(|it| rust_files(&root().join(it)));
    let mut left: BTreeMap<_, _> = files.map(|file| (file.clone(), siblings_used(&file))).collect();
    // Taking away each file that imports none of those left leaves only what leads into a cycle.
    while let Some(leaf) = left.keys().find(|it| !left[*it].iter().any(|to| left.contains_key(to)))
    {
        left.remove(&leaf.clone());
    }
    assert_eq!(left, BTreeMap::new());
}

fn help(argument: &Arg) -> String {
    let mut text = argument.get_help().unwrap().to_string();
    if let [default] = argument.get_default_values()
        && argument.get_action().takes_values()
    {
        write!(text, " [default: {}]", default.display()).unwrap();
    }
    text
}

fn spelling(argument: &Arg) -> String {
    let flag = argument.get_long().map(|long| format!("--{long}"));
    let value = argument.get_value_names().filter(|_| argument.get_action().takes_values());
    let value = value.map_or(argument.get_id().as_str().to_uppercase(), |it| it[0].to_string());
    match flag.or(argument.get_short().map(|short| format!("-{short}"))) {
        Some(flag) if argument.get_action().takes_values() => format!("{flag} {value}"),
        flag => flag.unwrap_or(value),
    }
}

fn command_rows(page: &mut String, path: &str, command: &Command) {
    for command in command.get_subcommands() {
        let path = format!("{path} {}", command.get_name());
        let own = command.get_arguments().filter(|it| it.get_id() != "X");
        let options: Vec<_> = own
            .map(|it| match it.get_help() {
                Some(_) => format!("`{}`: {}", spelling(it), help(it)),
                None => format!("`{}`", spelling(it)),
            })
            .collect();
        if !command.has_subcommands() {
            let (about, options) = (command.get_about().unwrap(), options.join("<br>"));
            writeln!(page, "| `{}` | {about} | {options} |", path.trim()).unwrap();
        }
        command_rows(page, &path, command);
    }
}

fn settings_page() -> String {
    let (program, _) = command_line::definition();
    let mut page = "# Settings

This page lists every command and setting of `booblik-relay`. [Configuration](configuration.md) explains how they work together.

<!-- Made from the command line's definitions. Edit those, and run: UPDATE_DOCS=1 cargo test --test project -->

## Commands

| command | what it does | its own options |
| --- | --- | --- |
"
    .to_owned();
    command_rows(&mut page, "", &program);
    for heading in
        ["Settings", "booblik-to-kafka only", "kafka-to-booblik only", "The whole process"]
    {
        let title =
            if heading == "Settings" { "both directions" } else { heading }.replace("The", "the");
        writeln!(page, "\n## For {title}\n\n| variable | flag | meaning |\n| --- | --- | --- |")
            .unwrap();
        for it in program.get_arguments().filter(|it| it.get_help_heading() == Some(heading)) {
            let spelled = spelling(it);
            let (flag, variable) = match it.get_env() {
                Some(_) => spelled.split_once(' ').unwrap(),
                None => (&spelled[..], "KAFKA_X_*"),
            };
            writeln!(page, "| `{variable}` | `{flag}` | {} |", help(it)).unwrap();
        }
    }
    for argument in program.get_arguments() {
        assert!(page.contains(&help(argument)), "{} is under no known heading", argument.get_id());
    }
    page
}

#[test]
fn the_settings_reference_is_current() {
    let (path, page) = (root().join("docs/settings.md"), settings_page());
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    let is_current = fs::read_to_string(path).unwrap() == page;
    assert!(is_current, "run `UPDATE_DOCS=1 cargo test --test project`");
}
