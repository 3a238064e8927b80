"""Takes a cluster through planned steps and then through crashes, under a set of workloads."""

import os
import shutil
import sys
import time
from functools import partial

from rig import Case

from .workload import Lines

PATIENCE_S = 90
# A member of a Kafka group may learn of a rebalance only from its next heartbeat, within 3 s.
HEARTBEAT_S = 3.5


class Scenario(Case):
    """A step is a name and a function. A phase is a list of steps, and ends with every check."""

    # Whether a planned step may make a producer that is not idempotent store a record twice.
    handover_may_repeat = False

    def begin(self, cluster, *kinds):
        self.started, self.cluster = time.monotonic(), cluster
        if keep := os.environ.get("RESTARTS_LOGS"):
            self.addCleanup(self.keep_logs, f"{keep}/{self._testMethodName}")
        self.workloads = [kind(self, cluster) for kind in kinds]
        for workload in self.workloads:
            workload.start_feeding()
        self.await_all("it is ready", lambda workload: workload.is_ready())
        self.assertEqual([(own.name, own.faults) for own in self.workloads if own.faults], [])

    def keep_logs(self, directory):
        os.makedirs(directory, exist_ok=True)
        for log in self.dir.glob("*log"):
            shutil.copy(log, directory)

    def restarts(self, linger=False):
        return [(f"restart node {node + 1}", partial(self.cycle, self.cluster.stop, node, linger))
                for node in range(3)]

    def kills(self, linger=True):
        return [(f"kill node {node + 1}", partial(self.cycle, self.cluster.kill, node, linger))
                for node in range(3)]

    def policy(self, leaders):
        return f"--leaders {leaders}", partial(self.cluster.configure, leaders)

    def cycle(self, end, node, linger):
        """With `linger`, the node stays away until every client has gone on without it."""
        end(node)
        if linger:
            self.await_flow()
        self.cluster.start(node)

    def planned(self, steps):
        log = Lines(self.dir / "log")
        log.take()
        self.run_phase("planned", steps)
        with self.subTest("planned", client="the nodes' log"):
            self.assertEqual([line for line in log.take() if "no majority" in line], [])

    def crashes(self, steps):
        for workload in self.alive():
            workload.expect_crashes()
        self.run_phase("crashes", steps)

    def run_phase(self, phase, steps):
        taking_part = self.alive()
        self.await_flow()
        for index, (name, act) in enumerate(steps):
            self.announce(name)
            for workload in self.alive():
                workload.feed(True)
                self.attempt(workload, workload.before_step, index)
            act()
            self.cluster.wait()
            self.await_flow()
            self.await_heartbeats()
            for workload in self.alive():
                self.attempt(workload, workload.after_step)

        self.announce(f"the end of the phase '{phase}'")
        for workload in self.alive():
            workload.feed(False)
        self.await_all("all has come through", lambda workload: workload.done() >= workload.sent)
        for workload in self.alive():
            self.attempt(workload, workload.verify)
        for workload in taking_part:
            workload.poll()
            faults, workload.faults = workload.faults, []
            count = workload.sent - workload.first + 1
            print(f"{workload.name:>20}: {count} sent, {len(faults)} faults", file=sys.stderr)
            with self.subTest(phase, client=workload.name):
                if faults:
                    self.fail("\n".join(["", *faults[:20]]))

    def announce(self, step):
        clock = time.strftime("%H:%M:%S", time.gmtime())
        print(f"{clock} {time.monotonic() - self.started:4.0f} s  {step}", file=sys.stderr)
        for workload in self.workloads:
            workload.begin_step(f"{clock} {step}")

    def alive(self):
        return [workload for workload in self.workloads if not workload.has_failed]

    def attempt(self, workload, action, *arguments):
        """One client's error must not hide how the others fare."""
        try:
            action(*arguments)
        except Exception as error:
            workload.give_up(repr(error))

    def await_flow(self):
        """Waits until every client has handled a number that has yet to be sent."""
        for workload in self.alive():
            workload.feed(True)
        goals = {workload: workload.sent + 1 for workload in self.workloads}
        self.await_all("it goes on", lambda workload: workload.done() >= goals[workload])

    def await_heartbeats(self):
        due = time.monotonic() + HEARTBEAT_S
        self.await_all("every member has sent a heartbeat", lambda _: time.monotonic() > due)

    def await_all(self, what, holds):
        deadline, waiting = time.monotonic() + PATIENCE_S, self.alive()
        while waiting and time.monotonic() < deadline:
            time.sleep(0.1)
            for workload in self.alive():
                workload.poll()
            waiting = [own for own in waiting if not own.has_failed and not holds(own)]
        for own in waiting:
            own.give_up(f"timed out waiting until {what}, with {own.done()} done of {own.sent}")
