"""librdkafka's default producer and a consumer in a group, through confluent-kafka."""

from collections import Counter

from confluent_kafka import Consumer, Producer

from . import topics
from .workload import Workload


class Librdkafka(Workload):
    """The producer is not idempotent, so a crash may store a record twice."""

    def __init__(self, case, cluster):
        super().__init__(case, cluster)
        topics.create(cluster.servers, "events")
        self.receipts, self.consumed, self.is_assigned = [], [], False
        config = {"bootstrap.servers": cluster.servers, "log_level": 0, "error_cb": self.on_error}
        self.producer = Producer(config)
        self.consumer = Consumer(config | {"group.id": "events", "auto.offset.reset": "earliest"})
        self.consumer.subscribe(["events"], on_assign=self.on_change, on_revoke=self.on_change)
        case.addCleanup(self.consumer.close)
        self.repeat(self.consume)

    def on_error(self, error):
        """Any other says that a connection has closed, as it does whenever a broker stops."""
        if error.fatal():
            self.give_up(f"a fatal error: {error}")

    def on_change(self, _, partitions):
        if self.is_assigned:
            self.fault(f"a rebalance of {[own.partition for own in partitions]}")
        self.is_assigned = True

    def on_receipt(self, error, record):
        if error:
            self.give_up(f"the producer failed {record.value()}: {error}")
        self.receipts.append(int(record.value()))

    def send(self, number):
        key = topics.key_of(number)
        self.producer.produce("events", str(number), key, on_delivery=self.on_receipt)

    def consume(self):
        for record in self.consumer.consume(1000, 0.1):
            if record.error():
                self.fault(f"the consumer got {record.error()}")
            else:
                self.consumed.append(int(record.value()))

    def collect(self):
        self.producer.poll(0)

    def done(self):
        return min(len(self.receipts), len(set(self.consumed)))

    def verify(self):
        consumed, stored = self.consumed[:], topics.numbers(self.cluster.servers, "events")
        self.compare("receipts", self.receipts)
        self.compare("the topic", stored, self.may_store_twice())
        self.compare("the consumer", consumed, may_repeat=True)
        if again := Counter(consumed) - Counter(stored):
            self.fault(f"{again.total()} records were read again, such as {list(again)[:10]}")
