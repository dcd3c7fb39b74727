use super::*;

const SECRET: &str = "s3cr.et";

fn read(
    file: impl AsRef<[u8]>,
    variables: &[(&str, &str)],
    flags: &[&str],
) -> Result<ClientSettings, String> {
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, file).unwrap();
    let variables = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    ClientSettings::read(
        Some(path.path()),
        variables,
        &flags.iter().map(|&it| it.to_owned()).collect::<Vec<_>>(),
    )
}

const JAVA: &str = r#"# Copied from the provider's page
! and edited
bootstrap.servers = broker:9093
security.protocol: SASL_SSL 
sasl.mechanism=scram-sha-512
sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
    username = 'password' \
    password="pä;ss \\"w=rd";

ssl.endpoint.identification.algorithm=
acks=ALL
key.serializer=org.apache.kafka.common.serialization.StringSerializer
"#;

#[test]
fn a_java_file_is_read_however_it_was_saved() {
    let latin: Vec<_> = JAVA.chars().map(|c| u8::try_from(c).unwrap()).collect();
    let wide: Vec<_> =
        format!("\u{feff}{JAVA}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [JAVA.into(), format!("\u{feff}{}", JAVA.replace('\n', "\r\n")).into(), latin, wide]
    {
        let settings = read(file, &[], &[]).unwrap();
        let values: Vec<_> =
            settings.values.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let expected = [
            "sasl.mechanism=SCRAM-SHA-512",
            "sasl.password=pä;ss \"w=rd",
            "sasl.username=password",
            "security.protocol=sasl_ssl",
            "ssl.ca.location=probe",
            "ssl.endpoint.identification.algorithm=none",
        ];
        assert_eq!(values, expected);
        assert!(settings.warning().unwrap().contains("not verified"));
        assert_eq!(
            (settings.bootstrap.unwrap(), settings.ignored),
            ("broker:9093".into(), vec!["key.serializer".into()])
        );
    }
}

#[test]
fn a_variable_wins_over_the_file_and_a_flag_over_both() {
    let variables = [
        ("KAFKA_X_SASL_PASSWORD", "\"new\"\r"),
        ("KAFKA_X_LINGER_MS", "5"),
        ("KAFKA_X_CLIENT_ID", " "),
        ("KAFKA_PORT", "1"),
    ];
    let settings = read(JAVA, &variables, &["linger.ms=7", "compression.codec=ZSTD"]).unwrap();
    let found =
        ["sasl.password", "linger.ms", "client.id", "compression.type"].map(|it| settings.get(it));
    assert_eq!(found, ["new", "7", "", "zstd"]);
}

#[test]
fn what_cannot_work_says_what_to_change_and_shows_no_value() {
    let (jks, sasl) = (tempfile::NamedTempFile::new().unwrap(), "security.protocol=SASL_SSL\n");
    std::fs::write(&jks, [0xFE, 0xED, 0xFE, 0xED]).unwrap();
    let jks = jks.path().display();
    for (file, remedy) in [
        ("\nacks=1".to_owned(), "line 2: acks is refused, because a record that not all"),
        ("topic.request.required.acks=0".to_owned(), "is refused"),
        ("enable.auto.commit=true".to_owned(), "before booblik has"),
        ("auto.offset.reset=latest".to_owned(), "RELAY_START"),
        ("isolation.level=read_uncommitted".to_owned(), "aborted"),
        (format!("transactional.id={SECRET}"), "is refused"),
        (format!("security.protocl={SECRET}"), "security.protocl is not a setting"),
        (
            format!("ssl.key.pasword={SECRET}\n{sasl}security.protocol=SSL"),
            "refuses ssl.key.pasword",
        ),
        (format!("security.protocol={SECRET}"), "refuses security.protocol"),
        (format!("linger.ms={SECRET}"), "refuses linger.ms"),
        (SECRET.to_owned(), "backslash"),
        ("correct.horse".to_owned(), "backslash"),
        ("ssl.enabled.protocols=TLSv1.3".to_owned(), "cannot rule out"),
        (
            "ssl.ca.pem=a\nssl.truststore.certificates=-----BEGIN A-----b-----END A-----"
                .to_owned(),
            "keep one",
        ),
        (format!("sasl.password={SECRET}"), "without security.protocol"),
        (format!("{sasl}sasl.mechanism=OAUTHBEARER"), "PLAIN, SCRAM-SHA-256 or"),
        (format!("{sasl}sasl.mechanism=PLAIN\nsasl.password={SECRET}"), "sasl.username"),
        (
            format!("sasl.jaas.config=Krb5LoginModule required keyTab=\"{SECRET}\";"),
            "PlainLoginModule",
        ),
        (
            format!("sasl.jaas.config=PlainLoginModule required username=a password=\"{SECRET};"),
            "password=\"SECRET\"",
        ),
        (format!("sasl.password={SECRET}\\uZZ"), "line 1 has a bad"),
        (format!("ssl.truststore.location={jks}"), "keytool -list -rfc"),
        (format!("ssl.keystore.location={jks}"), "keytool -importkeystore"),
        (
            format!("ssl.keystore.location=/{SECRET}"),
            "cannot read the file that ssl.keystore.location",
        ),
        (format!("ssl.keystore.key={SECRET}"), "not PEM"),
        (
            format!(
                "security.protocol=SSL\nssl.keystore.key=-----BEGIN PRIVATE KEY----- {SECRET} -----END PRIVATE KEY-----"
            ),
            "check the certificates",
        ),
        ("#".repeat((1 << 20) + 1), "1 MiB"),
    ] {
        let error = read(&file, &[], &[]).err().unwrap();
        assert!(error.contains(remedy) && !error.contains(SECRET), "{error}");
    }
    assert_eq!(read("", &[], &[SECRET]).err().unwrap(), "-X takes NAME=VALUE");
}
