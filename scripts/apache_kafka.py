#!/usr/bin/env python3
"""Runs Apache Kafka and its Java clients on loopback, to compare MortarMQ with.

It needs Java 17 and Maven. Import it for `Cluster` and `java`. A program in another language takes
the nodes' commands from `prepare`, runs them itself, and calls `wait`.
"""
from __future__ import annotations

import argparse
import io
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
POM = TOP / "scripts/apache-kafka.pom.xml"
PATIENCE_S = 180
# Starts quickly and takes little of the CPU, at some cost in speed once it is warm.
SMALL_JVM = ("-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
# What Kafka's own start script gives a broker.
BROKER_JVM = ("-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20",
              "-XX:InitiatingHeapOccupancyPercent=35")


def classpath() -> str:
    """Fetches the jars the first time, and again when the pom has changed."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", TOP / "target")).resolve()
    jars = target / f"apache-kafka-{zlib.crc32(POM.read_bytes()):08x}"
    if not jars.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        # A download that is interrupted must not pass for a whole one.
        with tempfile.TemporaryDirectory(dir=target) as partial:
            goal = ["dependency:copy-dependencies", f"-DoutputDirectory={partial}/jars"]
            subprocess.run(["mvn", "-B", "-q", "-f", POM, *goal], stdout=sys.stderr, check=True)
            Path(partial, "jars").rename(jars)
    return f"{jars}/*"


def java(*words: str | Path, flags: Sequence[str] = SMALL_JVM, log: str = "INFO",
         classes: Sequence[Path] = ()) -> list[str]:
    """The command for a class or a source file and its arguments. It logs to standard output."""
    path = os.pathsep.join([classpath(), *map(str, classes)])
    return ["java", *flags, f"-Dlog4j2.level={log}", "-cp", path, *map(str, words)]


def write_properties(path: Path, settings: Mapping[str, object]) -> Path:
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path


def is_settled(port: int, nodes: int) -> bool:
    """Whether this broker knows all the nodes, and has every partition in sync under its preferred
    leader. It asks with Metadata v4, since starting a JVM would disturb a measurement."""
    request = struct.pack(">hhihi?", 3, 4, 0, -1, -1, False)
    with socket.create_connection(("127.0.0.1", port), timeout=5) as link:
        link.sendall(struct.pack(">i", len(request)) + request)
        with link.makefile("rb") as stream:
            answer = io.BytesIO(stream.read(int.from_bytes(stream.read(4), "big")))

    def number(size: int = 4) -> int:
        field = answer.read(size)
        if len(field) < size:
            raise ConnectionError("the answer is cut short")
        return int.from_bytes(field, "big", signed=True)

    def skip(*fields: int | type[str]) -> None:
        for field in fields:
            answer.read(field if isinstance(field, int) else max(number(2), 0))

    skip(4, 4)  # correlation id, throttle time
    brokers = number()
    for _ in range(brokers):
        skip(4, str, 4, str)  # id, host, port, rack
    skip(str, 4)  # cluster id, controller
    for _ in range(number()):
        skip(2, str, 1)  # error, name, internal
        for _ in range(number()):
            skip(2, 4)  # error, index
            leader = number()
            replicas = [number() for _ in range(number())]
            in_sync = [number() for _ in range(number())]
            if leader != replicas[0] or len(in_sync) < len(replicas):
                return False
    return brokers == nodes


def wait(ports: Sequence[int]) -> None:
    """Does what `mortarmq cluster wait` does."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(OSError):
            if all(is_settled(port, len(ports)) for port in ports):
                return
        time.sleep(0.2)
    raise TimeoutError(f"Kafka has not settled on the ports {list(ports)}; see its nodes' logs")


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        bound = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in bound]


class Cluster:
    """Nodes that are each a broker and a controller, counted from 0. A `with` block runs them all.

    It takes two ports for each node. The data and the logs go in `directory`.
    """

    def __init__(self, directory: Path, ports: Sequence[int],
                 settings: Mapping[str, object] | None = None,
                 flags: Sequence[str] = BROKER_JVM) -> None:
        self.directory, self.ports, controllers = directory, ports[::2], ports[1::2]
        self.servers = ",".join(f"127.0.0.1:{port}" for port in self.ports)
        self.commands: list[list[str]] = []
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        replicas, cluster_id = min(len(self.ports), 3), secrets.token_hex(11)[:21] + "A"
        voters = (f"{node + 1}@127.0.0.1:{port}" for node, port in enumerate(controllers))
        shared = {
            "process.roles": "broker,controller",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(voters),
            "default.replication.factor": replicas,
            "offsets.topic.replication.factor": replicas,
            "min.insync.replicas": replicas // 2 + 1,
            # A node that returns gets its partitions back after a second, as one of ours does.
            "leader.imbalance.check.interval.seconds": 1,
            **(settings or {}),
        }
        directory.mkdir(parents=True, exist_ok=True)
        for node, (port, controller) in enumerate(zip(self.ports, controllers, strict=True)):
            own = {
                "node.id": node + 1,
                "log.dirs": directory / f"kafka-{node + 1}",
                "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
            }
            config = write_properties(directory / f"kafka-{node + 1}.properties", shared | own)
            storage = ("kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", config)
            subprocess.run(java(*storage, log="OFF"), stdout=subprocess.DEVNULL, check=True)
            self.commands.append(java("kafka.Kafka", config, flags=flags))

    def start(self, node: int) -> None:
        assert node not in self.running
        with open(self.directory / f"kafka-{node + 1}.log", "ab") as log:
            self.running[node] = subprocess.Popen(self.commands[node], stdout=log, stderr=log)

    def stop(self, node: int) -> None:
        """A controlled shutdown. It returns once the node has exited."""
        self.running[node].terminate()
        self.running[node].wait(PATIENCE_S)
        del self.running[node]

    def kill(self, node: int) -> None:
        self.running[node].kill()
        self.running.pop(node).wait()

    def wait(self) -> None:
        wait(self.ports)

    def __enter__(self) -> Cluster:
        with ExitStack() as on_failure:
            on_failure.push(self.__exit__)
            for node in range(len(self.ports)):
                self.start(node)
            self.wait()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for node in list(self.running):
            self.kill(node)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("classpath", help="print the jars' path")
    verbs.add_parser("java", help="run a class or a source file, given with its arguments")
    serve = verbs.add_parser("serve", help="print a new cluster's addresses; run it until Ctrl-C")
    prepare = verbs.add_parser("prepare", help="format a cluster; print its ports and commands")
    for verb in (serve, prepare):
        verb.add_argument("directory", type=Path, help="for its data and its logs")
        verb.add_argument("--nodes", type=int, default=3)
        verb.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    waiting = verbs.add_parser("wait", help="wait until the nodes on these ports are in sync")
    waiting.add_argument("ports", type=int, nargs="+")
    if missing := [tool for tool in ("java", "mvn") if not shutil.which(tool)]:
        parser.error(f"install {' and '.join(missing)}, as scripts/interop.sh does")
    if sys.argv[1:2] == ["java"]:
        os.execvp("java", java(*sys.argv[2:], flags=(), log="OFF"))

    args = parser.parse_args()
    if args.verb == "classpath":
        print(classpath())
    elif args.verb == "wait":
        wait(args.ports)
    else:
        settings = dict(pair.partition("=")[::2] for pair in args.set)
        cluster = Cluster(args.directory.resolve(), free_ports(2 * args.nodes), settings)
        if args.verb == "prepare":
            print(json.dumps({"ports": cluster.ports, "commands": cluster.commands}))
            return
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt), cluster:
            print(cluster.servers, flush=True)
            signal.pause()


if __name__ == "__main__":
    main()
