"""A conventional Faust agent: one event at a time, at least once, with a table backed by a changelog."""

import faust

from benchmarks.peers import job


def main():
    options = job.start_job()
    app = faust.App(
        options.group,
        broker=f"kafka://{options.kafka}",
        datadir=options.directory / "state",
        # The faster of Faust's two stores.
        store="memory://",
        topic_partitions=job.PARTITIONS,
        topic_disable_leader=True,
        producer_linger=0.1,
        producer_max_batch_size=1 << 18,
        web_enabled=False,
    )
    people = app.Table("people", default=dict)
    transitions = app.topic(options.sink)

    @app.agent(app.topic(options.source, key_type=str, key_serializer="raw"))
    async def track(events):
        async for user, event in events.items():
            person = people[user]
            transition = job.track_event(person, event)
            people[user] = person
            if transition is not None:
                await transitions.send(key=user, value=transition)

    faust.Worker(app, loglevel="warning").execute_from_commandline()


if __name__ == "__main__":
    main()
