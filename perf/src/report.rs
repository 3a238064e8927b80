//! Results as tables and JSON.

use crate::measure::Measurement;
use crate::suite::Figures;

pub type Row = Vec<(&'static str, f64)>;

pub fn show(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2} M", value / 1e6),
        1e4.. => format!("{:.0} k", value / 1e3),
        _ if value >= 100.0 || value.fract() == 0.0 => format!("{value:.0}"),
        _ => format!("{value:.2}"),
    }
}

/// A Markdown table, padded so that it also reads well as it is.
fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    let width = |at: usize| {
        rows.iter().map(|row| row[at].chars().count()).fold(header[at].len(), usize::max)
    };
    let line = |cell: &dyn Fn(usize) -> String| {
        (0..header.len()).map(|at| format!("| {:1$} ", cell(at), width(at))).collect::<String>()
            + "|\n"
    };
    let head = line(&|at| header[at].to_owned()) + &line(&|at| "-".repeat(width(at)));
    rows.iter().fold(head, |text, row| text + &line(&|at| row[at].clone()))
}

pub fn rows(rows: &[Row], json: bool) -> String {
    if json {
        let object = |row: &Row| {
            row.iter().map(|(name, value)| (*name, *value)).collect::<serde_json::Value>()
        };
        return format!("{}\n", rows.iter().map(object).collect::<serde_json::Value>());
    }
    let header: Vec<_> = rows.iter().take(1).flatten().map(|(name, _)| *name).collect();
    table(
        &header,
        &rows
            .iter()
            .map(|row| row.iter().map(|(_, value)| show(*value)).collect())
            .collect::<Vec<_>>(),
    )
}

pub fn measurements(measurements: &[(String, Measurement)], json: bool) -> String {
    if json {
        let line = |(name, measurement): &(String, Measurement)| {
            let mut object = serde_json::json!(measurement);
            object["run"] = name.as_str().into();
            format!("{object}\n")
        };
        return measurements.iter().map(line).collect();
    }
    let row = |(name, m): &(String, Measurement)| {
        let (latency, e2e) = (
            m.latency.map(|q| [q.p50_us, q.p99_us, q.max_us]),
            m.end_to_end.map(|q| [q.p50_us, q.p99_us]),
        );
        let latencies =
            (0..3).map(|at| latency.map(|q| q[at])).chain((0..2).map(|at| e2e.map(|q| q[at])));
        let figures = [Some(m.rate), Some(m.mb_per_s)]
            .into_iter()
            .chain(latencies.map(|us| us.map(|us| us as f64)));
        let figures = figures.chain([
            m.broker_cpu_ns_per_message,
            m.broker_peak_rss_mib,
            Some(m.generator_busy),
        ]);
        [name.clone()]
            .into_iter()
            .chain(figures.map(|figure| figure.map_or("-".to_owned(), show)))
            .collect()
    };
    let header = [
        "run",
        "msgs/s",
        "MB/s",
        "p50 us",
        "p99 us",
        "max us",
        "e2e p50",
        "e2e p99",
        "CPU ns/msg",
        "RSS MiB",
        "generator",
    ];
    let warnings = measurements
        .iter()
        .filter_map(|(name, m)| Some(format!("warning ({name}): {}\n", m.warning?)));
    table(&header, &measurements.iter().map(row).collect::<Vec<_>>())
        + &warnings.collect::<String>()
}

const REDIS: &str = "Redis, fsync always";

/// The workload and its unit, our figure, what it is held against and that figure, and the ratio
/// to reach: at least this if it is positive, and at most if it is negative.
#[rustfmt::skip]
const TARGETS: [(&str, &str, &str, &str, f64); 14] = [
    ("Publish, 100 B, 4 partitions (msgs/s)", "publish.rate", REDIS, "redis.publish", 8.0),
    ("The same over 1,000 partitions", "scattered.rate", "4 partitions", "publish.rate", 0.5),
    ("Publish, 1 KiB (MB/s)", "publish_1k.mb_per_s", "fio, 1 MiB synced", "fio.mb_per_s", 0.9),
    ("Publish, 64 KiB (MB/s)", "publish_64k.mb_per_s", "fio, 1 MiB synced", "fio.mb_per_s", 0.9),
    ("Drain, window 16,384 (msgs/s)", "drain.rate", "Redis's publishes", "redis.publish", 8.0),
    ("Drain, default window, one ACK each", "drain_each.rate", "Redis's drain", "redis.drain", 4.0),
    ("One publish at a time, p50 (us)", "single.p50_us", REDIS, "redis.p50_us", -0.9),
    ("One publish at a time, p99 (us)", "single.p99_us", REDIS, "redis.p99_us", -0.9),
    ("Publish to delivery at half load, p99 (us)", "delivery.p99_us", "fio, 64 KiB synced", "fio.64k_us", -10.0),
    ("The same beside a backlog's reader", "delivery_disturbed.p99_us", "undisturbed", "delivery.p99_us", -2.0),
    ("Three nodes on one machine (msgs/s)", "cluster.rate", "one node", "publish.rate", 0.25),
    ("Partition on another core (CPU ns/msg)", "other_core.cpu_ns", "on the same core", "same_core.cpu_ns", -1.25),
    ("Rust client, publish (msgs/s)", "client_publish.rate", "the generator", "publish.rate", 0.5),
    ("Rust client, drain (msgs/s)", "client_drain.rate", "the generator", "drain.rate", 0.5),
];

pub fn targets(figures: &Figures, nats: &str) -> String {
    let verdict = |met: bool| if met { "met" } else { "missed" }.to_owned();
    let mut rows = Vec::new();
    for (workload, ours, against, theirs, target) in TARGETS {
        let Some(ours) = figures.median(ours) else { continue };
        let (theirs, bound) = (
            figures.median(theirs),
            format!("{} {}", if target > 0.0 { ">=" } else { "<=" }, target.abs()),
        );
        let judged = theirs.map(|theirs| {
            [
                show(theirs),
                format!("{:.2}", ours / theirs),
                verdict(ours / theirs * target.signum() >= target),
            ]
        });
        let [theirs, ratio, met] = judged.unwrap_or_default();
        rows.push(vec![
            workload.to_owned(),
            show(ours),
            against.to_owned(),
            theirs,
            ratio,
            bound,
            met,
        ]);
    }
    if let (Some(ours), Some(theirs)) =
        (figures.median("publish.rate"), figures.median("nats.publish"))
    {
        let row = [
            "Publish, 100 B (msgs/s)",
            &show(ours),
            nats,
            &show(theirs),
            &format!("{:.2}", ours / theirs),
            "",
            "",
        ];
        rows.push(row.map(str::to_owned).to_vec());
    }
    for (workload, name) in
        [("Idle, one node (% of a core)", "idle.one"), ("Idle, three nodes together", "idle.three")]
    {
        let row = |percent| {
            [workload, &show(percent), "", "", "", "< 2", &verdict(percent < 2.0)]
                .map(str::to_owned)
                .to_vec()
        };
        rows.extend(figures.median(name).map(row));
    }
    let busy = figures
        .0
        .keys()
        .filter(|name| name.ends_with(".generator_busy") && figures.median(name) > Some(0.9));
    let warnings: String = busy
        .map(|name| {
            format!(
                "\nwarning: the generator limits {}\n",
                name.trim_end_matches(".generator_busy")
            )
        })
        .collect();
    table(&["Workload", "MortarMQ", "Against", "Its figure", "Ratio", "Target", "Verdict"], &rows)
        + &warnings
}
