from restarts.celery_worker import CeleryWorker
from restarts.clusters import MortarMq
from restarts.connect import Connect
from restarts.java import Java
from restarts.librdkafka import Librdkafka
from restarts.native import Native
from restarts.quix import Quix
from restarts.scenario import Scenario
from restarts.sqs import HeldJobs, SqsJobs


class Restarts(Scenario):
    def test_clients_notice_no_planned_step_and_lose_nothing_to_a_crash(self):
        cluster = MortarMq(self)
        kafka_clients = (Java, Connect, Quix, Librdkafka)
        self.begin(cluster, *kafka_clients, CeleryWorker, SqsJobs, HeldJobs, Native)
        transfer = ("leader transfer", cluster.transfer)
        self.planned([*self.restarts(), transfer, self.policy("single"), self.policy("spread")])
        self.crashes(self.kills())
