import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;

/** One person's state. The fields are public so that Flink serializes them without Kryo. */
public final class Person {
    private static final String[] NO_KEYS = {};

    public long entryTimeMs, lastStepTimeMs, clickTimeMs;
    public int depth;
    public String device = "";
    /** The key of each ad count that this person incremented, in order. */
    public String[] adKeys = NO_KEYS;
    /** The index of the last click in {@code adKeys}. Later entries are that click's conversions. */
    public int lastClickIndex = -1;

    /** Serializes this state for the byte stores of Kafka Streams. */
    byte[] toBytes() {
        byte[] strings = (device + "\n" + String.join("\n", adKeys)).getBytes(StandardCharsets.UTF_8);
        return ByteBuffer.allocate(3 * Long.BYTES + 2 * Integer.BYTES + strings.length)
                .putLong(entryTimeMs).putLong(lastStepTimeMs).putLong(clickTimeMs)
                .putInt(depth).putInt(lastClickIndex).put(strings)
                .array();
    }

    static Person fromBytes(byte[] bytes) {
        Person person = new Person();
        ByteBuffer buffer = ByteBuffer.wrap(bytes);
        person.entryTimeMs = buffer.getLong();
        person.lastStepTimeMs = buffer.getLong();
        person.clickTimeMs = buffer.getLong();
        person.depth = buffer.getInt();
        person.lastClickIndex = buffer.getInt();
        String strings = new String(bytes, buffer.position(), buffer.remaining(), StandardCharsets.UTF_8);
        int deviceEnd = strings.indexOf('\n');
        person.device = strings.substring(0, deviceEnd);
        person.adKeys = person.lastClickIndex < 0 ? NO_KEYS : strings.substring(deviceEnd + 1).split("\n");
        return person;
    }
}
