"""A Quix Streams application that counts each key's messages: counter.py SERVERS STATE_DIR."""

import sys

from quixstreams import Application


def count(_, state):
    state.set("count", state.get("count", 0) + 1)
    return state.get("count")


app = Application(
    broker_address=sys.argv[1],
    consumer_group="counter",
    auto_offset_reset="earliest",
    state_dir=sys.argv[2],
    commit_interval=0.2,
    consumer_extra_config={"session.timeout.ms": 6000},
)
counts = app.dataframe(app.topic("clicks")).apply(count, stateful=True)
counts.to_topic(app.topic("counts"))
app.run()
