"""Pathway on 2 threads, with no recovery, and a simpler job that suits its tables.

It tracks no funnel position: every state is emitted as a transition from the previous step, with no duration.
Clicks are counted by a group-by, and purchases are joined to each person's last click.
"""

import pathway as pw

from benchmarks.peers import job


class EventSchema(pw.Schema):
    type: str
    event_id: str
    timestamp: str
    user_id: str
    device: str
    state: str = pw.column_definition(default_value="")
    ad: str = pw.column_definition(default_value="")
    product: str = pw.column_definition(default_value="")


def build_transitions(events):
    source = None
    for previous_step, step in zip(job.STEPS, job.STEPS[1:], strict=False):
        source = pw.if_else(pw.this.state == step, previous_step, source)
    return events.filter(pw.this.type == "signup_state").select(
        pw.this.event_id,
        pw.this.user_id,
        pw.this.timestamp,
        pw.this.device,
        funnel="signup",
        to=pw.this.state,
        retracted=False,
        **{"from": source},
    )


def build_ad_counts(events):
    clicks = events.filter(pw.this.type == "ad_click")
    last_clicks = clicks.groupby(pw.this.user_id).reduce(
        pw.this.user_id, ad=pw.reducers.argmax(pw.this.timestamp, pw.this.ad)
    )
    purchases = events.filter(pw.this.type == "purchase")
    credited = purchases.join(last_clicks, pw.left.user_id == pw.right.user_id)
    keys = clicks.select(key=pw.this.ad).concat_reindex(
        credited.select(key=job.build_conversion_key(pw.right.ad, pw.left.product))
    )
    return keys.groupby(pw.this.key).reduce(pw.this.key, count=pw.reducers.count())


def update_ad_total(key, row, time, is_addition):
    job.ad_totals[row["key"]] += row["count"] if is_addition else -row["count"]


def main():
    options = job.start_job()
    broker_config = {"bootstrap.servers": options.kafka}
    consumer_config = {"group.id": options.group, "auto.offset.reset": "earliest", **job.LIBRDKAFKA_CONSUMER}
    events = pw.io.kafka.read(
        broker_config | consumer_config,
        options.source,
        schema=EventSchema,
        format="json",
        autocommit_duration_ms=500,
        # Without a limit, Pathway would read the whole backlog into memory.
        max_backlog_size=200_000,
    )
    transitions = build_transitions(events)
    pw.io.kafka.write(
        transitions, broker_config | job.LIBRDKAFKA_PRODUCER, options.sink, key=transitions.user_id
    )
    # Pathway's engine runs no exit handlers when it is stopped, so save the totals on every change.
    pw.io.subscribe(
        build_ad_counts(events), update_ad_total, on_time_end=lambda _: job.save_totals(options.directory)
    )
    pw.run(monitoring_level=pw.MonitoringLevel.NONE)


if __name__ == "__main__":
    main()
