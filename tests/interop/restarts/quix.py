"""Quix Streams, which counts each customer's clicks."""

import sys

from confluent_kafka import Producer
from rig import until

from . import topics
from .workload import APPS, Lines, Workload


class Quix(Workload):
    def __init__(self, case, cluster):
        super().__init__(case, cluster)
        topics.create(cluster.servers, "clicks", "click-counts")
        # The input has to be exact for the counts to be.
        config = {"bootstrap.servers": cluster.servers, "enable.idempotence": True, "log_level": 0}
        self.producer, self.events = Producer(config), Lines(case.dir / "quix-events.log")
        self.counts, self.rebalances, self.is_formed = {}, 0, False
        arguments = (cluster.servers, self.events.path, case.dir / "quix")
        self.spawn("quix", f"{sys.prefix}/quix/bin/python", APPS / "clicks.py", *arguments)

    def send(self, number):
        self.producer.produce("clicks", str(number), topics.key_of(number))

    def collect(self):
        self.producer.poll(0)
        for line in self.events.take():
            match line.split():
                case ["count", key, count]:
                    self.counts[key] = int(count)
                case ["rebalances", count]:
                    if self.is_formed and int(count) > self.rebalances:
                        self.fault("a rebalance")
                    self.rebalances = max(self.rebalances, int(count))

    def is_ready(self):
        self.is_formed = self.rebalances > 0 and self.done() > 0
        return self.is_formed

    def done(self):
        return sum(self.counts.values())

    def verify(self):
        def counted():
            """Its output is not written idempotently, so an earlier count may come last."""
            return dict(sorted(topics.read(self.cluster.servers, "click-counts")))

        until("Quix has written its counts", lambda: sum(counted().values()) >= self.sent)
        if (counts := counted()) != topics.counts_of(range(1, self.sent + 1)):
            self.fault(f"it counted {sum(counts.values())} for {self.sent}: {counts}")
