//! Results as tables and JSON.

use crate::measure::Measurement;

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
pub fn table(header: &[&str], rows: &[Vec<String>]) -> String {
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
