import asyncio
import json
import shutil
import subprocess
import sys

import aiokafka
import confluent_kafka as confluent
import kafka
from confluent_kafka import admin
from rig import ROOT, Case, get, until


class Compaction(Case):
    def start(self, nodes):
        self.nodes = nodes
        self.servers = ",".join(f"127.0.0.1:{node['kafka']}" for node in nodes)
        self.config = {"bootstrap.servers": self.servers, "log_level": 0}

    def produce(self, topic, records, **config):
        errors, producer = [], confluent.Producer({**self.config, **config})
        for key, value in records:
            producer.produce(topic, value, key, on_delivery=lambda error, _: errors.append(error))
        self.assertEqual(producer.flush(60), 0)
        return [error.name() for error in errors if error]

    def read(self, topic):
        """The offset, key and value of each record of the first partition."""
        consumer = confluent.Consumer({**self.config, "group.id": "g", "enable.partition.eof": 1})
        consumer.assign([confluent.TopicPartition(topic, 0, 0)])
        records = []
        while not (record := consumer.poll(30)).error():
            records.append((record.offset(), record.key(), record.value()))
        consumer.close()
        self.assertEqual(record.error().name(), "_PARTITION_EOF")
        return records

    def has_failed_over(self):
        """Whether both survivors name only each other as leaders."""

        def leaders(node):
            address = {"bootstrap.servers": f"127.0.0.1:{node['kafka']}"}
            cluster = admin.AdminClient({**self.config, **address}).list_topics(timeout=30)
            partitions = [p for topic in cluster.topics.values() for p in topic.partitions.values()]
            return {cluster.controller_id, *(partition.leader for partition in partitions)}

        return all(leaders(node) <= {2, 3} for node in self.nodes[1:])

    def test_every_client_passes_the_gaps_and_whole_keys_and_nulls_count(self):
        self.start(self.cluster("kafka"))
        settings = {"cleanup.policy": "compact", "max.compaction.lag.ms": "1"}
        client = admin.AdminClient(self.config)
        client.create_topics([admin.NewTopic("t", 1, config=settings)])["t"].result()
        one, other = b"k" * 300 + b"1", b"k" * 300 + b"2"
        records = [(b"a", b"1"), (one, b"2"), (other, b"3"), (b"a", b""), (b"b", b"4")]
        zstd = {"compression.type": "zstd", "enable.idempotence": True}
        self.assertEqual(self.produce("t", records, **zstd), [])
        self.assertEqual(self.produce("t", [(None, b"v")]), ["INVALID_RECORD"])
        mixed = [(None, b"v"), (b"x", b"v"), (None, b"v")]
        errors = self.produce("t", mixed, **{"linger.ms": 30_000})
        self.assertEqual(errors, ["INVALID_RECORD", "_INVALID_DIFFERENT_RECORD", "INVALID_RECORD"])
        self.cli(self.nodes[0]["client"], "pub", "t", "", "--key", "b")
        kept = [(1, one, b"2"), (2, other, b"3"), (3, b"a", b"")]
        until("it is compacted", lambda: self.read("t") == [*kept, (5, b"b", None)])
        self.cli(self.nodes[0]["client"], "topics", "configure", "t", "--tombstone-retention=1ms")
        until("the tombstone is gone", lambda: self.read("t") == kept)

        self.assertEqual(self.produce("t", [(b"c", b"5")]), [])
        offsets, partition = [1, 2, 3, 6], kafka.TopicPartition("t", 0)
        plain = kafka.KafkaConsumer(bootstrap_servers=self.servers, consumer_timeout_ms=30_000)
        self.addCleanup(plain.close)
        plain.assign([partition])
        for start, expected in ((0, offsets), (4, [6])):
            plain.seek(partition, start)
            self.assertEqual([next(plain).offset for _ in expected], expected)
        self.assertEqual(plain.beginning_offsets([partition]), {partition: 0})
        self.assertEqual(plain.offsets_for_times({partition: 0})[partition].offset, 1)

        async def read_async():
            own = {"bootstrap_servers": self.servers, "auto_offset_reset": "earliest"}
            async with aiokafka.AIOKafkaConsumer("t", **own) as consumer:
                return [(await consumer.getone()).offset for _ in offsets]

        self.assertEqual(asyncio.run(asyncio.wait_for(read_async(), 30)), offsets)

    def test_quix_streams_recovers_its_counts_from_a_compacted_changelog_after_a_failover(self):
        self.start(self.spread("kafka"))
        client, state, keys = self.nodes[2]["client"], self.dir / "state", [b"a", b"b", b"c"]
        for topic in ("clicks", "counts"):
            self.cli(client, "topics", "create", topic, "--partitions", "1")

        def run():
            script = ROOT / "tests/interop/counter.py"
            python = f"{sys.prefix}/quix/bin/python"
            return self.spawn(python, script, self.servers, state, stdout=subprocess.DEVNULL)

        def click(times, total):
            def is_committed():
                page = get(self.nodes[2]["admin"], "/stats?group=counter") or "{}"
                groups = json.loads(page).get("groups")
                return groups and all(group["backlog"] == 0 for group in groups)

            self.assertEqual(self.produce("clicks", [(key, b"{}") for key in keys * times]), [])
            until("they are counted", lambda: len(self.read("counts")) >= total * len(keys))
            counts = {key: int(value) for _, key, value in self.read("counts")}
            self.assertEqual(counts, dict.fromkeys(keys, total))
            until("that is committed", is_committed)

        app = run()
        for total in (50, 100, 150):
            click(50, total)
        app.kill()
        app.wait()
        shutil.rmtree(state)
        names = [row.split()[0] for row in self.cli(client, "topics", "list").splitlines()]
        (changelog,) = [name for name in names if "changelog" in name and ".dlq" not in name]
        self.cli(client, "topics", "configure", changelog, "--max-compaction-lag=1ms")
        until("it is compacted", lambda: len(self.read(changelog)) == len(keys))
        self.assertGreater(self.read(changelog)[0][0], 0)
        self.nodes[0]["process"].kill()
        # Quix gives up if a broker dies while it is starting.
        until("the others lead", self.has_failed_over)
        run()
        click(1, 151)
