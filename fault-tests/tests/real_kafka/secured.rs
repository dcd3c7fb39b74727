//! TLS, logins and ACLs. The certificates are made afresh by the `openssl` command.

use std::fs;
use std::process::Command;
use std::time::Duration;

use booblik_relay::app::command_line;
use booblik_relay::ports::{Adapters, Membership};
use booblik_sim::brokers::booblik::{Broker, DEFAULT_SEGMENT_BYTES, Server};
use booblik_sim::real::cluster::{Cluster, Extra, Shape, free_port};
use booblik_sim::real::read_back::read_topic;
use fault_tests::{Relay, assert_says, output, payloads, topics, until};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::runtime::Builder;
use tokio::time::timeout;

use crate::shipped;

/// Every password contains this text, and no output may contain it.
const SECRET: &str = "s3cret";
const CERTIFICATES: &str = "
new() { name=$1; shift; openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=$name -keyout $name.key -out $name.crt \"$@\"; }
new ca && new stranger &&
for name in broker relay; do
  new $name -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1 || exit
done &&
openssl pkcs8 -topk8 -in relay.key -passout pass:s3cret-key -out relay.locked && cat relay.locked relay.crt >relay.pem &&
openssl pkcs12 -export -in relay.crt -inkey relay.key -passout pass:s3cret-store -out relay.p12";

struct Secured {
    kafka: Cluster,
    dir: TempDir,
    broker: Broker,
    server: Server,
    sasl: String,
    mutual: String,
}

impl Secured {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        output(Command::new("sh").args(["-c", CERTIFICATES]).current_dir(&dir), 0);
        let pem =
            |name: &str| fs::read_to_string(dir.path().join(name)).unwrap().replace('\n', " ");
        let [sasl, mutual] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port().unwrap()));
        let login = |mechanism: &str, module: &str, users: &str| {
            format!(
                "listener.name.login.{mechanism}.sasl.jaas.config=org.apache.kafka.common.security.{module}LoginModule required {users};"
            )
        };
        let properties = [
            "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\nsuper.users=User:ANONYMOUS",
            "ssl.keystore.type=PEM\nssl.truststore.type=PEM\nssl.principal.mapping.rules=RULE:^CN=(.*)$/$1/",
            "listener.name.mutual.ssl.client.auth=required\nsasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            &format!(
                "ssl.keystore.key={}\nssl.keystore.certificate.chain={}",
                pem("broker.key"),
                pem("broker.crt")
            ),
            &format!("ssl.truststore.certificates={}", pem("ca.crt")),
            &login("plain", "plain.Plain", &format!("user_relay=\"{SECRET}\"")),
            &login("scram-sha-256", "scram.Scram", ""),
            &login("scram-sha-512", "scram.Scram", ""),
        ];
        let extra = Extra {
            listeners: format!(",LOGIN://{sasl},MUTUAL://{mutual}"),
            protocols: ",LOGIN:SASL_SSL,MUTUAL:SSL".to_owned(),
            properties: properties.join("\n"),
            format: [256, 512]
                .map(|bits| format!("--add-scram SCRAM-SHA-{bits}=[name=relay,password={SECRET}]"))
                .join(" "),
        };
        let kafka = Cluster::start(Shape { brokers: 1, is_short_lived: true }, &extra).unwrap();
        kafka.create_topic("out", 1, &[]).unwrap();
        let broker = Broker::new(DEFAULT_SEGMENT_BYTES, None);
        broker.set_partitions("in", 1);
        let server = Server::start(broker.clone(), "127.0.0.1:0").unwrap();
        Self { kafka, dir, broker, server, sasl, mutual }
    }

    fn acl(&self, change: &str) {
        self.kafka.nodes[0]
            .run_tool("AclCommand", &format!("--force --allow-principal User:relay {change}"))
            .unwrap();
        self.kafka.wait_until_applied().unwrap();
    }

    fn append(&self, count: u64) {
        self.broker.with_log("in", 0, |log| log.append(&payloads(0, log.end()..log.end() + count)));
    }

    fn scram(password: &str) -> String {
        format!(
            "security.protocol=SASL_SSL\r\nsasl.mechanism=SCRAM-SHA-512\r\nssl.truststore.type=PEM\r\nssl.truststore.location=ca.crt\r\n\
             sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\r\n  username=\"relay\" \\\r\n  password=\"{password}\";\r\n"
        )
    }

    fn command(&self, properties: &str, arguments: &str) -> Command {
        let address = if properties.contains("SASL_SSL") { &self.sasl } else { &self.mutual };
        fs::write(self.dir.path().join("client.properties"), properties).unwrap();
        let mut command = shipped();
        command
            .env_clear()
            .envs(topics(self.server.address().port(), address, "out"))
            .current_dir(&self.dir);
        command.envs([
            ("STATE_DIR", "state"),
            ("KAFKA_PROPERTIES", "client.properties"),
            ("RELAY_LOG_LEVEL", "debug"),
        ]);
        command.args(arguments.split_whitespace());
        command
    }

    /// Why a replica cannot join, if it tries only after its client has been refused the group.
    fn join_late(&self) -> String {
        let [file, authority] = ["late.properties", "ca.crt"].map(|it| self.dir.path().join(it));
        fs::write(&file, Self::scram(SECRET).replace("ca.crt", authority.to_str().unwrap()))
            .unwrap();
        let flags = format!(
            "--direction booblik-to-kafka --state kafka --state-topic relay.out --booblik-topic in --kafka-topic out --kafka-bootstrap {} --kafka-properties",
            self.sasl
        );
        let (_, cli) = command_line::read(flags.split(' ').map(Into::into).chain([file.into()]));
        let topic = cli.wiring().state_topic();
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            topic.try_group().await.unwrap_err();
            timeout(Duration::from_secs(30), topic.join()).await.unwrap().unwrap_err().to_string()
        })
    }

    #[track_caller]
    fn run(&self, properties: &str, arguments: &str, status: i32) -> String {
        let text = output(&mut self.command(properties, arguments), status);
        assert!(!text.contains(SECRET) && !text.contains("PRIVATE KEY"), "{text}");
        text
    }
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn every_way_to_log_in_works_with_every_codec_and_each_mistake_is_named() {
    let secured = Secured::start();
    secured.acl("--add --operation Write --operation Read --topic out");
    let inline = |name: &str| {
        fs::read_to_string(secured.dir.path().join(name)).unwrap().trim().replace('\n', " \\\n  ")
    };
    let (scram, tls) =
        (Secured::scram(SECRET), "security.protocol=SSL\nssl.truststore.location=ca.crt\n");
    let ways = [
        (scram.clone(), "-X compression.type=gzip"),
        (scram.clone(), "-X sasl.mechanism=SCRAM-SHA-256 -X compression.type=snappy"),
        (
            scram.replace("SCRAM-SHA-512", "PLAIN").replace("scram.Scram", "plain.Plain"),
            "-X compression.type=lz4",
        ),
        (
            format!(
                "{tls}ssl.keystore.type=PEM\nssl.keystore.location=relay.pem\nssl.key.password={SECRET}-key"
            ),
            "-X compression.type=zstd",
        ),
        (
            format!(
                "{tls}ssl.keystore.type=PKCS12\nssl.keystore.location=relay.p12\nssl.keystore.password={SECRET}-store"
            ),
            "",
        ),
        (format!("{tls}ssl.certificate.location=relay.crt\nssl.key.location=relay.key"), ""),
        (
            format!(
                "security.protocol=SSL\nssl.truststore.certificates={}\nssl.keystore.certificate.chain={}\nssl.keystore.key={}",
                inline("ca.crt"),
                inline("relay.crt"),
                inline("relay.key")
            ),
            "",
        ),
    ];
    for (properties, flags) in &ways {
        secured.append(500);
        secured.run(properties, &format!("--until-caught-up {flags}"), 0);
    }
    // This user has no right to any group.
    assert_says(&secured.run(&scram, "verify", 0), &["3500 arrived, 0 duplicates"]);
    assert_says(
        &secured.run(&scram, "check --direction kafka-to-booblik", 1),
        &["FAIL", "read the group"],
    );

    for (properties, flags, status, remedy) in [
        (&*Secured::scram("s3cret-not"), "", 1, "refuses the login"),
        (&scram, "-X ssl.truststore.location=stranger.crt", 1, "fails TLS"),
        (tls, "", 1, "the client's certificate"),
        ("", "", 1, "security.protocol"),
        (&ways[3].0, "-X ssl.key.password=s3cret-not", 2, "the key and its password"),
        (&ways[4].0, "-X ssl.keystore.password=s3cret-not", 2, "the key and its password"),
    ] {
        let text = secured.run(properties, &format!("check {flags} --log-level info"), status);
        assert_says(&text, &[remedy]);
    }
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_wrong_password_or_a_revoked_acl_holds_the_position_and_the_relay_resumes_by_itself() {
    let secured = Secured::start();
    secured.acl("--add --operation Write --operation Describe --topic out");
    secured.append(100);
    let shows_no_secret = |relay: &Relay| {
        let all = ["/ready", "/stats", "/metrics"].map(|topics| relay.get(topics).1).concat()
            + &relay.log();
        assert!(!all.contains(SECRET), "{all}");
    };
    let relay = Relay::spawn(&mut secured.command(&Secured::scram("s3cret-not"), ""));
    relay.becomes_unready("refuses the login");
    assert_eq!(relay.positions(), [0]);
    shows_no_secret(&relay);
    drop(relay);

    let relay = Relay::spawn(&mut secured.command(&Secured::scram(SECRET), ""));
    relay.checkpoints(&[100]);
    secured.acl("--remove --operation Write --topic out");
    secured.append(1000);
    relay.becomes_unready("allow the relay");
    assert_eq!(relay.positions(), [100]);
    secured.acl("--add --operation Write --operation Read --topic out");
    relay.checkpoints(&[1100]);
    relay.becomes_ready();
    shows_no_secret(&relay);
    relay.signal(Signal::TERM);
    relay.exits(0);
    assert_eq!(read_topic(&secured.kafka.bootstrap, "out").unwrap().len(), 1100);

    let back =
        Relay::spawn(&mut secured.command(&Secured::scram(SECRET), "--direction kafka-to-booblik"));
    back.becomes_unready("read the group");
    secured.acl("--add --operation Read --group booblik-relay");
    back.checkpoints(&[1100]);
    shows_no_secret(&back);
}

#[test]
#[ignore = "needs real Kafka: run ci/kafka-tests"]
fn a_replica_names_each_right_that_it_lacks() {
    let secured = Secured::start();
    let (scram, flags) =
        (Secured::scram(SECRET), "--state kafka --state-topic relay.out --until-caught-up");
    secured.append(100);
    secured.acl("--add --operation Write --topic out");
    let wrong = Secured::scram("s3cret-not");
    assert_says(
        &secured.run(&wrong, "--state kafka offsets show --log-level info", 1),
        &["refuses the login"],
    );
    Relay::spawn(&mut secured.command(&wrong, flags)).becomes_unready("refuses the login");
    assert_says(&secured.run(&scram, flags, 1), &["relay.out is closed to the relay"]);
    let grant =
        |rights: &str| secured.acl(&format!("--add --resource-pattern-type prefixed {rights}"));
    grant("--operation Read --operation Write --topic relay.");
    assert_says(&secured.run(&scram, flags, 1), &["allow the relay to create it"]);
    secured.kafka.create_topic("relay.out", 1, &[("cleanup.policy", "compact")]).unwrap();
    assert_says(&secured.run(&scram, flags, 1), &["allow it DescribeConfigs"]);
    grant("--operation DescribeConfigs --topic relay.");

    assert_says(&secured.join_late(), &["read the group relay.out"]);
    let replica = Relay::spawn(&mut secured.command(&scram, flags));
    replica.becomes_unready("read the group relay.out");
    grant("--operation Read --group relay.");
    replica.becomes_unready("transactional ids");
    grant("--operation Write --transactional-id relay.");
    // This login may only write to the destination, and is told what it lacks.
    let (log, lack) = (replica.exits(0), ["lacks the right Read on KAFKA_TOPIC", "KAFKA-20734"]);
    assert!(!log.contains(SECRET));
    assert_says(&log, &lack);
    assert_says(&secured.run(&scram, &format!("check {flags}"), 0), &lack);
    // The commit's marker may follow the exit.
    let arrived = || read_topic(&secured.kafka.bootstrap, "out").unwrap().len();
    until(|| "the commit".to_owned(), || (arrived() >= 100).then_some(()));
    assert_eq!(arrived(), 100);
}
