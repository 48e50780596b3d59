"""The event processing that the Python peers share, so that they differ only in their framework.

The job is the minimum that gives the correct result. It assumes that events are valid, unique and ordered, and it
emits no timeouts. Ad counts are persisted in each person's state, which avoids a second store and a repartition
topic; their totals are kept in memory and saved at exit.
`java/Job.java` is the same job for the JVM peers.
"""

import argparse
import atexit
import json
from collections import Counter
from datetime import datetime
from pathlib import Path

STEPS = ("session", "lead", "opportunity", "complete")
WINDOW_S = LOOKBACK_S = 30 * 86_400
PARTITIONS = 8
AD_COUNTS_FILE = "ad-counts.json"
LIBRDKAFKA_PRODUCER = {"linger.ms": "100", "compression.type": "lz4"}
# By default librdkafka pauses for a second whenever its fetch queue is full.
LIBRDKAFKA_CONSUMER = {"fetch.queue.backoff.ms": "10"}

ad_totals = Counter()


def start_job():
    """Return the command-line options, and register an exit handler that saves the ad totals."""
    parser = argparse.ArgumentParser()
    for name in ("kafka", "group", "source", "sink"):
        parser.add_argument(name)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    atexit.register(save_totals, options.directory)
    return options


def save_totals(directory):
    (directory / AD_COUNTS_FILE).write_text(json.dumps(ad_totals))


def build_conversion_key(ad, product):
    return ad + "/" + product


def track_event(person, event):
    """Update `person`, a dictionary that starts empty, and return the event's transition or None."""
    time_s = datetime.fromisoformat(event["timestamp"]).timestamp()
    event_type = event["type"]
    if event_type == "signup_state":
        return _advance_funnel(person, event, time_s)
    if event_type == "ad_click":
        person.update(ad=event["ad"], click_time_s=time_s, products=[])
        _increment_ad_count(person, event["ad"])
    elif event_type == "purchase" and "ad" in person:
        product = event["product"]
        if time_s - person["click_time_s"] <= LOOKBACK_S and product not in person["products"]:
            person["products"].append(product)
            _increment_ad_count(person, build_conversion_key(person["ad"], product))
    return None


def _advance_funnel(person, event, time_s):
    depth = person.get("depth", 0)
    if depth and (depth == len(STEPS) or time_s - person["entry_time_s"] > WINDOW_S):
        depth = 0
    if event["state"] != STEPS[depth]:
        return None
    if not depth:
        person.update(entry_time_s=time_s, device=event["device"])
    transition = {
        "id": event["event_id"],
        "funnel": "signup",
        "user_id": event["user_id"],
        "from": STEPS[depth - 1] if depth else None,
        "to": STEPS[depth],
        "timestamp": event["timestamp"],
        "wait_s": time_s - person["last_step_time_s"] if depth else None,
        "segment": {"device": person["device"]},
        "retracted": False,
    }
    person.update(depth=depth + 1, last_step_time_s=time_s)
    return transition


def _increment_ad_count(person, key):
    counts = person.setdefault("ad_counts", {})
    counts[key] = counts.get(key, 0) + 1
    ad_totals[key] += 1
