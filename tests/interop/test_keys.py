import json
import subprocess

import confluent_kafka as confluent
import kafka
from rig import Case, get, until

KEYS = [f"customer-{number}" for number in range(20)]


class Keys(Case):
    def setUp(self):
        super().setUp()
        self.client, port, admin = self.ports(3)
        self.servers = f"127.0.0.1:{port}"
        self.serve(
            listen_client=f"127.0.0.1:{self.client}",
            listen_kafka=self.servers,
            listen_admin=f"127.0.0.1:{admin}",
        )
        until("it is healthy", lambda: '"healthy"' in (get(admin, "/healthz") or ""))
        self.cli(self.client, "topics", "create", "t")
        self.cli(self.client, "topics", "configure", "t", "--compact", "--max-compaction-lag=1ms")

    def delete_natively(self, key_hash):
        tombstones = "".join(f"{key}:\n" for key in KEYS)
        self.cli(self.client, "pub", "t", "--key-separator", ":", text=tombstones)

        def values():
            rows = self.cli(self.client, "peek", "t", "--count", "100", "--json").splitlines()
            return [json.loads(row)["value"] for row in rows]

        until("only tombstones are left", lambda: values() == [""] * len(KEYS))
        described = json.loads(self.cli(self.client, "topics", "describe", "t", "--json"))
        self.assertEqual(described["topic"]["key_hash"], key_hash)

    def librdkafka(self, **config):
        errors, producer = [], confluent.Producer({"bootstrap.servers": self.servers, **config})
        for key in KEYS:
            producer.produce("t", "v", key, on_delivery=lambda error, _: errors.append(error))
        self.assertEqual(producer.flush(30), 0)
        return {error.name() for error in errors if error}

    def test_native_tombstones_delete_the_keys_of_kafka_python(self):
        producer = kafka.KafkaProducer(bootstrap_servers=self.servers)
        for key in KEYS:
            producer.send("t", b"v", key.encode()).get(30)
        producer.close()
        self.delete_natively("murmur2")

    def test_native_tombstones_delete_the_keys_of_librdkafka(self):
        self.assertEqual(self.librdkafka(), set())
        self.delete_natively("crc32")

    def test_saramas_hash_is_found_and_a_second_partitioner_stops_native_keys(self):
        self.assertEqual(self.librdkafka(partitioner="fnv1a"), set())
        self.delete_natively("sarama")
        self.assertEqual(self.librdkafka(partitioner="murmur2"), set())
        with self.assertRaises(subprocess.CalledProcessError):
            self.cli(self.client, "pub", "t", "--key-separator", ":", text=f"{KEYS[0]}:v\n")
