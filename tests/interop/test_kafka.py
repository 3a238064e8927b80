import asyncio
import itertools
import json
import signal
import subprocess
import threading

import aiokafka
import confluent_kafka as confluent
import kafka
from confluent_kafka import admin
from rig import BINARY, ROOT, Case, get, until


def run(*command, text=""):
    done = subprocess.run(command, input=text, text=True, check=True, stdout=-1, timeout=60)
    return done.stdout.split()


def read(consumer, count):
    got = []
    until("all are read", lambda: got.extend(consumer.consume(count, 0.1)) or len(got) >= count)
    return got


class Kafka(Case):
    def start(self, **settings):
        self.client, port, self.admin = self.ports(3)
        self.server = f"127.0.0.1:{port}"
        self.serve(
            listen_client=f"127.0.0.1:{self.client}", listen_admin=f"127.0.0.1:{self.admin}",
            listen_kafka=self.server, **settings,
        )
        until("it serves", lambda: get(self.admin, "/healthz"))

    def consumer(self, group, topic="t", **settings):
        own = {"group.id": group, "auto.offset.reset": "earliest", **settings}
        consumer = confluent.Consumer({"bootstrap.servers": self.server, **own})
        self.addCleanup(consumer.close)
        consumer.subscribe([topic])
        return consumer

    def produce(self, records, **settings):
        producer, errors = confluent.Producer({"bootstrap.servers": self.server, **settings}), []
        for record in records:
            producer.produce("t", **record, on_delivery=lambda error, _: errors.append(error))
        self.assertEqual(producer.flush(30), 0)
        return {error.code() for error in errors if error}

    def tally(self):
        rows = json.loads(get(self.admin, "/stats?topic=t"))["groups"]
        return {row["name"]: row["backlog"] for row in rows}

    def test_five_clients_read_what_all_of_them_wrote(self):
        self.start()
        server, written = self.server, []
        node = ("node", ROOT / "tests/interop/kafka.cjs", server)

        def values(name):
            written.extend(f"{name}-{n}" for n in range(50))
            return written[-50:]

        async def with_aiokafka(count=None):
            if not count:
                async with aiokafka.AIOKafkaProducer(bootstrap_servers=server) as producer:
                    return [await producer.send("t", own.encode()) for own in values("aiokafka")]
            own = {"group_id": "aiokafka", "auto_offset_reset": "earliest"}
            async with aiokafka.AIOKafkaConsumer("t", bootstrap_servers=server, **own) as consumer:
                return [(await consumer.getone()).value.decode() for _ in range(count)]

        run("kcat", "-b", server, "-t", "t", "-P", text="\n".join(values("kcat")))
        # kafkajs reads no other codec.
        for codec in ("none", "gzip"):
            settings = {"compression.type": codec, "enable.idempotence": True}
            self.assertFalse(self.produce([{"value": own} for own in values(codec)], **settings))
        producer = kafka.KafkaProducer(bootstrap_servers=server)
        for value in values("kafka-python"):
            producer.send("t", value.encode())
        producer.close()
        asyncio.run(with_aiokafka())
        run(*node, "produce", *values("kafkajs"))
        self.cli(self.client, "pub", "t", text="\n".join(values("native")))

        count = len(written)
        plain = kafka.KafkaConsumer(
            "t", bootstrap_servers=server, group_id="kafka-python", auto_offset_reset="earliest",
            consumer_timeout_ms=30_000,
        )
        own = self.consumer("confluent")
        earliest = ("-X", "auto.offset.reset=earliest")
        got = {
            "kcat": run("kcat", "-b", server, *earliest, "-G", "kcat", "-qc", str(count), "t"),
            "confluent": [each.value().decode() for each in read(own, count)],
            "kafka-python": [next(plain).value.decode() for _ in range(count)],
            "aiokafka": asyncio.run(asyncio.wait_for(with_aiokafka(count), 60)),
            "kafkajs": run(*node, "consume", str(count)),
            "native": self.cli(self.client, "sub", "t", "--group", "native", "--count", str(count)),
        }
        own.commit(asynchronous=False)
        plain.close()
        got["native"] = got["native"].split()
        for name, each in got.items():
            self.assertEqual(sorted(each), sorted(written), name)
        self.assertEqual(self.tally(), dict.fromkeys(got, 0))

    def test_native_consumers_read_every_codec(self):
        self.start()
        values = [f"{n:0100}" for n in range(2000)]
        for codec in ("gzip", "snappy", "lz4", "zstd"):
            self.produce([{"value": own} for own in values], **{"compression.type": codec})
            producer = kafka.KafkaProducer(bootstrap_servers=self.server, compression_type=codec)
            for value in values:
                producer.send("t", value.encode())
            producer.close()
            got = self.cli(self.client, "sub", "t", "--group", "g", "--count", "4000")
            self.assertTrue(sorted(got.split()) == sorted(values * 2), codec)

    def test_a_record_that_a_native_group_fails_stays_whole(self):
        self.start(delivery_max_attempts=1)
        headers = [("a", None), ("big", b"x" * 40_000), ("a", b"1")]
        record = {"key": b"k" * 300, "value": None, "headers": headers, "timestamp": 5}
        self.assertFalse(self.produce([record], **{"compression.type": "zstd"}))
        script = 'test "$MQ_HEADER_MQ_ALTERED" != key,value,headers'
        self.cli(self.client, "sub", "t", "--group", "g", "--count", "1", "--exec", script)
        (letter,) = read(self.consumer("audit", "t.dlq"), 1)
        self.assertEqual(letter.headers()[:4], [*headers, ("mq-group", b"g")])
        self.cli(self.client, "dlq", "redrive", "t")
        for each in read(self.consumer("both"), 1):
            got = (each.key(), each.value(), each.headers(), each.timestamp()[1])
            self.assertEqual(got, tuple(record.values()))

    def test_sasl_over_tls_holds_a_token_to_its_grants(self):
        tokens, cert, key = (str(self.dir / name) for name in ("tokens.toml", "cert", "key"))
        run(
            *"openssl req -x509 -newkey ed25519 -nodes -batch -subj /CN=mq -addext".split(),
            "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert,
        )
        grants = {"all": ("--admin", "", "--publish", ""), "reader": ("--consume", "t")}
        secrets = {}
        for name, own in grants.items():
            with open(tokens, "a") as file:
                made = subprocess.run([BINARY, "tokens", "new", name, *own], stdout=file, stderr=-1)
            secrets[name] = made.stderr.split()[-1].decode()
        self.start(tokens_file=tokens, tls_cert_file=cert, tls_key_file=key)

        def login(secret):
            return {
                "security.protocol": "SASL_SSL", "ssl.ca.location": cert, "sasl.username": "any",
                "sasl.mechanism": "PLAIN", "sasl.password": secret, "message.timeout.ms": 2000,
            }

        self.assertFalse(self.produce([{"value": "v"}], **login(secrets["all"])))
        denied = self.produce([{"value": "w"}], **login(secrets["reader"]))
        self.assertEqual(denied, {confluent.KafkaError.TOPIC_AUTHORIZATION_FAILED})
        self.assertTrue(self.produce([{"value": "x"}], **login("wrong")))
        got = read(self.consumer("g", **login(secrets["reader"])), 1)
        self.assertEqual([each.value() for each in got], [b"v"])

    def test_settings_act_or_are_refused_and_offsets_follow_a_seek(self):
        self.start()
        client = admin.AdminClient({"bootstrap.servers": self.server})
        settings = {"retention.ms": "-1", "max.message.bytes": "1000", "segment.ms": "60000"}
        made = client.create_topics([
            admin.NewTopic("t", 1, config=settings),
            admin.NewTopic("u", 1, config={"message.timestamp.type": "LogAppendTime"}),
        ])
        made["t"].result()
        self.assertRaisesRegex(confluent.KafkaException, "CreateTime", made["u"].result)
        (described,) = client.describe_configs([admin.ConfigResource("topic", "t")]).values()
        self.assertEqual({name: described.result()[name].value for name in settings}, settings)
        too_large = self.produce([{"value": "x" * 1000}])
        self.assertEqual(too_large, {confluent.KafkaError.MSG_SIZE_TOO_LARGE})

        self.produce([{"value": "v", "timestamp": time} for time in (30, 10, 50, 20)])
        consumer = self.consumer("g", **{"enable.auto.commit": False})
        read(consumer, 4)
        for time, offset in [(10, 0), (31, 2), (51, -1)]:
            (found,) = consumer.offsets_for_times([confluent.TopicPartition("t", 0, time)], 10)
            self.assertEqual(found.offset, offset)
        for offset, backlog in [(99, 0), (1, 3)]:
            own = [confluent.TopicPartition("t", 0, offset)]
            consumer.commit(offsets=own, asynchronous=False)
            self.assertEqual(consumer.committed(own)[0].offset, offset)
            self.assertEqual(self.tally(), {"g": backlog})
        self.cli(self.client, "groups", "seek", "g", "--topic", "t", "--to", "earliest")
        self.assertEqual(consumer.committed(own)[0].offset, 0)

    def test_every_offset_is_true_through_a_frozen_leader_and_a_killed_one(self):
        nodes = self.cluster("kafka", leaders="single", partition_default_count=4)
        self.check_offsets_through_faults(nodes, lambda: None)

    def test_every_offset_is_true_through_moves_and_faults_of_a_spread_cluster(self):
        nodes = self.spread("kafka")
        self.cli(nodes[0]["client"], "topics", "create", "t", "--partitions", "4")
        asker = confluent.Producer({"bootstrap.servers": f"127.0.0.1:{nodes[0]['kafka']}"})
        partitions = asker.list_topics("t", timeout=10).topics["t"].partitions
        self.assertGreater(len({each.leader for each in partitions.values()}), 1)
        self.check_offsets_through_faults(nodes, lambda: self.grow(nodes))

    def check_offsets_through_faults(self, nodes, before_each):
        self.server = ",".join(f"127.0.0.1:{node['kafka']}" for node in nodes)
        given, seen, errors, stop = {}, {}, [], threading.Event()

        def leader():
            def leads(node):
                return get(node["health"], "/healthz?for=writes")

            return until("a node leads", lambda: next(filter(leads, nodes), None))

        def note(error, message):
            errors.extend([error] if error else [])
            given[message.value()] = message.partition(), message.offset()

        def consume(consumer):
            while not stop.is_set():
                for each in consumer.consume(1000, 0.1):
                    if not each.error():
                        seen[each.partition(), each.offset()] = each.value()
                    elif each.error().code() == confluent.KafkaError._AUTO_OFFSET_RESET:
                        errors.append(each.error())

        def send(count):
            for _ in range(count):
                producer.produce("t", str(next(numbers)), on_delivery=note)

        quick = {"bootstrap.servers": self.server, "log_level": 0, "socket.timeout.ms": 2000}
        producer = confluent.Producer({**quick, "enable.idempotence": True, "linger.ms": 0})
        # Not for the producer. If librdkafka hears of a new leader while a batch is in flight to a
        # frozen one, it sends a later batch first, and then starts a new epoch, in which no broker
        # can recognise the first batch as a repeat.
        quick["topic.metadata.refresh.interval.ms"] = 500
        numbers = iter(range(10**9))
        send(1000)
        self.assertEqual(producer.flush(30), 0)
        starts = [confluent.TopicPartition("t", number, 0) for number in range(4)]
        first = confluent.Consumer({**quick, "group.id": "g"})
        first.commit(offsets=starts, asynchronous=False)
        first.close()
        strict = {**quick, "auto.offset.reset": "error", "auto.commit.interval.ms": 100}
        strict |= {"session.timeout.ms": 6000, "heartbeat.interval.ms": 300}
        strict["partition.assignment.strategy"] = "cooperative-sticky"
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            thread = threading.Thread(target=consume, args=[self.consumer("g", **strict)])
            thread.start()
            self.addCleanup(thread.join)
            self.addCleanup(stop.set)
            until("they keep up", lambda: len(seen) >= len(given))
            victim = leader()["process"]
            send(20_000)
            before_each()
            victim.send_signal(fault)
            send(20_000)
            self.assertEqual(producer.flush(60), 0)
            victim.send_signal(signal.SIGCONT)
        until("all are read", lambda: len(seen) >= len(given))
        self.assertEqual((errors, len(given)), ([], 81_000))
        self.assertTrue(sorted(seen.values()) == sorted(given))
        # A batch that is only confirmed by a later one's receipt is given no offset.
        wrong = [(at, own) for own, at in given.items() if at[1] is not None and seen[at] != own]
        self.assertEqual(wrong, [])
        for number in range(4):
            own = [int(value) for (at, _), value in sorted(seen.items()) if at == number]
            self.assertTrue(own == sorted(own))
        self.admin = leader()["admin"]
        until("all are committed", lambda: self.tally() == {"g": 0})

    def test_clients_outlive_the_only_node_that_they_were_given(self):
        nodes = [dict(zip(("client", "peer", "admin", "kafka"), self.ports(4))) for _ in range(3)]
        at = [{name: f"127.0.0.1:{port}" for name, port in node.items()} for node in nodes]

        def serve(number, **settings):
            own = {f"listen_{name}": address for name, address in at[number - 1].items()}
            own |= {"node_id": number, "data_dir": self.dir / str(number), "peer_secret": "s"}
            self.serve(**own, **settings)

        def send(count):
            for _ in range(count):
                producer.produce("t", str(next(numbers)), partition=0)
            self.assertEqual(producer.flush(60), 0)
            return [int(each.value()) for each in read(consumer, count)]

        serve(1)
        until("it serves", lambda: get(nodes[0]["admin"], "/healthz"))
        self.server, self.admin, numbers = at[0]["kafka"], nodes[1]["admin"], itertools.count()
        quick = {"log_level": 0, "topic.metadata.refresh.interval.ms": 500}
        producer = confluent.Producer(
            {"bootstrap.servers": self.server, "enable.idempotence": True, **quick}
        )
        self.cli(nodes[0]["client"], "topics", "create", "t")
        # After an automatic commit, the one below would fail for having nothing to commit.
        consumer = self.consumer("g", **quick, **{"enable.auto.commit": False})
        got = send(1000)
        for number in (2, 3):
            serve(number, join=f"['{at[0]['peer']}']")
            own = ("--peer", at[number - 1]["peer"], "--client", at[number - 1]["client"])
            self.cli(nodes[0]["client"], "cluster", "add", str(number), *own)
            got += send(1000)
        self.cli(nodes[0]["client"], "cluster", "wait", "--timeout", "60s")
        for client in (producer, consumer):
            until("it knows them", lambda: len(client.list_topics(timeout=5).brokers) == 3)
        consumer.commit(asynchronous=False)
        self.cli(nodes[0]["client"], "cluster", "remove", "1")
        self.assertEqual(got + send(1000), list(range(4000)))
