//! The routes file: which setting wins, and what is said about each mistake.

use std::fs;

use fault_tests::{assert_says, output};

use crate::rig::Rig;

const A: &str = "[routes.a]\nbooblik-topic = 'in'\nkafka-topic = 'out'\n";

#[test]
fn a_mistake_is_named_with_its_line_and_no_value_is_shown() {
    let rig = Rig::new();
    let back = "[routes.b]\ndirection = 'kafka-to-booblik'\n";
    for (routes, expected) in [
        (format!("{A}on-gpa = 'skip'"), &["relay.toml line 8: on-gpa", "did you mean on-gap?"][..]),
        (format!("{A}RELAY_ON_GAP = 'skip'"), &["did you mean on-gap?"]),
        ("[route.a]".to_owned(), &["line 5: route", "did you mean routes?"]),
        (format!("{A}on-gap = 'secret'"), &["line 8: on-gap: use halt or skip"]),
        (format!("{A}on-gap = 'skip'\nOn_Gap = 'halt'"), &["given twice"]),
        (format!("{A}X = sasl.password=secret"), &["line 8: this is not TOML"]),
        (format!("{A}window-bytes = 1.5"), &["line 8: window-bytes", "whole number"]),
        (format!("{A}http-port = 1"), &["line 8: http-port", "above the first route"]),
        (format!("{A}topics = 'in'"), &["line 5: route a", "takes the place of booblik-topic"]),
        (
            "[routes.a]\nbooblik-topic = 'in'".to_owned(),
            &["line 5: route a: kafka-topic is required"],
        ),
        ("[routes.a]\ntopics = 'a)|(b'".to_owned(), &["line 6: topics", "regular expression"]),
        (
            "[routes.a]\ntopics = '.*'\nstart = 'latest'".to_owned(),
            &["would lose the first records"],
        ),
        (
            "kafka-topic = 'out'\n[routes.a]\ntopics = '.*'".to_owned(),
            &["all its topics would go to out"],
        ),
        ("[routes.'a/b']".to_owned(), &["line 5: a/b", "a route's name"]),
        (String::new(), &["has no route"]),
        (format!("{A}#{}", "x".repeat(1 << 20)), &["larger than 1 MiB"]),
        (
            (0..1001).map(|at| format!("[routes.r{at}]")).collect::<Vec<_>>().join("\n"),
            &["at most 1000 routes"],
        ),
        (
            format!("{A}[routes.b]\nbooblik-topic = 'in'\nkafka-topic = 'x'"),
            &["line 8: route b", "with route a", "own state-dir"],
        ),
        (format!("{A}[routes.b]\ntopics = 'i.*'\nstate = 'kafka'"), &["route b", "own state-dir"]),
        (
            format!(
                "state = 'kafka'\nstate-topic = 's'\n{A}[routes.b]\nbooblik-topic = 'x'\nkafka-topic = 'y'"
            ),
            &["own state-topic"],
        ),
        (
            format!(
                "{back}topics = 'o.*'\n[routes.c]\ndirection = 'kafka-to-booblik'\ntopics = '.*'"
            ),
            &["own kafka-group"],
        ),
        (
            format!(
                "{A}{back}kafka-topic = 'out'\nbooblik-topic = 'in'\nbooblik-host = 'localhost'"
            ),
            &["route b: route a", "loop"],
        ),
        (format!("[routes.a]\ntopics = ['x', 'y']\n{back}topics = ['y', 'z']"), &["back into y"]),
        (
            format!("state = 'kafka'\n{A}[routes.b]\nbooblik-topic = 'in'\nkafka-topic = 'x'"),
            &["own state-dir"],
        ),
        (format!("[routes.a]\ntopics = '.*'\n{back}topics = '.*'"), &["loop"]),
    ] {
        rig.write_routes(&routes);
        let said = output(&mut rig.with_routes(""), 2);
        assert_says(&said, expected);
        assert!(!said.contains("secret"), "{said}");
    }
}

#[test]
fn a_routes_own_key_wins_and_then_flags_variables_and_the_top_level() {
    let rig = Rig::new();
    for (own, flags, variable, expected) in [
        ("kafka-topic = 'own'", "--kafka-topic flag", "variable", "own"),
        ("", "--kafka-topic flag", "variable", "flag"),
        ("", "", "variable", "variable"),
        ("", "", "", "top.in"),
    ] {
        rig.write_routes(&format!(
            "kafka-topic = 'top.{{topic}}'\n[routes.a]\nbooblik-topic = 'in'\n{own}"
        ));
        rig.kafka.create_topic(expected, 1, 1).unwrap();
        let said =
            output(rig.with_routes(&format!("check {flags}")).env("KAFKA_TOPIC", variable), 0);
        assert_says(&said, &["ok    kafka", &format!("has {expected},")]);
    }
}

#[test]
fn a_file_from_windows_with_other_spellings_means_the_same() {
    let rig = Rig::new();
    rig.write_routes(A);
    let expected = output(&mut rig.with_routes("check"), 0);
    let text = fs::read_to_string(rig.file("relay.toml"))
        .unwrap()
        .replace("kafka-topic = 'out'", "Kafka_Topic=\" out \"");
    fs::write(rig.file("relay.toml"), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(output(&mut rig.with_routes("check"), 0), expected);
}
