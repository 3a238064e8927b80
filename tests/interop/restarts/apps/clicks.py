"""A Quix Streams application that counts each key's clicks: clicks.py SERVERS EVENTS STATE_DIR.

It appends each count to EVENTS, and twice a second how many rebalances it has seen.
"""

import json
import sys

from quixstreams import Application

servers, events_path, state_dir = sys.argv[1:]
events = open(events_path, "a", buffering=1)


def count(_, key, _time, _headers, state):
    total = state.get("count", 0) + 1
    state.set("count", total)
    events.write(f"count {key.decode()} {total}\n")
    return total


def on_statistics(text):
    if group := json.loads(text).get("cgrp"):
        events.write(f"rebalances {group['rebalance_cnt']}\n")


app = Application(
    broker_address=servers,
    consumer_group="clicks",
    auto_offset_reset="earliest",
    state_dir=state_dir,
    # By default 5 s pass between commits, and most steps would meet none.
    commit_interval=0.5,
    consumer_extra_config={"statistics.interval.ms": 500, "stats_cb": on_statistics},
)
counts = app.dataframe(app.topic("clicks")).apply(count, stateful=True, metadata=True)
counts.to_topic(app.topic("click-counts"))
app.run()
