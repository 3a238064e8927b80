"""boto3 with its default retries, behind HAProxy: a stream of jobs, and jobs that are held."""

import os
import time
from itertools import product

import boto3
from botocore.exceptions import BotoCoreError, ClientError
from rig import until

from .workload import Workload

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
HOUR_S = 3600
UNEXTENDED_S = 10
# A receive whose answer a crash has cut holds its jobs for this long.
CRASH_VISIBILITY_S = 3


def client(port):
    return boto3.client("sqs", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}",
                        aws_access_key_id="any", aws_secret_access_key="any")


def create_queue(sqs, name, **attributes):
    return sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]


def shorten_visibility(sqs, url):
    attributes = {"VisibilityTimeout": str(CRASH_VISIBILITY_S)}
    sqs.set_queue_attributes(QueueUrl=url, Attributes=attributes)


def insist(workload, call):
    """Makes a call until it works. An error is a fault unless nodes are crashing."""
    for _ in range(100):
        try:
            return call()
        except (BotoCoreError, ClientError) as error:
            if workload.is_planned:
                workload.fault(repr(error))
        time.sleep(0.2)
    return call()


class SqsJobs(Workload):
    """Sends, long polls and deletes. The visibility is so long that a lost answer loses its job."""

    interval_s = 0.05

    def __init__(self, case, cluster):
        super().__init__(case, cluster)
        self.sqs, self.deleted = client(cluster.sqs_port), []
        self.url = create_queue(self.sqs, "jobs", VisibilityTimeout=str(HOUR_S))
        self.repeat(self.work)

    def call(self, method, **arguments):
        return insist(self, lambda: method(QueueUrl=self.url, **arguments))

    def send(self, number):
        self.call(self.sqs.send_message, MessageBody=str(number))

    def work(self):
        answer = self.call(self.sqs.receive_message, WaitTimeSeconds=2, MaxNumberOfMessages=10)
        for job in answer.get("Messages", []):
            self.call(self.sqs.delete_message, ReceiptHandle=job["ReceiptHandle"])
            self.deleted.append(int(job["Body"]))

    def expect_crashes(self):
        super().expect_crashes()
        shorten_visibility(self.sqs, self.url)

    def done(self):
        return len(set(self.deleted))

    def verify(self):
        self.compare("the worker", self.deleted, may_repeat=not self.is_planned)


class HeldJobs(Workload):
    """Takes more jobs just before each step, and holds them all for an hour. None may come again,
    and at the end of the phase their first handles must extend and delete them."""

    def __init__(self, case, cluster):
        super().__init__(case, cluster)
        self.sqs = client(cluster.sqs_port)
        self.fifo = create_queue(self.sqs, "held.fifo", FifoQueue="true")
        self.extended, self.plain = (create_queue(self.sqs, name) for name in ("extended", "plain"))
        self.handles = {url: {} for url in (self.fifo, self.extended, self.plain)}
        self.unextended_end = 0

    def start_feeding(self):
        """It sends only before a step."""

    def done(self):
        """No job comes through, so it never keeps the scenario waiting."""
        return self.sent + 1

    def receive(self, url, visibility_s):
        answer = self.sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10,
                                          VisibilityTimeout=visibility_s)
        jobs = {job["Body"]: job["ReceiptHandle"] for job in answer.get("Messages", [])}
        if again := sorted(jobs.keys() & self.handles[url].keys()):
            self.fault(f"{url}: the held jobs {again} went to a second worker")
        return {body: handle for body, handle in jobs.items() if body not in again}

    def extend(self, url, handle):
        self.sqs.change_message_visibility(QueueUrl=url, ReceiptHandle=handle,
                                           VisibilityTimeout=HOUR_S)

    def hold(self, url, count, visibility_s):
        """Returns the new handles."""
        bodies, taken = [str(self.sent + n + 1) for n in range(count)], {}
        self.sent += count
        for body in bodies:
            own = {"MessageGroupId": body, "MessageDeduplicationId": body}
            self.sqs.send_message(QueueUrl=url, MessageBody=body, **own if url == self.fifo else {})

        def has_all():
            taken.update(self.receive(url, visibility_s))
            return taken.keys() >= set(bodies)

        until("the new jobs are received", has_all)
        self.handles[url] |= taken
        return taken.values()

    def before_step(self, index):
        # A crash may lose a plain lease of its last moments.
        if self.is_planned:
            self.hold(self.plain, 2, HOUR_S)
        for handle in self.hold(self.extended, 2, UNEXTENDED_S):
            self.extend(self.extended, handle)
        self.unextended_end = time.monotonic() + UNEXTENDED_S
        self.hold(self.fifo, 2 if index else 10, HOUR_S)

    def after_step(self):
        for url in self.handles:
            if strays := self.receive(url, HOUR_S):
                self.fault(f"{url}: the deleted jobs {sorted(strays)} came again")

    def delete(self, url, handle):
        self.sqs.delete_message(QueueUrl=url, ReceiptHandle=handle)

    def verify(self):
        until("a lost extension would show", lambda: time.monotonic() > self.unextended_end)
        self.after_step()
        for url, handles in self.handles.items():
            refusals = {}
            for (body, handle), use in product(handles.items(), (self.extend, self.delete)):
                try:
                    use(url, handle)
                except ClientError as error:
                    refusals.setdefault(str(error), []).append(body)
            for error, bodies in refusals.items():
                self.fault(f"{url}: the first handles of the jobs {bodies} are refused: {error}")
            handles.clear()
            names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
            left = self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=names)["Attributes"]
            if list(left.values()) != ["0", "0"]:
                self.fault(f"{url}: jobs are left after their deletes: {left}")
