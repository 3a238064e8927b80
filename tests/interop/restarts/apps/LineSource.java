import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/** Copies the lines of a growing "file" to a "topic". A task starts from the committed offset. */
public final class LineSource extends SourceConnector {
    private Map<String, String> config;

    @Override public String version() { return "1"; }
    @Override public ConfigDef config() { return new ConfigDef(); }
    @Override public Class<Reader> taskClass() { return Reader.class; }
    @Override public List<Map<String, String>> taskConfigs(int most) { return List.of(config); }
    @Override public void start(Map<String, String> given) { config = given; }
    @Override public void stop() {}

    public static final class Reader extends SourceTask {
        private Map<String, String> file;
        private String topic;
        private int position;

        @Override public String version() { return "1"; }
        @Override public void stop() {}

        @Override
        public void start(Map<String, String> config) {
            file = Map.of("file", config.get("file"));
            topic = config.get("topic");
            var committed = context.offsetStorageReader().offset(file);
            position = committed == null ? 0 : ((Number) committed.get("position")).intValue();
        }

        @Override
        public List<SourceRecord> poll() throws InterruptedException {
            Thread.sleep(20);
            var records = new ArrayList<SourceRecord>();
            try {
                var text = Files.readString(Path.of(file.get("file")));
                for (int end; (end = text.indexOf('\n', position)) >= 0; position = end + 1) {
                    var line = text.substring(position, end);
                    var offset = Map.of("position", end + 1);
                    records.add(new SourceRecord(
                        file, offset, topic, Schema.STRING_SCHEMA, line, Schema.STRING_SCHEMA, line));
                }
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            return records;
        }
    }
}
