//! The relay in the scenarios of `crash-test`, and what it tells its operator in them.

use fault_tests::scenarios::Scenarios;

use crate::rig::RELAY;

fn pass(flags: &str, only: &[&str]) -> Scenarios {
    Scenarios::play(flags, &[RELAY], only).passed()
}

const IN_ORDER: &str = "--ordered --env RELAY_PARTITIONING=mirror";

#[test]
fn stops_and_outages_repeat_nothing_and_kills_lose_nothing() {
    let passed = pass(
        IN_ORDER,
        &[
            "clean-",
            "sigterm",
            "kill-",
            "kafka-",
            "booblik-",
            "batch",
            "backlog",
            "leaders",
            "connections",
        ],
    );
    passed.repeats_nothing(&[
        "clean-run",
        "clean-restart",
        "sigterm-under-load",
        "kafka-away",
        "booblik-away",
        "kafka-slow",
        "backlog",
    ]);
    assert!(passed.0["kill-unanswered"].repeats > 0);
}

/// Whether librdkafka has to open another connection for the waiting records is a matter of chance.
#[test]
fn librdkafkas_producer_finds_its_leaders_again_after_an_outage() {
    let outage = || pass("--env RELAY_PRODUCER=librdkafka --patience 30", &["kafka-away"]);
    std::thread::scope(|scope| (0..10).for_each(|_| _ = scope.spawn(outage)));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs ptrace")]
fn power_cuts_need_no_operator() {
    pass(IN_ORDER, &["power-cut"]);
}

#[test]
fn what_cannot_be_carried_halts_its_partition_alone_and_is_named_with_the_remedy() {
    let passed = pass(IN_ORDER, &["retention", "rewound", "over-", "state-"]);
    passed.says(
        "retention",
        &["halted partition=0", "offsets 336 to 435 (100 in all)", "retention", "--on-gap skip"],
    );
    passed.says(
        "over-kafka-limit",
        &["halted partition=0", "offsets 356 to 356", "1048560 bytes", "max.message.bytes"],
    );
    for name in ["rewound-log", "rewound-log-live"] {
        passed.says(
            name,
            &["halted partition=0", "was rewound", "before offset 436", "--on-rewind replay"],
        );
    }
    passed.repeats_nothing(&["retention", "over-kafka-limit", "over-fetch-size"]);
}

#[test]
fn a_policy_gets_past_it_and_counts_what_it_skips() {
    let policies = "--may-skip --env RELAY_ON_GAP=skip --env RELAY_ON_BAD_RECORD=skip --env RELAY_ON_REWIND=replay";
    let passed =
        pass(&format!("{IN_ORDER} {policies}"), &["retention", "rewound", "over-kafka-limit"]);
    passed.says("retention", &["skipped partition=0", "offsets 336 to 435"]);
    passed.says("retention", &["relayed=503 skipped=100"]);
    passed.says("over-kafka-limit", &["relayed=1091 skipped=1"]);
    passed.says("rewound-log", &["replaying", "partition=0"]);
    assert_eq!(passed.0["rewound-log-live"].arrived, 3 * 436 + 500 + 3);
}

#[test]
fn transactions_repeat_nothing() {
    pass("--exactly-once --env RELAY_STATE=kafka", &["kill-", "commit", "marker", "state-topic"]);
}

#[test]
fn toward_booblik_stops_and_rebalances_repeat_nothing_and_faults_lose_nothing() {
    let only = [
        "clean-restart",
        "sigterm",
        "kill-",
        "rebalance",
        "one-batch",
        "booblik-power-cut",
        "tombstone",
        "topic-made",
    ];
    let passed = pass("--direction kafka-to-booblik --ordered", &only);
    passed.repeats_nothing(&["clean-restart", "sigterm-under-load", "rebalance", "tombstone"]);
}
