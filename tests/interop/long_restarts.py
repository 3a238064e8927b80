"""More steps than test_restarts.py has, and the control. `scripts/check-restarts.sh` runs this."""

from confluent_kafka import KafkaError, Producer
from restarts import topics
from restarts.celery_worker import CeleryWorker
from restarts.clusters import MortarMq, apache
from restarts.connect import TwoConnectWorkers
from restarts.java import Java
from restarts.librdkafka import Librdkafka
from restarts.native import Native
from restarts.quix import Quix
from restarts.scenario import Scenario
from restarts.sqs import HeldJobs, SqsJobs
from rig import until

KAFKA_CLIENTS = (Java, TwoConnectWorkers, Librdkafka)


class Ours(Scenario):
    def test_mortarmq(self):
        cluster = MortarMq(self)
        self.begin(cluster, *KAFKA_CLIENTS, Quix, CeleryWorker, SqsJobs, HeldJobs, Native)
        transfers = [("leader transfer", cluster.transfer)] * 3
        self.planned([
            *self.restarts(), *self.restarts(linger=True), *transfers,
            self.policy("single"), *self.restarts(), *transfers, self.policy("spread"),
            ("add a node", cluster.add_node), ("remove it", cluster.remove_node),
        ])
        self.crashes([
            *self.kills(), *self.kills(linger=False), self.policy("single"), *self.kills(),
        ])

    def test_librdkafka_outlives_its_only_bootstrap_node_without_rebootstrapping(self):
        """By default it forgets the nodes that it has learned of once they are all down."""
        cluster = MortarMq(self)
        topics.create(cluster.servers, "events")
        first, errors, receipts = cluster.servers.split(",")[0], [], []
        producer = Producer({"bootstrap.servers": first, "metadata.recovery.strategy": "none",
                             "error_cb": lambda error: errors.append(error.code()), "log_level": 0})

        def send():
            producer.produce("events", "1", on_delivery=lambda error, _: receipts.append(error))
            self.assertEqual(producer.flush(60), 0)

        def has_lost_all():
            producer.poll(0)
            return KafkaError._ALL_BROKERS_DOWN in errors

        send()
        cluster.cli("cluster", "remove", "1")
        cluster.nodes.pop(0)["process"].wait(60)
        send()
        errors.clear()
        for node in range(2):
            cluster.kill(node)
        until("it has found every node down", has_lost_all)
        for node in range(2):
            cluster.start(node)
        send()
        self.assertEqual(receipts, [None] * 3)


class Control(Scenario):
    """Kafka promises less in two ways. A leader that steps down fails the writes that it may have
    stored. And a new coordinator refuses commits while it loads, which ends Quix Streams."""

    handover_may_repeat = True

    def test_apache_kafka(self):
        self.begin(apache(self), *KAFKA_CLIENTS)
        self.planned([*self.restarts(), *self.restarts(linger=True)])
        self.crashes(self.kills())
