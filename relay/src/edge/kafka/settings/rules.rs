//! Which settings reach Kafka's client. Only listed ones do, so no alias can undo a guarantee and
//! no misspelt security setting goes unnoticed. In each list, a name with `*` is a prefix.

const PASSED: &str = "security.protocol ssl.* sasl.* enable.ssl.certificate.verification compression.* linger.ms
    client.id client.rack client.dns.lookup socket.* reconnect.backoff.* retry.backoff.* metadata.* topic.metadata.*
    connections.max.idle.ms request.timeout.ms broker.address.* api.version.* allow.auto.create.topics
    session.timeout.ms heartbeat.interval.ms max.poll.interval.ms fetch.* max.partition.fetch.bytes queued.*
    receive.message.max.bytes batch.num.messages transaction.timeout.ms";

const IGNORED: &str = "key.* value.* schema.registry.* basic.auth.* bearer.auth.* metric* auto.commit.interval.ms
    buffer.memory max.block.ms max.poll.records default.api.timeout.ms send.buffer.bytes receive.buffer.bytes
    fetch.max.wait.ms socket.connection.setup.timeout.max.ms metadata.max.idle.ms compression.gzip.* compression.lz4.*
    compression.zstd.* ssl.enabled.protocols ssl.protocol ssl.provider ssl.keymanager.* ssl.trustmanager.*
    ssl.truststore.password ssl.client.auth sasl.kerberos.* sasl.login.refresh.*";

/// Names, the values that the relay uses anyway, and why it takes no other.
const GUARDED: &[(&str, &str, &str)] = &[
    (
        "acks request.required.acks",
        "all -1",
        "a record that not all in-sync replicas have can be lost after its checkpoint",
    ),
    (
        "enable.idempotence enable.gapless.guarantee",
        "true",
        "retries would repeat and reorder records",
    ),
    (
        "message.timeout.ms delivery.timeout.ms",
        "0",
        "giving up on a record lets later ones overtake it, so the relay waits",
    ),
    (
        "retries message.send.max.retries",
        "2147483647",
        "giving up on a record lets later ones overtake it, so the relay waits",
    ),
    (
        "max.in.flight max.in.flight.requests.per.connection queuing.strategy partitioner*",
        "",
        "the relay chooses it to keep records in order",
    ),
    (
        "batch.size message.max.bytes max.request.size queue.buffering.*",
        "",
        "the relay sizes batches itself, to tell a large record from a large batch; use RELAY_WINDOW_BYTES and linger.ms",
    ),
    ("delivery.report.only.error", "false", "only a report shows that a record has arrived"),
    (
        "transactional.id",
        "",
        "the relay names its own under RELAY_STATE=kafka, and otherwise commits no transaction",
    ),
    (
        "enable.auto.commit auto.commit.enable enable.auto.offset.store",
        "false",
        "offsets would be committed before booblik has their records",
    ),
    (
        "auto.offset.reset",
        "error none",
        "it would pass over a gap in silence; use RELAY_START and RELAY_ON_GAP",
    ),
    ("isolation.level", "read_committed", "aborted records would be relayed"),
    ("check.crcs", "true", "damaged records would be relayed"),
    ("group.protocol", "classic", "the relay drains all its partitions at each rebalance"),
    (
        "partition.assignment.strategy group.instance.id",
        "",
        "the relay drains all its partitions at each rebalance",
    ),
];

pub(super) enum Verdict {
    Pass,
    Ignore,
    /// The relay does this anyway.
    AsItIs,
}

fn is_in(list: &str, name: &str) -> bool {
    let fits =
        |word: &str| word.strip_suffix('*').map_or(word == name, |prefix| name.starts_with(prefix));
    list.split_whitespace().any(fits)
}

pub(super) fn judge(name: &str, value: &str) -> Result<Verdict, String> {
    // A broken continuation line makes a name of part of a password or a key.
    let is_name = name.len() < 80
        && (name.contains('.') || name == "debug")
        && name.chars().all(|c| c.is_ascii_lowercase() || c == '.' || c == '_' || c == '4');
    let bare = name.strip_prefix("topic.").unwrap_or(name);
    if let Some((_, usual, reason)) = GUARDED.iter().find(|(names, ..)| is_in(names, bare)) {
        let refusal = format!("{name} is refused, because {reason}; remove it");
        return is_in(usual, &value.to_lowercase()).then_some(Verdict::AsItIs).ok_or(refusal);
    }
    if !is_name || value.is_empty() && !is_in(PASSED, name) && !is_in(IGNORED, name) {
        return Err("this is no setting's name; in a file, a line that goes on must end with a backslash and nothing after it".to_owned());
    }
    let refuse = |why: &str| Err(format!("{name} {why}"));
    match name {
        "ssl.enabled.protocols" if !value.contains("TLSv1.2") => {
            refuse("cannot rule out TLS 1.2 here; do that on the brokers, and remove it")
        }
        // A store's content shows its type.
        "ssl.truststore.type" | "ssl.keystore.type" => Ok(Verdict::AsItIs),
        _ if is_in(IGNORED, name) => Ok(Verdict::Ignore),
        _ if is_in(PASSED, name) => Ok(Verdict::Pass),
        _ => refuse("is not a setting that the relay takes; correct its spelling, or remove it"),
    }
}
