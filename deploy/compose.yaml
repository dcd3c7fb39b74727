# Both directions, beside brokers that you already run. This file has not been run: see docs/deploying.md.
x-relay: &relay
  build: ..
  image: booblik-relay
  restart: unless-stopped
  read_only: true
  # Above RELAY_SHUTDOWN_SECONDS.
  stop_grace_period: 15s
  secrets: [client.properties, ca.pem]
  working_dir: /run/secrets

x-peers: &peers
  BOOBLIK_HOST: ${BOOBLIK_HOST:?the host of booblik}
  KAFKA_BOOTSTRAP: ${KAFKA_BOOTSTRAP:?the brokers of Kafka}
  KAFKA_PROPERTIES: /run/secrets/client.properties

services:
  relay-in:
    <<: *relay
    environment:
      <<: *peers
      RELAY_DIRECTION: kafka-to-booblik
      KAFKA_TOPIC: orders
      BOOBLIK_TOPIC: mirrored
    ports: ["127.0.0.1:8094:8080"]
    volumes: ["in-state:/var/lib/relay"]
  relay-out:
    <<: *relay
    environment:
      <<: *peers
      RELAY_DIRECTION: booblik-to-kafka
      BOOBLIK_TOPIC: events
      KAFKA_TOPIC: events
    ports: ["127.0.0.1:8095:8080"]
    volumes: ["out-state:/var/lib/relay"]

secrets:
  # Readable by uid 10001. Empty files mean PLAINTEXT.
  client.properties:
    file: client.properties
  ca.pem:
    file: ca.pem

volumes:
  in-state:
  out-state:
