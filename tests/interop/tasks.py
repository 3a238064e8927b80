"""The Celery application of test_sqs.py. Each task leaves a file."""

import os
from pathlib import Path

from celery import Celery
from kombu.transport.SQS import Channel

# kombu 5.7 turns a poll that was cut, or answered with a 5xx, into an empty list, and then reads
# that as a dict. The error ends the worker's polling for good, whoever the server is.
on_messages_ready = Channel._on_messages_ready
Channel._on_messages_ready = lambda channel, url, name, answer: on_messages_ready(
    channel, url, name, answer or {}
)

app = Celery(broker=f"sqs://key:secret@127.0.0.1:{os.environ['SQS_PORT']}")
app.conf.task_acks_late = True
app.conf.broker_transport_options = {"visibility_timeout": 5, "wait_time_seconds": 2}


@app.task(bind=True, name="note")
def note(self, number):
    if number % 5 == 0 and self.request.retries == 0:
        raise self.retry(countdown=0.2)
    Path(os.environ["DONE_DIR"], str(number)).touch()
