"""One Quix Streams process: exactly once, with RocksDB state and its changelog."""

from quixstreams import Application

from benchmarks.peers import job


def process_event(event, state):
    person = state.get("person") or {}
    transition = job.track_event(person, event)
    state.set("person", person)
    return transition


def main():
    options = job.start_job()
    app = Application(
        options.kafka,
        consumer_group=options.group,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        state_dir=options.directory / "state",
        # State is written once per key and checkpoint, so long checkpoints are fastest.
        commit_interval=5.0,
        producer_extra_config=job.LIBRDKAFKA_PRODUCER,
        consumer_extra_config=job.LIBRDKAFKA_CONSUMER,
        loglevel="WARNING",
    )
    transitions = app.dataframe(app.topic(options.source)).apply(process_event, stateful=True)
    transitions.filter(lambda transition: transition is not None).to_topic(app.topic(options.sink))
    app.run()


if __name__ == "__main__":
    main()
