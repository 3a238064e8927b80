"""More steps than test_restarts.py has, and the control. `scripts/check-restarts.sh` runs this."""

from restarts.celery_worker import CeleryWorker
from restarts.clusters import MortarMq, apache
from restarts.connect import TwoConnectWorkers
from restarts.java import Java
from restarts.librdkafka import Librdkafka
from restarts.native import Native
from restarts.quix import Quix
from restarts.scenario import Scenario
from restarts.sqs import HeldJobs, SqsJobs

KAFKA_CLIENTS = (Java, TwoConnectWorkers, Quix, Librdkafka)


class Ours(Scenario):
    def test_mortarmq(self):
        cluster = MortarMq(self)
        self.begin(cluster, *KAFKA_CLIENTS, CeleryWorker, SqsJobs, HeldJobs, Native)
        transfers = [("leader transfer", cluster.transfer)] * 3
        self.planned([
            *self.restarts(), *self.restarts(linger=True), *transfers,
            self.policy("single"), *self.restarts(), *transfers, self.policy("spread"),
            ("add a node", cluster.add_node), ("remove it", cluster.remove_node),
        ])
        self.crashes([
            *self.kills(), *self.kills(linger=False), self.policy("single"), *self.kills(),
        ])


class Control(Scenario):
    def test_apache_kafka(self):
        self.begin(apache(self), *KAFKA_CLIENTS)
        self.planned([*self.restarts(), *self.restarts(linger=True)])
        self.crashes(self.kills())
