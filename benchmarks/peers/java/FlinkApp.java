import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.Properties;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.serialization.AbstractDeserializationSchema;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.producer.ProducerRecord;

/** Flink in one JVM: parallelism 2, heap state, object reuse, and exactly once with checkpoints on disk. */
public final class FlinkApp {
    public static void main(String[] args) throws Exception {
        Job.Options options = Job.startJob(args);
        Configuration settings = Configuration.fromMap(Map.of(
                "parallelism.default", "2",
                "state.backend.type", "hashmap",
                "pipeline.object-reuse", "true",
                // Fail instead of falling back to Kryo, which is slow.
                "pipeline.generic-types", "false",
                "execution.checkpointing.interval", options.commitMs() + " ms",
                "execution.checkpointing.dir", options.directory().resolve("checkpoints").toUri().toString(),
                "io.tmp.dirs", options.directory().toString(),
                // A restart would add to the totals twice.
                "restart-strategy.type", "none"));
        StreamExecutionEnvironment flink = StreamExecutionEnvironment.createLocalEnvironment(settings);
        flink.fromSource(buildSource(options), WatermarkStrategy.noWatermarks(), "events")
                .keyBy(event -> event.user)
                .process(new TrackFunction())
                .sinkTo(buildSink(options));
        flink.execute(options.group());
    }

    private static KafkaSource<Event> buildSource(Job.Options options) {
        return KafkaSource.<Event>builder()
                .setBootstrapServers(options.kafka())
                .setGroupId(options.group())
                .setTopics(options.source())
                .setProperties(toProperties(Job.CONSUMER))
                .setValueOnlyDeserializer(new EventDeserializer())
                .build();
    }

    private static KafkaSink<Tuple2<String, byte[]>> buildSink(Job.Options options) {
        String topic = options.sink();
        return KafkaSink.<Tuple2<String, byte[]>>builder()
                .setBootstrapServers(options.kafka())
                .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
                .setTransactionalIdPrefix(options.group())
                .setKafkaProducerConfig(toProperties(Job.PRODUCER))
                // Flink's default exceeds the broker's transaction.max.timeout.ms.
                .setProperty("transaction.timeout.ms", "600000")
                .setRecordSerializer((transition, context, time) ->
                        new ProducerRecord<>(topic, transition.f0.getBytes(StandardCharsets.UTF_8), transition.f1))
                .build();
    }

    private static Properties toProperties(Map<String, String> values) {
        Properties properties = new Properties();
        properties.putAll(values);
        return properties;
    }

    static final class EventDeserializer extends AbstractDeserializationSchema<Event> {
        @Override
        public Event deserialize(byte[] record) {
            return Event.parse(record);
        }
    }

    static final class TrackFunction extends KeyedProcessFunction<String, Event, Tuple2<String, byte[]>> {
        private transient ValueState<Person> state;

        @Override
        public void open(OpenContext context) {
            state = getRuntimeContext().getState(new ValueStateDescriptor<>("person", Person.class));
        }

        @Override
        public void processElement(Event event, Context context, Collector<Tuple2<String, byte[]>> out)
                throws Exception {
            Person stored = state.value();
            Person person = stored == null ? new Person() : stored;
            byte[] transition = Job.trackEvent(person, event);
            state.update(person);
            if (transition != null) {
                out.collect(Tuple2.of(event.user, transition));
            }
        }
    }
}
