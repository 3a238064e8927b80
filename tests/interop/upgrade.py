"""The upgrade from the last release, as the manual gives it. `scripts/check-upgrade.sh` runs this."""

import contextlib
import itertools
import json
import os
import subprocess
import threading
import time
import zlib
from collections import Counter

import boto3
from botocore.exceptions import ConnectionClosedError
from confluent_kafka import Consumer, Producer
from rig import BINARY, Case, get, until

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
OLD = os.environ["OLD_BIN"]
# The new configuration is installed only after the upgrade.
OLD_HAPROXY_CFG = os.environ["OLD_HAPROXY_CFG"] + "\n"
PAUSE_MAX_S = 5


class Flow:
    """Numbers that one protocol's default clients send and receive, each in a thread."""

    def __init__(self, case):
        self.case, self.sent, self.got, self.times, self.errors = case, 0, [], [], []
        self.sending, self.receiving = True, True
        # How often each number was sent, where the broker has no means to tell a repeat.
        self.tries = Counter()

    def start(self):
        self.threads = [threading.Thread(target=self.guard, args=(work,), daemon=True)
                        for work in (self.send, self.receive)]
        for thread in self.threads:
            thread.start()

    def guard(self, work):
        try:
            work()
        except Exception as error:
            self.errors.append(error)

    def numbers(self):
        while self.sending:
            self.sent += 1
            yield str(self.sent)
            time.sleep(0.002)

    def take(self, value):
        self.got.append(int(value))
        self.times.append(time.monotonic())

    def await_more(self):
        goal = len(self.got) + 100
        until(f"{type(self).__name__} flows", lambda: len(self.got) >= goal or self.errors)
        self.case.assertEqual(self.errors, [])

    def stop_receiving(self):
        self.threads[1].join()

    def finish(self):
        """Checks that every number came, and returns the longest wait for one."""
        pause = max(after - before for before, after in itertools.pairwise(self.times[:]))
        self.sending = False
        self.threads[0].join()
        until("all have come", lambda: set(self.got) == set(range(1, self.sent + 1)) or self.errors)
        self.receiving = False
        self.stop_receiving()
        self.case.assertEqual(self.errors, [])
        return pause


class Native(Flow):
    def __init__(self, case, servers):
        super().__init__(case)
        options = {"text": True, "stdout": -1, "env": os.environ | {"MORTARMQ_SERVER": servers}}
        self.publisher = case.spawn(OLD, "pub", "native", stdin=-1, bufsize=1, **options)
        self.consumer = case.spawn(OLD, "sub", "native", "--group", "g", **options)

    def send(self):
        for number in self.numbers():
            print(number, file=self.publisher.stdin)
        self.case.assertEqual(self.publisher.communicate()[0], f"{self.sent}\n")

    def receive(self):
        for line in self.consumer.stdout:
            self.take(line)

    def stop_receiving(self):
        self.consumer.terminate()


class Kafka(Flow):
    def __init__(self, case, servers):
        super().__init__(case)
        self.config = {"bootstrap.servers": servers, "log_level": 0}

    def send(self):
        producer = Producer(self.config | {"enable.idempotence": True})
        for number in self.numbers():
            producer.produce("kafka", number, on_delivery=self.on_receipt)
            producer.poll(0)
        self.case.assertEqual(producer.flush(30), 0)

    def on_receipt(self, error, _):
        self.case.assertIsNone(error)

    def receive(self):
        consumer = Consumer(self.config | {"group.id": "k", "auto.offset.reset": "earliest"})
        consumer.subscribe(["kafka"])
        while self.receiving:
            if (record := consumer.poll(0.1)) is not None:
                self.case.assertIsNone(record.error())
                self.take(record.value())
        consumer.close()


class Sqs(Flow):
    def __init__(self, case, port):
        super().__init__(case)
        self.sqs = boto3.client("sqs", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}",
                                aws_access_key_id="any", aws_secret_access_key="any")
        self.sqs.meta.events.register(
            "before-send.sqs.SendMessage", lambda **_: self.tries.update([self.sent])
        )
        self.url = self.call("create_queue", QueueName="sqs")["QueueUrl"]

    def call(self, name, **arguments):
        """A stopping node of the last release closes each connection that it gets, and so uses up
        the SDK's three tries. The call then fails with nothing promised, and is made again."""
        for _ in range(PAUSE_MAX_S * 10):
            with contextlib.suppress(ConnectionClosedError, self.sqs.exceptions.ClientError):
                return getattr(self.sqs, name)(**arguments)
            time.sleep(0.1)
        return getattr(self.sqs, name)(**arguments)

    def send(self):
        for number in self.numbers():
            self.call("send_message", QueueUrl=self.url, MessageBody=number)

    def receive(self):
        while self.receiving:
            answer = self.call("receive_message", QueueUrl=self.url, WaitTimeSeconds=1)
            for job in answer.get("Messages", []):
                self.take(job["Body"])
                self.call("delete_message", QueueUrl=self.url, ReceiptHandle=job["ReceiptHandle"])


class Upgrade(Case):
    cli_binary = OLD

    def test_one_node(self):
        names = ("client", "admin", "health", "kafka", "sqs")
        node = dict(zip(names, self.ports(len(names))))
        bound = {f"listen_{name}": f"127.0.0.1:{port}" for name, port in node.items()}
        node["process"] = self.serve(command=(OLD,), **bound)
        self.await_health([node])
        self.check([node], self.haproxy([node] * 3, OLD_HAPROXY_CFG)[1])

    def test_a_cluster_with_one_leader(self):
        nodes = self.cluster("kafka", "sqs", command=(OLD,), shards=2)
        self.try_one_node_first(nodes)
        self.check(nodes, self.haproxy(nodes, OLD_HAPROXY_CFG)[1])

    def test_a_spread_cluster(self):
        nodes = self.spread("kafka", "sqs", command=(OLD,))
        self.try_one_node_first(nodes)
        self.check(nodes, self.haproxy(nodes, OLD_HAPROXY_CFG)[1])

    def await_health(self, nodes):
        for node in nodes:
            until("it is healthy", lambda: '"healthy"' in (get(node["admin"], "/healthz") or ""))

    def stop(self, nodes):
        for node in nodes:
            node["process"].terminate()
        self.assertEqual([node["process"].wait(30) for node in nodes], [0] * len(nodes))

    def start(self, binary, nodes):
        for node in nodes:
            node["process"] = self.spawn(binary, *node["process"].args[1:])

    def files(self, node):
        setting = next(word for word in node["process"].args if word.startswith("data_dir="))
        paths = (self.dir / setting.removeprefix("data_dir=")).rglob("*")
        return {path: zlib.crc32(path.read_bytes()) for path in paths if path.is_file()}

    def try_one_node_first(self, nodes):
        """It waits, changes nothing, and can go back."""
        self.stop(nodes[:1])
        before = self.files(nodes[0])
        self.start(BINARY, nodes[:1])
        log = self.dir / "log"
        until("it waits", lambda: "waiting for 1 of the nodes [2, 3]" in log.read_text())
        until("it is called", lambda: "it runs an earlier release" in log.read_text()
              or "which this release does not know" in log.read_text())
        self.stop(nodes[:1])
        self.assertEqual(self.files(nodes[0]), before)
        self.start(OLD, nodes[:1])
        self.await_health(nodes)

    def check(self, nodes, sqs_port):
        def addresses(listener):
            return ",".join(f"127.0.0.1:{node[listener]}" for node in nodes)

        port = nodes[0]["client"]
        for topic in ("native", "kafka"):
            self.cli(port, "topics", "create", topic)
        flows = [Native(self, addresses("client")), Kafka(self, addresses("kafka")),
                 Sqs(self, sqs_port)]
        for flow in flows:
            flow.start()
        for flow in flows:
            flow.await_more()

        stopped = time.monotonic()
        self.stop(nodes)
        self.start(BINARY, nodes)
        self.await_health(nodes)
        away = time.monotonic() - stopped
        self.cli_binary = BINARY
        for flow in flows:
            flow.await_more()
        self.assertEqual(self.cli(port, "cluster", "upgrade"), "3\n")

        print(f"\nAll nodes were healthy again after {away:.1f} s.")
        for flow in flows:
            pause, name = flow.finish(), type(flow).__name__
            rows = self.cli(port, "peek", name.lower(), "--json").splitlines()
            stored = Counter(int(json.loads(row)["value"]) for row in rows)
            print(f"{name}: {flow.sent} sent, {len(rows)} stored, {len(flow.got)} received; "
                  f"the longest wait was {pause:.1f} s.")
            self.assertLess(pause, PAUSE_MAX_S)
            once = Counter(range(1, flow.sent + 1))
            self.assertEqual((once - stored, stored - (once | flow.tries)), ({}, {}))

        self.stop(nodes[:1])
        before = self.files(nodes[0])
        older = subprocess.run([OLD, *nodes[0]["process"].args[1:]], text=True, stderr=-1, timeout=30)
        self.assertIn("format version 3", older.stderr)
        self.assertEqual(self.files(nodes[0]), before)
