import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.LongAdder;

/** The JVM implementation of job.py, and the client settings that the JVM peers share. */
final class Job {
    static final Map<String, String> CONSUMER =
            Map.of("isolation.level", "read_committed", "max.poll.records", "5000");
    static final Map<String, String> PRODUCER =
            Map.of("compression.type", "lz4", "linger.ms", "100", "batch.size", "262144");

    private static final String[] STEPS = {"session", "lead", "opportunity", "complete"};
    private static final long WINDOW_MS = 30 * 86_400_000L, LOOKBACK_MS = WINDOW_MS;
    private static final Map<String, LongAdder> AD_TOTALS = new ConcurrentHashMap<>();
    /** Interns the names in person state, to reduce heap usage. */
    private static final Map<String, String> NAMES = new ConcurrentHashMap<>();

    record Options(String kafka, String group, String source, String sink, Path directory, long commitMs) {}

    /** Returns the command-line options, and registers a shutdown hook that saves the ad totals. */
    static Options startJob(String[] args) {
        Path directory = Path.of(args[4]);
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                new ObjectMapper().writeValue(directory.resolve("ad-counts.json").toFile(), AD_TOTALS);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }));
        return new Options(args[0], args[1], args[2], args[3], directory, Long.parseLong(args[5]));
    }

    /** Updates the person, and returns the event's transition as JSON, or null. */
    static byte[] trackEvent(Person person, Event event) {
        long timeMs = event.parseTimeMs();
        if (event.type.equals("signup_state")) {
            return advanceFunnel(person, event, timeMs);
        }
        if (event.type.equals("ad_click")) {
            person.clickTimeMs = timeMs;
            person.lastClickIndex = person.adKeys.length;
            incrementAdCount(person, event.name);
        } else if (event.type.equals("purchase") && person.lastClickIndex >= 0) {
            String key = person.adKeys[person.lastClickIndex] + "/" + event.name;
            boolean isFirstPurchase = Arrays.asList(person.adKeys).lastIndexOf(key) < person.lastClickIndex;
            if (timeMs - person.clickTimeMs <= LOOKBACK_MS && isFirstPurchase) {
                incrementAdCount(person, key);
            }
        }
        return null;
    }

    private static byte[] advanceFunnel(Person person, Event event, long timeMs) {
        boolean isClosed = person.depth == STEPS.length || timeMs - person.entryTimeMs > WINDOW_MS;
        int depth = isClosed ? 0 : person.depth;
        if (!event.name.equals(STEPS[depth])) {
            return null;
        }
        if (depth == 0) {
            person.entryTimeMs = timeMs;
            person.device = internName(event.device);
        }
        byte[] transition = encodeTransition(person, event, depth, timeMs - person.lastStepTimeMs);
        person.depth = depth + 1;
        person.lastStepTimeMs = timeMs;
        return transition;
    }

    private static byte[] encodeTransition(Person person, Event event, int depth, long durationMs) {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream(256);
        try (JsonGenerator json = Event.JSON.createGenerator(bytes)) {
            json.writeStartObject();
            json.writeStringField("id", event.id);
            json.writeStringField("funnel", "signup");
            json.writeStringField("user_id", event.user);
            json.writeStringField("from", depth == 0 ? null : STEPS[depth - 1]);
            json.writeStringField("to", STEPS[depth]);
            json.writeStringField("timestamp", event.timestamp);
            if (depth == 0) {
                json.writeNullField("wait_s");
            } else {
                json.writeNumberField("wait_s", durationMs / 1000.0);
            }
            json.writeObjectFieldStart("segment");
            json.writeStringField("device", person.device);
            json.writeEndObject();
            json.writeBooleanField("retracted", false);
            json.writeEndObject();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        return bytes.toByteArray();
    }

    private static void incrementAdCount(Person person, String key) {
        person.adKeys = Arrays.copyOf(person.adKeys, person.adKeys.length + 1);
        person.adKeys[person.adKeys.length - 1] = internName(key);
        AD_TOTALS.computeIfAbsent(key, unused -> new LongAdder()).increment();
    }

    private static String internName(String name) {
        return NAMES.computeIfAbsent(name, key -> key);
    }
}
