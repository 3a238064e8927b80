import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.stream.Collectors;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.Produced;

/**
 * Orders.java SERVERS EVENTS STATE_DIR: produces each "KEY VALUE" line of standard input, reads the
 * orders with two consumers, and counts them with Streams. What each sees is a line in EVENTS.
 */
public final class Orders {
    private final String servers;
    private final PrintStream events;

    private Orders(String servers, PrintStream events) {
        this.servers = servers;
        this.events = events;
    }

    public static void main(String[] args) throws IOException {
        var orders = new Orders(args[0], new PrintStream(new FileOutputStream(args[1], true), true));
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        for (var name : List.of("first", "second")) {
            new Thread(() -> orders.consume(name)).start();
        }
        orders.count(args[2]);
        orders.produce();
        Runtime.getRuntime().halt(0);
    }

    private Properties config(Map<String, String> own) {
        var config = new Properties();
        config.put("bootstrap.servers", servers);
        config.putAll(own);
        return config;
    }

    private void produce() throws IOException {
        var strings = new StringSerializer();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        try (var producer = new KafkaProducer<>(config(Map.of()), strings, strings)) {
            for (var line = input.readLine(); line != null; line = input.readLine()) {
                var order = line.split(" ");
                producer.send(new ProducerRecord<>("orders", order[0], order[1]), (receipt, error) ->
                    events.println(error == null ? "receipt " + order[1] : "the producer got " + error));
            }
        }
    }

    private void consume(String name) {
        var strings = new StringDeserializer();
        var config = config(Map.of(
            "group.id", "billing", "auto.offset.reset", "earliest", "enable.auto.commit", "false"));
        try (var consumer = new KafkaConsumer<>(config, strings, strings)) {
            consumer.subscribe(List.of("orders"), new ConsumerRebalanceListener() {
                @Override
                public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
                    report(partitions);
                }

                @Override
                public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
                    report(List.of());
                }

                private void report(Collection<TopicPartition> owned) {
                    var names = owned.stream().map(Object::toString).collect(Collectors.joining(" "));
                    var generation = consumer.groupMetadata().generationId();
                    events.println("member " + name + " " + generation + " " + names);
                }
            });
            while (true) {
                try {
                    var records = consumer.poll(Duration.ofMillis(200));
                    records.forEach(record -> events.println("consumed " + record.value()));
                    if (!records.isEmpty()) {
                        consumer.commitSync();
                    }
                } catch (KafkaException error) {
                    events.println("error " + name + " " + error);
                }
            }
        }
    }

    private void count(String stateDir) {
        var strings = Serdes.String();
        var builder = new StreamsBuilder();
        builder.stream("orders", Consumed.with(strings, strings))
            // Unlike groupByKey, this goes through a repartition topic.
            .groupBy((customer, order) -> customer, Grouped.with(strings, strings))
            .count()
            .toStream()
            .peek((customer, count) -> events.println("count " + customer + " " + count))
            .mapValues(count -> count.toString())
            .to("order-counts", Produced.with(strings, strings));
        // By default 30 s pass between commits, and most steps would meet none.
        var streams = new KafkaStreams(builder.build(), config(Map.of(
            "application.id", "counter", "state.dir", stateDir, "commit.interval.ms", "500")));
        streams.setStateListener((state, before) -> events.println("streams " + state));
        streams.start();
    }
}
