import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * SteadyProducer.java SERVERS TOPIC PARTITIONS RATE: creates the topic, and sends to it with the
 * default settings. It answers each line of standard input with the longest wait for a receipt
 * since the line before, in milliseconds. A send that fails ends it.
 */
public final class SteadyProducer {
    private static final AtomicLong LONGEST_NS = new AtomicLong();

    private SteadyProducer() {}

    public static void main(String[] args) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
        Map<String, Object> config = Map.of("bootstrap.servers", args[0]);
        try (var admin = Admin.create(config)) {
            var topic = new NewTopic(args[1], Optional.of(Integer.valueOf(args[2])), Optional.empty());
            admin.createTopics(List.of(topic)).all().get();
        }
        var bytes = new ByteArraySerializer();
        var producer = new KafkaProducer<>(config, bytes, bytes);
        new Thread(() -> send(producer, args[1], Long.parseLong(args[3]))).start();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        while (input.readLine() != null) {
            producer.flush();
            System.out.println(LONGEST_NS.getAndSet(0) / 1e6);
        }
        Runtime.getRuntime().halt(0);
    }

    private static void send(KafkaProducer<byte[], byte[]> producer, String topic, long rate) {
        var value = new byte[100];
        var dueNs = System.nanoTime();
        for (byte key = 0; ; key++) {
            dueNs += 1_000_000_000 / rate;
            LockSupport.parkNanos(dueNs - System.nanoTime());
            var sentNs = System.nanoTime();
            producer.send(new ProducerRecord<>(topic, new byte[] {key}, value), (receipt, error) -> {
                if (error != null) {
                    fail(error);
                }
                LONGEST_NS.accumulateAndGet(System.nanoTime() - sentNs, Math::max);
            });
        }
    }

    private static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }
}
