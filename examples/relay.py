"""A small relay from booblik to Kafka that passes `booblik-sim crash-test`.

It needs Python 3.10 and confluent-kafka. docs/example-relay.md explains it.
"""

import json
import os
import socket
import struct
import sys
import time
import zlib
from pathlib import Path

from confluent_kafka import KafkaError, KafkaException, Message, Producer

TOPIC = os.environ["BOOBLIK_TOPIC"].encode()
STATE = Path(os.environ["STATE_DIR"]) / "positions"
FETCH, METADATA, OUT_OF_RANGE = 2, 3, 2
MAX_RECORD_BYTES = 8 << 20

# For each partition: the next offset, and the checksum of the record before it.
Positions = dict[str, tuple[int, int]]


class Booblik:
    def __init__(self) -> None:
        address = (os.environ["BOOBLIK_HOST"], int(os.environ["BOOBLIK_PORT"]))
        # Without a timeout, a connection that goes silent would stop the relay for good.
        self.stream = socket.create_connection(address, timeout=5).makefile("rwb")

    def call(self, api: int, body: bytes) -> tuple[int, bytes]:
        self.stream.write(struct.pack(">ihhi", 8 + len(body), api, 1, 0) + body)
        self.stream.flush()
        length, _, error = struct.unpack(">iih", self.stream.read(10))
        (reply,) = struct.unpack(f"{length - 6}s", self.stream.read(length - 6))
        if error not in (0, OUT_OF_RANGE):
            raise OSError(f"booblik answered with error {error}")
        return error, reply

    def logs(self) -> list[tuple[int, int, int]]:
        """Returns each partition's number, first offset and end."""
        _, reply = self.call(METADATA, struct.pack(">ih", 1, len(TOPIC)) + TOPIC)
        return list(struct.iter_unpack(">iqq", reply[10 + len(TOPIC) :]))

    def fetch(self, partition: int, offset: int) -> list[bytes]:
        where = struct.pack(">iqi", partition, offset, MAX_RECORD_BYTES)
        error, reply = self.call(FETCH, struct.pack(">h", len(TOPIC)) + TOPIC + where)
        if error:
            sys.exit(f"booblik no longer has offset {offset} of partition {partition}")
        records, at = [], 12
        # The reply may end in the middle of a record, which the next fetch then gets whole.
        while at + 8 <= len(reply) >= (end := at + 8 + int.from_bytes(reply[at : at + 4], "big")):
            records.append(reply[at + 8 : end])
            at = end
        return records


def load() -> Positions:
    if not STATE.exists():
        return {}
    checksum, _, text = STATE.read_bytes().partition(b" ")
    if checksum != b"%08x" % zlib.crc32(text):
        sys.exit(f"{STATE} is damaged")
    positions: Positions = json.loads(text)
    return positions


def save(positions: Positions) -> None:
    text, new = json.dumps(positions).encode(), STATE.with_suffix(".new")
    with new.open("wb") as file:
        file.write(b"%08x %s" % (zlib.crc32(text), text))
        file.flush()
        os.fsync(file.fileno())
    new.replace(STATE)
    directory = os.open(STATE.parent, os.O_RDONLY)
    os.fsync(directory)
    os.close(directory)


class Kafka:
    def __init__(self) -> None:
        settings = {"enable.idempotence": True, "message.timeout.ms": 10_000}
        self.producer = Producer({"bootstrap.servers": os.environ["KAFKA_BOOTSTRAP"], **settings})
        self.failures: list[KafkaError] = []

    def report(self, error: KafkaError | None, message: Message) -> None:
        # librdkafka can report a success without an offset for a record that Kafka never wrote.
        if error or message.offset() is None:
            self.failures.append(error or KafkaError(KafkaError.UNKNOWN))

    def send(self, records: list[bytes]) -> None:
        for record in records:
            self.producer.produce(os.environ["KAFKA_TOPIC"], record, on_delivery=self.report)

    def flush(self) -> None:
        """Waits for every report. The producer's own flush does not fail if a record has."""
        self.producer.flush()
        if self.failures:
            raise KafkaException(self.failures[0])


def relay() -> None:
    positions, booblik, kafka = load(), Booblik(), Kafka()
    logs = booblik.logs()
    for partition, start, _ in logs:
        # A broker that has lost records gives their offsets to new ones, which only this shows.
        offset, checksum = positions.setdefault(str(partition), (start, -1))
        if offset > start and zlib.crc32(b"".join(booblik.fetch(partition, offset - 1)[:1])) != checksum:
            sys.exit(f"partition {partition} was rewound before offset {offset}")
    while True:
        for partition, _, _ in logs:
            offset, _ = positions[str(partition)]
            records = booblik.fetch(partition, offset)[:10_000]
            if not records:
                time.sleep(0.005)
                continue
            positions[str(partition)] = (offset + len(records), zlib.crc32(records[-1]))
            kafka.send(records)
            kafka.flush()
            save(positions)


while True:
    try:
        relay()
    except (OSError, struct.error, KafkaException) as failure:
        if isinstance(failure, KafkaException) and failure.args[0].code() == KafkaError.MSG_SIZE_TOO_LARGE:
            sys.exit("a record is too large for Kafka")
        print(f"starting again from the saved positions: {failure}", file=sys.stderr)
        time.sleep(0.5)
