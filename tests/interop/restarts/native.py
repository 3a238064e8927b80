"""Our own client: `pub` feeds one `sub` and one `sub --exec`, whose jobs take a moment each."""

import os
import subprocess

from rig import BINARY

from .workload import Lines, Workload


class Native(Workload):
    """The producer is never repeated. A crash may lose the last ACKs, so deliveries can be."""

    interval_s = 0.05

    def __init__(self, case, cluster):
        super().__init__(case, cluster)
        cluster.cli("topics", "create", "native", "--partitions=6")
        for group in ("sub", "exec"):
            cluster.cli("groups", "create", group, "--topic=native")
        cluster.cli("groups", "configure", "exec", "--topic=native", "--shared")
        env = os.environ | {"MORTARMQ_SERVER": cluster.native_servers}
        pub = self.spawn("pub", BINARY, "pub", "native", env=env, stdin=subprocess.PIPE, bufsize=0)
        self.logs, self.outputs, self.got = [pub], {}, {"sub": [], "exec": []}
        job = ("--jobs=16", "--exec", 'read -r number; sleep 0.2; echo "$number"')
        for group, flags in (("sub", ()), ("exec", job)):
            self.outputs[group] = Lines(case.dir / f"{group}.out")
            command = (BINARY, "sub", "native", "--group", group, *flags)
            with open(self.outputs[group].path, "ab") as output:
                self.logs.append(self.spawn(group, *command, env=env, stdout=output))

    def send(self, number):
        self.write_line("pub", number)

    def collect(self):
        for group, output in self.outputs.items():
            self.got[group] += map(int, output.take())
        for log in self.logs:
            for line in log.take():
                if self.is_planned:
                    self.fault(f"{log.path.stem} said: {line}")

    def done(self):
        return min(len(set(numbers)) for numbers in self.got.values())

    def verify(self):
        rows = self.cluster.cli("peek", "native").splitlines()
        self.compare("the topic", [int(row.split("\t")[-1]) for row in rows])
        for group, numbers in self.got.items():
            self.compare(group, numbers, may_repeat=not self.is_planned)
