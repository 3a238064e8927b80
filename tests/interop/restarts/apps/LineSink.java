import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.sink.SinkConnector;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.sink.SinkTask;

/** Appends each record's value to a "file", as a line. */
public final class LineSink extends SinkConnector {
    private Map<String, String> config;

    @Override public String version() { return "1"; }
    @Override public ConfigDef config() { return new ConfigDef(); }
    @Override public Class<Writer> taskClass() { return Writer.class; }
    @Override public List<Map<String, String>> taskConfigs(int most) { return List.of(config); }
    @Override public void start(Map<String, String> given) { config = given; }
    @Override public void stop() {}

    public static final class Writer extends SinkTask {
        private Path file;

        @Override public String version() { return "1"; }
        @Override public void start(Map<String, String> config) { file = Path.of(config.get("file")); }
        @Override public void stop() {}

        @Override
        public void put(Collection<SinkRecord> records) {
            var lines = records.stream().map(record -> record.value().toString()).toList();
            try {
                Files.write(file, lines, StandardOpenOption.APPEND);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }
    }
}
