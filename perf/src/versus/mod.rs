//! The same requests to MortarMQ and to Apache Kafka, in turn and on the same CPU.

mod side;
mod workloads;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use self::side::Side;
use self::workloads::Workload::{
    Commit, ConsumerTool, Crowd, Deliver, OneAtATime, Produce, ProducerTool, ReadDisk, ReadMemory,
};
use self::workloads::{PARTITIONS, Shape, Workload};
use crate::broker::Rig;
use crate::measure::median;
use crate::peers::apache_kafka::Launcher;
use crate::peers::fio::Fio;
use crate::report::{show, table};
use crate::{host, plot};

const SMALL: Shape = Shape { size: 100, records: 140, batches: 1, partitions: PARTITIONS };
const MEDIUM: Shape = Shape { size: 1024, records: 15, ..SMALL };
const LARGE: Shape = Shape { records: 500, ..MEDIUM };
const SINGLE: Shape = Shape { records: 1, batches: PARTITIONS, ..MEDIUM };
const KEYED_100: Shape = Shape { size: 1024, records: 2, batches: 100, partitions: 100 };
const KEYED_1000: Shape = Shape { size: 1024, records: 1, batches: 300, partitions: 1000 };

#[rustfmt::skip]
const ROWS: [(&str, &str, Workload); 19] = [
    ("small", "Produce 100 B, 140 to a batch", Produce(SMALL)),
    ("medium", "Produce 1 KiB, 15 to a batch", Produce(MEDIUM)),
    ("large", "Produce 1 KiB, 500 to a batch", Produce(LARGE)),
    ("keyed-100", "Produce 2 records to each of 100 partitions", Produce(KEYED_100)),
    ("keyed-1000", "Produce 1 record to 300 of 1,000 partitions", Produce(KEYED_1000)),
    ("crowd", "600 connections, one record in flight on each", Crowd(600)),
    ("commit", "100 groups that commit", Commit(100)),
    ("one", "One record at a time, p50 (us)", OneAtATime),
    ("deliver", "Send to read at 20,000 a second, p99 (us)", Deliver(20_000, 1)),
    ("fan-out", "The same at 5,000 with 50 readers, p99 (us)", Deliver(5000, 50)),
    ("disk", "Read from disk", ReadDisk(MEDIUM, 1500)),
    ("disk-100", "Read from disk, 100 partitions", ReadDisk(KEYED_100, 1000)),
    ("disk-1000", "Read from disk, 1,000 partitions", ReadDisk(KEYED_1000, 1000)),
    ("memory", "Read from memory", ReadMemory(MEDIUM, 1000)),
    ("memory-1000", "Read from memory, 1,000 partitions", ReadMemory(KEYED_1000, 500)),
    ("memory-single", "Read from memory, one record to a batch", ReadMemory(SINGLE, 500)),
    ("producer-tool-1", "kafka-producer-perf-test, 1 partition", ProducerTool(1)),
    ("producer-tool", "kafka-producer-perf-test, 16 partitions", ProducerTool(PARTITIONS)),
    ("consumer-tool", "kafka-consumer-perf-test", ConsumerTool(PARTITIONS)),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Contender {
    Mortarmq,
    /// As it ships, with no sync before an answer
    Kafka,
    /// With log.flush.interval.messages=1
    KafkaSynced,
}

#[derive(Args)]
pub struct Versus {
    #[command(flatten)]
    rig: Rig,
    #[command(flatten)]
    launcher: Launcher,
    /// The CPU of the load
    #[arg(long, default_value_t = 1)]
    load_cpu: usize,
    /// Each figure is the median of this many, after one more to warm up
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    runs: u64,
    /// The length of one measurement
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// The length of Apache Kafka's run to warm up, in which Java compiles it
    #[arg(long, default_value_t = 20.0)]
    warm_up_seconds: f64,
    /// Run only these workloads
    #[arg(long, value_delimiter = ',', value_parser = ROWS.map(|(name, ..)| name))]
    only: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "mortarmq,kafka,kafka-synced")]
    brokers: Vec<Contender>,
    /// Where the table and the plot go
    #[arg(long, default_value = "bench-results")]
    out: PathBuf,
}

/// The brokers that have been started. The flag marks ours when it has memory for a whole backlog.
type Sides = BTreeMap<(Contender, bool), Side>;

/// A workload's median figure on each broker, and the bytes that ours read for each one fetched.
struct Medians {
    figures: BTreeMap<Contender, f64>,
    disk_reads: Option<f64>,
}

impl Versus {
    pub fn run(&self) -> Result<String> {
        host::pin(self.load_cpu)?;
        let (mut sides, mut rows, mut ratios) = (Sides::new(), Vec::new(), Vec::new());
        let is_chosen = |name| self.only.is_empty() || self.only.iter().any(|only| only == name);
        for (name, label, workload) in ROWS.into_iter().filter(|(name, ..)| is_chosen(*name)) {
            eprintln!("{label}");
            let Medians { figures, disk_reads } = self
                .measure(workload, &mut sides)
                .with_context(|| format!("in workload {name}"))?;
            let [ours, kafka, synced] =
                [Contender::Mortarmq, Contender::Kafka, Contender::KafkaSynced]
                    .map(|contender| figures.get(&contender).copied());
            let lead = |theirs: Option<f64>| {
                let ratio = ours? / theirs?;
                Some(if workload.is_time() { ratio.recip() } else { ratio })
            };
            ratios.extend(lead(kafka).map(|ratio| (label.replace(" (us)", ""), ratio)));
            let cells = [ours, kafka, lead(kafka), synced, lead(synced), disk_reads];
            let cells = cells.map(|cell| cell.map(show).unwrap_or_default());
            rows.push([&[label.to_owned()][..], &cells].concat());
        }
        drop(sides);
        let header =
            ["Workload", "MortarMQ", "Kafka", "Ratio", "Kafka, synced", "Ratio", "Disk reads"];
        let mut text = table(&header, &rows);
        if self.only.is_empty() {
            let fio = Fio::new(&self.rig, "1G")?;
            let (writes, reads) = (fio.mb_per_s(self.seconds)?, fio.read_mb_per_s()?);
            text += &format!("\nfio: {writes:.0} MB/s of synced writes, {reads:.0} of reads\n");
        }
        std::fs::create_dir_all(&self.out)?;
        std::fs::write(self.out.join("kafka.md"), &text)?;
        plot::ratios(&self.out.join("kafka.svg"), "Times as fast as Apache Kafka", &ratios)?;
        Ok(text)
    }

    fn measure(&self, workload: Workload, sides: &mut Sides) -> Result<Medians> {
        let (mut figures, mut disk_reads) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        let takes_part =
            |contender: &&_| workload.writes() || **contender != Contender::KafkaSynced;
        for run in 0..=self.runs {
            for &contender in self.brokers.iter().filter(takes_part) {
                let is_ours = contender == Contender::Mortarmq;
                let is_roomy = is_ours && matches!(workload, ReadMemory(..) | ConsumerTool(_));
                let side = match sides.entry((contender, is_roomy)) {
                    Entry::Occupied(started) => started.into_mut(),
                    Entry::Vacant(place) => place.insert(self.start(contender, is_roomy)?),
                };
                let seconds =
                    if run == 0 && !is_ours { self.warm_up_seconds } else { self.seconds };
                let outcome = workload.run(side, &self.launcher, seconds)?;
                if run > 0 {
                    figures.entry(contender).or_default().push(outcome.figure);
                    disk_reads.extend(outcome.disk_reads.filter(|_| is_ours));
                }
            }
        }
        Ok(Medians {
            figures: figures.into_iter().map(|(contender, all)| (contender, median(all))).collect(),
            disk_reads: (!disk_reads.is_empty()).then(|| median(disk_reads)),
        })
    }

    fn start(&self, contender: Contender, is_roomy: bool) -> Result<Side> {
        let Self { rig, launcher, .. } = self;
        match contender {
            Contender::Mortarmq if is_roomy => Side::ours(rig, &["memory_max_bytes=12GiB"]),
            Contender::Mortarmq => Side::ours(rig, &[]),
            Contender::Kafka => Side::kafka(rig, launcher, &[]),
            Contender::KafkaSynced => {
                Side::kafka(rig, launcher, &["log.flush.interval.messages=1"])
            }
        }
    }
}
