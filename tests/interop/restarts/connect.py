"""Distributed Kafka Connect, which copies a file to a topic and that topic to another file."""

import json
import subprocess
import urllib.request

import apache_kafka
from rig import get

from . import topics
from .workload import APPS, Lines, Workload

JOINED = "Successfully joined group with generation"
STRINGS = "org.apache.kafka.connect.storage.StringConverter"


class Connect(Workload):
    """A source's producer is not idempotent, so a crash may store a line twice."""

    workers = 1

    def __init__(self, case, cluster):
        super().__init__(case, cluster)
        topics.create(cluster.servers, "lines")
        self.source = case.enterContext(open(case.dir / "source", "w", buffering=1))
        self.sink, self.copied = Lines(case.dir / "sink"), []
        self.ports, self.joins = case.ports(self.workers), 0
        self.has_connectors = self.is_formed = False
        plugins = self.build_plugins()
        self.logs = [self.start_worker(port, plugins) for port in self.ports]

    def build_plugins(self):
        classes = self.case.dir / "plugins"
        (services := classes / "META-INF/services").mkdir(parents=True)
        (services / "org.apache.kafka.connect.source.SourceConnector").write_text("LineSource")
        (services / "org.apache.kafka.connect.sink.SinkConnector").write_text("LineSink")
        javac = ["javac", "-proc:none", "-cp", apache_kafka.classpath(), "-d", classes]
        subprocess.run([*javac, APPS / "LineSource.java", APPS / "LineSink.java"], check=True)
        return classes

    def start_worker(self, port, plugins):
        settings = {
            "bootstrap.servers": self.cluster.servers,
            "group.id": "connect",
            "listeners": f"http://127.0.0.1:{port}",
            "key.converter": STRINGS,
            "value.converter": STRINGS,
            "config.storage.topic": "connect-configs",
            "offset.storage.topic": "connect-offsets",
            "status.storage.topic": "connect-status",
            # By default a minute passes between commits, and most steps would meet none.
            "offset.flush.interval.ms": 1000,
            "plugin.discovery": "service_load",
        }
        config = apache_kafka.write_properties(self.case.dir / f"connect-{port}", settings)
        main = "org.apache.kafka.connect.cli.ConnectDistributed"
        return self.spawn(f"connect-{port}", *apache_kafka.java(main, config, classes=[plugins]))

    def create(self, name, config):
        url = f"http://127.0.0.1:{self.ports[0]}/connectors/{name}/config"
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(config).encode(), headers, method="PUT")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(request, timeout=90).close()

    def states(self):
        page = json.loads(get(self.ports[0], "/connectors?expand=status") or "{}")
        statuses = [connector["status"] for connector in page.values()]
        return [part["state"] for own in statuses for part in (own["connector"], *own["tasks"])]

    def send(self, number):
        print(number, file=self.source)

    def collect(self):
        self.copied += map(int, self.sink.take())
        for line in (line for log in self.logs for line in log.take() if JOINED in line):
            self.joins += 1
            if self.is_formed:
                self.fault(f"a rebalance: {line}")

    def is_ready(self):
        if not self.has_connectors and all(get(port, "/health") for port in self.ports):
            source = {"topic": "lines", "file": self.source.name}
            sink = {"topics": "lines", "file": str(self.sink.path)}
            self.create("source", {"connector.class": "LineSource", **source})
            self.create("sink", {"connector.class": "LineSink", **sink})
            self.has_connectors = True
        if self.copied and self.states() == ["RUNNING"] * 4:
            self.collect()
            self.case.assertGreater(self.joins, self.workers, "the log no longer shows joins")
            self.is_formed, self.first = True, self.sent + 1
        return self.is_formed

    def done(self):
        return len(set(self.copied))

    def verify(self):
        stored = topics.numbers(self.cluster.servers, "lines")
        self.compare("the source's topic", stored, self.may_store_twice())
        self.compare("the sink's file", self.copied, self.may_store_twice())
        self.collect()
        if len(self.copied) > len(stored):
            self.fault(f"the sink wrote {len(self.copied)} lines for {len(stored)} records")
        if (states := self.states()) != ["RUNNING"] * 4:
            self.fault(f"the connectors and their tasks are {states}")


class TwoConnectWorkers(Connect):
    workers = 2
