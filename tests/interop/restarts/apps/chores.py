"""A Celery application with the default transport options. Each task adds its number to a file."""

import os

from celery import Celery
from kombu.transport.SQS import Channel

if os.environ.get("PATCH_KOMBU"):
    # tests/interop/tasks.py says why.
    unpatched = Channel._on_messages_ready
    Channel._on_messages_ready = lambda *given: unpatched(*given[:-1], given[-1] or {})

app = Celery(broker=f"sqs://key:secret@127.0.0.1:{os.environ['SQS_PORT']}")
app.conf.task_acks_late = True


@app.task(name="chore")
def chore(number):
    with open(os.environ["RESULTS"], "a") as results:
        results.write(f"{number}\n")
