"""An application that is fed the numbers from 1, so that the test knows what it has to produce."""

import subprocess
import threading
from collections import Counter
from pathlib import Path

APPS = Path(__file__).parent / "apps"


class Lines:
    """Follows a file that another process appends to."""

    def __init__(self, path):
        self.path, self.read_bytes = path, 0
        path.touch()

    def take(self):
        with open(self.path, "rb") as file:
            file.seek(self.read_bytes)
            whole, newline, _ = file.read().rpartition(b"\n")
        self.read_bytes += len(whole + newline)
        return whole.decode(errors="replace").splitlines()


class Workload:
    """A subclass sends a number, notes its programs' results, and verifies them after a phase."""

    interval_s = 0.01

    def __init__(self, case, cluster):
        self.case, self.cluster, self.name = case, cluster, type(self).__name__
        self.step, self.is_planned, self.faults = "the start", True, []
        # The last number of all, and the first of this phase.
        self.sent, self.first = 0, 1
        # Each step's name, by the last number that was sent before it.
        self.steps = {0: self.step}
        self.processes, self.has_failed = {}, False
        self.is_fed, self.feeding, self.ended = True, threading.Lock(), threading.Event()

    def send(self, number):
        raise NotImplementedError

    def collect(self):
        """Reads what the programs have put out since the last call."""

    def done(self):
        """How many of the numbers have come all the way through."""
        raise NotImplementedError

    def verify(self):
        """Called when everything that was sent has come through."""
        raise NotImplementedError

    def is_ready(self):
        """Whether its groups have formed. Any later rebalance is a fault."""
        return self.done() > 0

    def before_step(self, index):
        pass

    def after_step(self):
        pass

    def begin_step(self, name):
        self.step = self.steps[self.sent] = name

    def expect_crashes(self):
        self.is_planned, self.first = False, self.sent + 1

    def may_store_twice(self):
        """For a Kafka producer that is not idempotent."""
        return self.case.handover_may_repeat or not self.is_planned

    def fault(self, text):
        self.faults.append(f"{self.step}: {text}")

    def give_up(self, text):
        """A fault after which nothing waits for this workload."""
        self.fault(text)
        self.has_failed = True

    def spawn(self, name, *command, **options):
        """Runs a program that must not exit. Returns its log."""
        log = Lines(self.case.dir / f"{name}.log")
        with open(log.path, "ab") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.processes[name] = self.case.spawn(*command, **streams | options), log.path
        return log

    def write_line(self, name, line):
        """For a program that was started with `stdin=PIPE, bufsize=0`."""
        self.processes[name][0].stdin.write(f"{line}\n".encode())

    def poll(self):
        self.collect()
        for name, (process, log) in self.processes.items():
            if process.poll() is not None and not self.has_failed:
                tail = log.read_text(errors="replace")[-1500:]
                self.give_up(f"{name} exited with {process.returncode}:\n{tail}")

    def repeat(self, work, interval_s=0):
        """Calls `work` in a thread until the test ends."""

        def run():
            try:
                while not self.has_failed and not self.ended.wait(interval_s):
                    work()
            except Exception as error:
                self.give_up(repr(error))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self.case.addCleanup(thread.join, 5)
        self.case.addCleanup(self.ended.set)

    def start_feeding(self):
        def send_next():
            with self.feeding:
                if not self.is_fed:
                    return
                self.sent += 1
            self.send(self.sent)

        self.repeat(send_next, self.interval_s)

    def feed(self, is_fed):
        """Once this has turned the feed off, `sent` stands still."""
        with self.feeding:
            self.is_fed = is_fed

    def compare(self, what, numbers, may_repeat=False):
        """Each number of this phase must be there once, and any other must be an earlier one."""
        found, due = Counter(numbers), range(self.first, self.sent + 1)
        wrong = {
            "lost": [number for number in due if not found[number]],
            "repeated": [] if may_repeat else [number for number in due if found[number] > 1],
            "never sent": [number for number in found if not 1 <= number <= self.sent],
        }
        for how, which in wrong.items():
            if which:
                step = self.steps[max((last for last in self.steps if last < which[0]), default=0)]
                self.fault(f"{what}: {len(which)} {how} of {len(due)}: {which[:10]}, from {step}")
