"""Java's default producer, two consumers in a group, and Kafka Streams, all in one JVM."""

import subprocess

import apache_kafka
from rig import until

from . import topics
from .workload import APPS, Lines, Workload


class Java(Workload):
    """Its producer is idempotent and its groups outlive a crash, so nothing may ever repeat."""

    def __init__(self, case, cluster):
        super().__init__(case, cluster)
        topics.create(cluster.servers, "orders", "order-counts")
        self.events = Lines(case.dir / "java-events.log")
        self.receipts, self.consumed, self.counts = [], [], {}
        self.members, self.streams_state, self.is_formed = {}, None, False
        arguments = (cluster.servers, self.events.path, case.dir / "streams")
        command = apache_kafka.java(APPS / "Orders.java", *arguments)
        self.spawn("java", *command, stdin=subprocess.PIPE, bufsize=0)

    def send(self, number):
        self.write_line("java", f"{topics.key_of(number)} {number}")

    def collect(self):
        for line in self.events.take():
            match line.split():
                case ["receipt", number]:
                    self.receipts.append(int(number))
                case ["consumed", number]:
                    self.consumed.append(int(number))
                case ["count", key, count]:
                    self.counts[key] = int(count)
                case ["member", name, generation, *partitions] if not self.is_formed:
                    self.members[name] = generation, partitions
                case ["streams", state] if not self.is_formed:
                    self.streams_state = state
                case ["error", *_] if not self.is_formed:
                    pass  # The first member's commit fails if the second is just joining.
                case _:
                    self.fault(line)

    def is_ready(self):
        generations = {generation for generation, _ in self.members.values()}
        shares = [len(partitions) for _, partitions in self.members.values()]
        is_shared = len(generations) == 1 and shares == [topics.PARTITIONS // 2] * 2
        self.is_formed = is_shared and self.streams_state == "RUNNING" and self.done() > 0
        if self.is_formed:
            # What the first member read before the second came may have been read again.
            self.first = self.sent + 1
        return self.is_formed

    def done(self):
        return min(len(self.receipts), len(set(self.consumed)), sum(self.counts.values()))

    def verify(self):
        def counted():
            return dict(topics.read(self.cluster.servers, "order-counts"))

        self.compare("receipts", self.receipts)
        self.compare("the topic", topics.numbers(self.cluster.servers, "orders"))
        self.compare("the consumers", self.consumed)
        until("Streams has written its counts", lambda: sum(counted().values()) >= self.sent)
        if (counts := counted()) != topics.counts_of(range(1, self.sent + 1)):
            self.fault(f"Streams counted {sum(counts.values())} for {self.sent}: {counts}")
