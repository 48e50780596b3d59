import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.LocalDate;

/** The fields that the job uses. They are public so that Flink serializes them without Kryo. */
public final class Event {
    static final JsonFactory JSON = new JsonFactory();

    public String type, id, timestamp, user, device;
    /** The state, the ad or the product. */
    public String name;

    /** Jackson's streaming parser skips the other fields without allocating strings. */
    static Event parse(byte[] record) {
        Event event = new Event();
        try (JsonParser parser = JSON.createParser(record)) {
            parser.nextToken();
            for (String field; (field = parser.nextFieldName()) != null; ) {
                parser.nextToken();
                switch (field) {
                    case "type" -> event.type = parser.getText();
                    case "event_id" -> event.id = parser.getText();
                    case "timestamp" -> event.timestamp = parser.getText();
                    case "user_id" -> event.user = parser.getText();
                    case "device" -> event.device = parser.getText();
                    case "state", "ad", "product" -> event.name = parser.getText();
                    default -> parser.skipChildren();
                }
            }
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        return event;
    }

    /** Assumes UTC with milliseconds, because Instant.parse would cost as much as parsing the JSON. */
    long parseTimeMs() {
        long days = LocalDate.of(parseDigits(0, 4), parseDigits(5, 7), parseDigits(8, 10)).toEpochDay();
        long minutes = (days * 24 + parseDigits(11, 13)) * 60 + parseDigits(14, 16);
        return (minutes * 60 + parseDigits(17, 19)) * 1000 + parseDigits(20, 23);
    }

    private int parseDigits(int start, int end) {
        return Integer.parseInt(timestamp, start, end, 10);
    }
}
