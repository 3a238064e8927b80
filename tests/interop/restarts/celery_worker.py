"""A Celery worker behind HAProxy, which has nothing to do during every other step."""

import os
import runpy
import sys
from unittest import mock

from rig import until

from . import sqs
from .workload import APPS, Lines, Workload


class CeleryWorker(Workload):
    """kombu does not survive a poll that is cut. Planned steps meet it as it is. Crashes meet it
    with the patch that the manual gives, and under a supervisor."""

    interval_s = 0.1

    def __init__(self, case, cluster):
        super().__init__(case, cluster)
        self.results, self.finished = Lines(case.dir / "celery.out"), []
        own = {"SQS_PORT": str(cluster.sqs_port), "RESULTS": str(self.results.path),
               "AWS_DEFAULT_REGION": "us-east-1"}
        case.enterContext(mock.patch.dict(os.environ, own))
        self.app = runpy.run_path(str(APPS / "chores.py"))["app"]
        case.addCleanup(self.app.close)
        self.start_worker()

    def start_worker(self):
        worker = "-m celery -A chores worker --pool threads --concurrency 4".split()
        env = os.environ | ({} if self.is_planned else {"PATCH_KOMBU": "1"})
        self.log = self.spawn("celery", sys.executable, *worker, cwd=APPS, env=env)
        self.worker = self.processes["celery"][0]

    def send(self, number):
        def is_sent():
            try:
                return self.app.send_task("chore", [number])
            except Exception as error:
                if self.is_planned:
                    self.fault(f"the sender got {error!r}")
                return None

        until("the task is sent", is_sent)

    def before_step(self, index):
        self.feed(index % 2 == 1)

    def expect_crashes(self):
        super().expect_crashes()
        client = sqs.client(self.cluster.sqs_port)
        sqs.shorten_visibility(client, client.get_queue_url(QueueName="celery")["QueueUrl"])
        self.worker.kill()
        self.worker.wait()
        self.start_worker()

    def poll(self):
        if self.is_planned:
            super().poll()
            return
        self.collect()
        if self.worker.poll() is not None:
            self.start_worker()

    def collect(self):
        self.finished += map(int, self.results.take())
        for line in self.log.take():
            if self.is_planned and ("ERROR/" in line or "CRITICAL/" in line):
                self.fault(f"the worker said: {line}")

    def done(self):
        return len(set(self.finished))

    def verify(self):
        self.compare("the worker", self.finished, may_repeat=not self.is_planned)
