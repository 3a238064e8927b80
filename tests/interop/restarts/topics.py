"""Makes Kafka topics, and reads what they hold with a client that has seen no restart."""

from collections import Counter
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

PARTITIONS = 6
KEYS = 24


def create(servers, *names):
    admin = AdminClient({"bootstrap.servers": servers, "log_level": 0})
    for made in admin.create_topics([NewTopic(name, PARTITIONS) for name in names]).values():
        made.result(60)


def read(servers, topic):
    """Every record's key and number, each partition's in order."""
    config = {"bootstrap.servers": servers, "group.id": "audit", "enable.auto.commit": False,
              "enable.partition.eof": True, "fetch.wait.max.ms": 10, "log_level": 0}
    with closing(Consumer(config)) as consumer:
        unread, records = set(range(PARTITIONS)), []
        consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in unread])
        while unread:
            record = consumer.poll(60)
            if record is None:
                raise TimeoutError(f"partitions {unread} of {topic} cannot be read")
            if record.error() is None:
                records.append(((record.key() or b"").decode(), int(record.value())))
            elif record.error().code() == KafkaError._PARTITION_EOF:
                unread.discard(record.partition())
            else:
                raise RuntimeError(f"{topic}: {record.error()}")
        return records


def numbers(servers, topic):
    return [number for _, number in read(servers, topic)]


def key_of(number):
    return f"customer-{number % KEYS}"


def counts_of(numbers):
    return Counter(map(key_of, numbers))
