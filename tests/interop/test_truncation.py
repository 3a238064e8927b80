"""Kafka's consumers run on through a restore, which uses offsets again, and skip nothing."""

import subprocess

import confluent_kafka as confluent
import kafka
from rig import BINARY, Case, get, until


class Truncation(Case):
    def setUp(self):
        super().setUp()
        self.consumers = []

    def tearDown(self):
        """Closing takes long once the broker is gone."""
        for consumer in self.consumers:
            consumer.close()

    def start(self, data_dir):
        self.broker = self.serve(
            data_dir=self.dir / data_dir, listen_client=f"127.0.0.1:{self.client}",
            listen_admin=f"127.0.0.1:{self.admin}", listen_kafka=self.server,
        )
        until("it is healthy", lambda: '"healthy"' in (get(self.admin, "/healthz") or ""))

    def publish(self, name, count):
        values = [f"{name}-{n}" for n in range(count)]
        self.cli(self.client, "pub", "t", text="\n".join(values))
        return values

    def librdkafka(self, group):
        """With a group it subscribes, and with none it assigns itself the partition."""
        settings = {"group.id": group or "assigned", "auto.offset.reset": "latest"}
        consumer = confluent.Consumer({"bootstrap.servers": self.server, **settings})
        self.consumers.append(consumer)
        start = [confluent.TopicPartition("t", 0, 0)]
        if group:
            consumer.commit(offsets=start, asynchronous=False)
            consumer.subscribe(["t"])
        else:
            consumer.assign(start)
        return lambda: [record.value() for record in consumer.consume(99, 0.1) if not record.error()]

    def kafka_python(self):
        consumer = kafka.KafkaConsumer(bootstrap_servers=self.server)
        self.consumers.append(consumer)
        partition = kafka.TopicPartition("t", 0)
        consumer.assign([partition])
        consumer.seek(partition, 0)
        return lambda: [record.value for record in consumer.poll(100).get(partition, [])]

    def expect(self, polls, values):
        for name, poll in polls.items():
            got, last = [], values[-1].encode()
            until(f"{name} reads {last}", lambda: got.extend(poll()) or last in got)
            self.assertEqual([value for value in values if value.encode() not in got], [], name)

    def test_consumers_that_had_read_further_get_all_that_follows_a_restore(self):
        self.client, port, self.admin = self.ports(3)
        self.server = f"127.0.0.1:{port}"
        self.start("data")
        self.cli(self.client, "topics", "create", "t", "--partitions", "1")
        polls = {
            "a group": self.librdkafka("g"),
            "librdkafka": self.librdkafka(None),
            "kafka-python": self.kafka_python(),
        }
        self.expect(polls, self.publish("kept", 5))
        self.cli(self.client, "backup", "create", self.dir / "backup")
        self.expect(polls, self.publish("lost", 10))

        # The first time the new records pass the consumers' offsets, and the second time they do not.
        for data_dir, count in (("first", 20), ("second", 3)):
            self.broker.kill()
            self.broker.wait()
            restore = ("backup", "restore", self.dir / "backup", "--data-dir", self.dir / data_dir)
            subprocess.run((BINARY, *restore), check=True, capture_output=True)
            self.start(data_dir)
            self.expect(polls, self.publish(data_dir, count))
