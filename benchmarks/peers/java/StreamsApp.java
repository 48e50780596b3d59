import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/** Kafka Streams: 2 threads, a store in memory with its changelog, and exactly once. */
public final class StreamsApp {
    private static final String STORE = "people";

    public static void main(String[] args) {
        Job.Options options = Job.startJob(args);
        Properties settings = new Properties();
        settings.put("bootstrap.servers", options.kafka());
        settings.put("application.id", options.group());
        settings.put("state.dir", options.directory().resolve("state").toString());
        settings.put("num.stream.threads", 2);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("commit.interval.ms", options.commitMs());
        settings.put("default.key.serde", Serdes.ByteArraySerde.class);
        settings.put("default.value.serde", Serdes.ByteArraySerde.class);
        Job.CONSUMER.forEach((name, value) -> settings.put(StreamsConfig.consumerPrefix(name), value));
        Job.PRODUCER.forEach((name, value) -> settings.put(StreamsConfig.producerPrefix(name), value));

        var people = Stores.keyValueStoreBuilder(
                Stores.inMemoryKeyValueStore(STORE), Serdes.ByteArray(), Serdes.ByteArray());
        Topology topology = new Topology()
                .addSource("events", options.source())
                .addProcessor("track", TrackProcessor::new, "events")
                .addStateStore(people, "track")
                .addSink("transitions", options.sink(), "track");
        KafkaStreams streams = new KafkaStreams(topology, settings);
        Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
        streams.start();
    }

    static final class TrackProcessor implements Processor<byte[], byte[], byte[], byte[]> {
        private ProcessorContext<byte[], byte[]> context;
        private KeyValueStore<byte[], byte[]> people;

        @Override
        public void init(ProcessorContext<byte[], byte[]> context) {
            this.context = context;
            people = context.getStateStore(STORE);
        }

        @Override
        public void process(Record<byte[], byte[]> record) {
            byte[] stored = people.get(record.key());
            Person person = stored == null ? new Person() : Person.fromBytes(stored);
            byte[] transition = Job.trackEvent(person, Event.parse(record.value()));
            people.put(record.key(), person.toBytes());
            if (transition != null) {
                context.forward(record.withValue(transition));
            }
        }
    }
}
