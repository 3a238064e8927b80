"""The two clusters that a scenario can run on. Both count their nodes from 0."""

import apache_kafka
from rig import Case, ports_of, until


class MortarMq:
    """Three nodes that each lead two shards, with the shipped HAProxy configuration for SQS."""

    def __init__(self, case: Case):
        self.case, self.nodes = case, case.spread("kafka", "sqs")
        self.servers = ",".join(f"127.0.0.1:{node['kafka']}" for node in self.nodes)
        self.native_servers = f"127.0.0.1:{ports_of(self.nodes)}"
        _, self.sqs_port = case.haproxy(self.nodes)

    def cli(self, *words):
        return self.case.cli(ports_of(self.nodes), *words)

    def start(self, node):
        self.nodes[node]["process"] = self.case.spawn(*self.nodes[node]["process"].args)

    def stop(self, node):
        self.nodes[node]["process"].terminate()
        self.case.assertEqual(self.nodes[node]["process"].wait(60), 0)

    def kill(self, node):
        self.nodes[node]["process"].kill()
        self.nodes[node]["process"].wait()

    def wait(self):
        self.case.settle(self.nodes)

    def transfer(self):
        before = self.cli("leader", "get").split()[0]
        self.case.assertNotEqual(self.cli("leader", "transfer").strip(), before)

    def configure(self, leaders):
        self.cli("cluster", "configure", f"--leaders={leaders}")

    def add_node(self):
        self.case.grow(self.nodes)

    def remove_node(self):
        self.cli("cluster", "remove", str(len(self.nodes)))
        process = self.nodes.pop()["process"]
        until("the removed node exits", lambda: process.poll() is not None)


def apache(case: Case):
    """Three nodes of Apache Kafka, as the control."""
    settings = {"offsets.topic.num.partitions": 6}
    cluster = apache_kafka.Cluster(case.dir, case.ports(6), settings, apache_kafka.SMALL_JVM)
    return case.programs.enter_context(cluster)
