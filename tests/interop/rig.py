"""Brokers and other programs on loopback, which end with the test that started them."""

import contextlib
import itertools
import os
import socket
import subprocess
import tempfile
import time
import unittest
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "scripts/deploy"
BINARY = os.environ["MORTARMQ_BIN"]
PORTS = (10_000 + os.getpid() % 40 * 500 + step for step in itertools.cycle(range(500)))


def is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(what, poll):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        if found := poll():
            return found
        time.sleep(0.05)
    raise AssertionError(f"timed out waiting until {what}")


def get(port, path):
    """The body of a 200, or None."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=5) as response:
            return response.read().decode()
    except OSError:
        return None


def ports_of(nodes):
    """Names every node to `Case.cli`. The last release redirects, which may lead nowhere."""
    return ",127.0.0.1:".join(str(node["client"]) for node in nodes)


class Case(unittest.TestCase):
    # What `cli` runs. It may not be of a later release than the nodes.
    cli_binary = BINARY

    def setUp(self):
        self.dir = Path(self.enterContext(tempfile.TemporaryDirectory(dir="/var/tmp")))
        # They end after every other cleanup, since librdkafka's close hangs without a coordinator.
        self.programs = self.enterContext(contextlib.ExitStack())

    def _callTestMethod(self, method):
        """Adds the end of the programs' log to a failure."""
        try:
            method()
        except Exception as error:
            if (self.dir / "log").exists():
                error.add_note((self.dir / "log").read_text(errors="replace")[-4000:])
            raise

    def ports(self, count):
        """They lie below those that the kernel hands out, which a connection could take first."""
        return list(itertools.islice(filter(is_free, PORTS), count))

    def spawn(self, *command, **options):
        log = self.enterContext(open(self.dir / "log", "ab"))
        process = subprocess.Popen(list(map(str, command)), **{"stderr": log, **options})
        self.programs.enter_context(process)
        self.programs.callback(process.kill)
        return process

    def serve(self, command=(BINARY,), options=None, **settings):
        settings = {"data_dir": self.dir / "data", "segment_max_bytes": "4MiB", **settings}
        pairs = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
        return self.spawn(*command, "serve", *pairs, **(options or {}))

    def cluster(self, *listeners, **settings):
        """Three nodes, each a dict of its ports and its process."""
        names = ("client", "peer", "admin", "health", *listeners)
        ports = iter(self.ports(3 * len(names)))
        nodes = [dict(zip(names, ports)) for _ in range(3)]
        entry = "{{node_id={},peer='127.0.0.1:{peer}',client='{advertised}:{client}'}}"
        advertised = settings.pop("advertised", "127.0.0.1")
        peers = [entry.format(n + 1, advertised=advertised, **node) for n, node in enumerate(nodes)]
        for n, node in enumerate(nodes, 1):
            bound = {f"listen_{name}": f"127.0.0.1:{port}" for name, port in node.items()}
            own = {"node_id": n, "data_dir": self.dir / str(n), "peers": f"[{','.join(peers)}]"}
            node["process"] = self.serve(peer_secret="between-nodes", **own, **bound, **settings)
        for node in nodes:
            until("it is healthy", lambda: '"healthy"' in (get(node["admin"], "/healthz") or ""))
        self.settle(nodes)
        return nodes

    def settle(self, nodes):
        """Waits until each leader is where it will stay."""
        self.cli(ports_of(nodes), "cluster", "wait", "--timeout", "60s")

    def spread(self, *listeners, **settings):
        """Three nodes that each lead two shards, and that hand some over to a fourth."""
        nodes = self.cluster(*listeners, shards=6, **settings)
        # The last release does not spread by default.
        self.cli(ports_of(nodes), "cluster", "configure", "--replicas=3", "--leaders=spread")
        self.settle(nodes)
        return nodes

    def writer(self, nodes):
        """A node that takes writes, or None."""
        return next((node for node in nodes if get(node["health"], "/healthz?for=writes")), None)

    def grow(self, nodes):
        """Adds a node, which starts moves, and does not wait for them."""
        names = [name for name in nodes[0] if name != "process"]
        node, number = dict(zip(names, self.ports(len(names)))), len(nodes) + 1
        at = {name: f"127.0.0.1:{port}" for name, port in node.items()}
        own = {f"listen_{name}": address for name, address in at.items()}
        own |= {"node_id": number, "data_dir": self.dir / str(number)}
        join = [f"127.0.0.1:{other['peer']}" for other in nodes]
        node["process"] = self.serve(peer_secret="between-nodes", join=join, **own)
        addresses = ("--peer", at["peer"], "--client", at["client"])
        self.cli(nodes[0]["client"], "cluster", "add", str(number), *addresses)
        nodes.append(node)

    def haproxy(self, nodes, config=None):
        """Runs the shipped configuration or another, and returns its native port and its SQS port."""
        native, sqs = self.ports(2)
        config = config or (DEPLOY / "haproxy.cfg").read_text()
        config = config.replace("maxconn 8000", "maxconn 100")
        config = config.replace(":7180", f":{native}").replace(":9320", f":{sqs}")
        for n, node in enumerate(nodes, 1):
            real = f"127.0.0.1:{node['client']} check port {node['health']}"
            config = config.replace(f"mq{n}:7188 check port 7191", real)
            config = config.replace(f"mq{n}:9324", f"127.0.0.1:{node.get('sqs', node['client'])}")
        (self.dir / "haproxy.cfg").write_text(config)
        self.spawn("/usr/sbin/haproxy", "-db", "-f", self.dir / "haproxy.cfg")
        until("the proxy listens", lambda: is_listening(native) and is_listening(sqs))
        return native, sqs

    def cli(self, port, *args, text=""):
        command = [self.cli_binary, *args, "--server", f"127.0.0.1:{port}"]
        return subprocess.run(command, input=text, text=True, check=True, stdout=-1).stdout
