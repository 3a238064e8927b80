import asyncio
import json
import subprocess

import aiokafka
import confluent_kafka as confluent
import kafka
from rig import ROOT, Case, get, until


class Redrive(Case):
    def setUp(self):
        """The topic `t` ends in a copy of `ship`, at offset 2, which is for the group `billing`."""
        super().setUp()
        self.native, port, self.admin = self.ports(3)
        self.server = f"127.0.0.1:{port}"
        self.serve(
            listen_client=f"127.0.0.1:{self.native}",
            listen_admin=f"127.0.0.1:{self.admin}",
            listen_kafka=self.server,
        )
        until("it serves", lambda: '"healthy"' in (get(self.admin, "/healthz") or ""))
        for command in (
            "topics create t --partitions 1",
            "groups create billing --topic t",
            "groups configure billing --topic t --max-attempts 1",
            "pub t ship",
            "pub t cancel",
        ):
            self.cli(self.native, *command.split())
        self.cli(self.native, "sub", "t", "--group=billing", "--count=2", "--exec", "grep cancel")
        until("it is redriven", lambda: self.cli(self.native, "dlq", "redrive", "t")[0] == "1")

    def test_librdkafka_commits_the_end_of_the_partition(self):
        config = {"bootstrap.servers": self.server, "group.id": "g", "enable.partition.eof": True}
        consumer, values = confluent.Consumer(config), []
        self.addCleanup(consumer.close)
        consumer.assign([confluent.TopicPartition("t", 0, 0)])
        while not (record := consumer.poll(30)).error():
            values.append(record.value())
        self.assertEqual((values, record.error().name()), ([b"ship", b"cancel"], "_PARTITION_EOF"))
        self.assertEqual(consumer.commit(asynchronous=False)[0].offset, 3)

    def test_kafka_python_and_aiokafka_reach_the_end(self):
        partition = kafka.TopicPartition("t", 0)
        plain = kafka.KafkaConsumer(bootstrap_servers=self.server)
        self.addCleanup(plain.close)
        plain.assign([partition])

        def read_plain(start):
            plain.seek(partition, start)
            records = []

            def is_at_end():
                records.extend(plain.poll(100).get(partition, []))
                return plain.position(partition) == 3

            until("it is at the end", is_at_end)
            return [record.value for record in records]

        async def read_async(start):
            partition, records = aiokafka.TopicPartition("t", 0), []
            settings = {"bootstrap_servers": self.server, "isolation_level": "read_committed"}
            async with aiokafka.AIOKafkaConsumer(**settings) as consumer:
                consumer.assign([partition])
                consumer.seek(partition, start)
                while await consumer.position(partition) < 3:
                    records += (await consumer.getmany(timeout_ms=100)).get(partition, [])
            return [record.value for record in records]

        for start, values in ((0, [b"ship", b"cancel"]), (2, [])):
            self.assertEqual(read_plain(start), values)
            self.assertEqual(asyncio.run(asyncio.wait_for(read_async(start), 30)), values)

    def test_kafkajs_waits_at_the_end_and_does_not_spin(self):
        script = ROOT / "tests/interop/idle.cjs"
        run = subprocess.run(["node", script, self.server], check=True, stdout=-1, timeout=60)
        seen = json.loads(run.stdout)
        self.assertEqual(seen["values"], ["ship", "cancel"])
        self.assertLess(seen["fetches"], 50)
