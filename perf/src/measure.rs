//! What one run comes to.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::host;

/// A generator that is busier than this share of the time may be what limits the rate.
const SATURATED: f64 = 0.9;

pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(600_000_000, 3).expect("the bounds are valid"))
    }
}

impl Latencies {
    #[inline]
    pub fn record(&mut self, latency_ns: u64, count: u64) {
        self.0.saturating_record_n(latency_ns / 1000, count);
    }

    pub fn quantiles(&self) -> Option<Quantiles> {
        let [p50_us, p99_us, p999_us] =
            [0.5, 0.99, 0.999].map(|quantile| self.0.value_at_quantile(quantile));
        (!self.0.is_empty()).then(|| Quantiles { p50_us, p99_us, p999_us, max_us: self.0.max() })
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Quantiles {
    pub p50_us: u64,
    pub p99_us: u64,
    pub p999_us: u64,
    pub max_us: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Measurement {
    pub messages: u64,
    pub seconds: f64,
    pub rate: f64,
    /// Of values alone.
    pub mb_per_s: f64,
    /// From a publish to its receipt, or from an ACK to its answer.
    pub latency: Option<Quantiles>,
    /// From a publish to its delivery.
    pub end_to_end: Option<Quantiles>,
    pub broker_cpu_ns_per_message: Option<f64>,
    pub broker_peak_rss_mib: Option<f64>,
    /// The share of the time that the generator was on its CPU.
    pub generator_busy: f64,
    pub warning: Option<&'static str>,
}

/// The clocks at the start of a run.
pub struct Stopwatch<'a> {
    pids: &'a [u32],
    pub started: Instant,
    broker: Duration,
    generator_cpu: Duration,
}

impl<'a> Stopwatch<'a> {
    pub fn start(pids: &'a [u32]) -> Self {
        Self {
            pids,
            broker: host::cpu_time(pids),
            generator_cpu: host::thread_cpu_time(),
            started: Instant::now(),
        }
    }

    pub fn ns(&self) -> u64 {
        self.started.elapsed().as_nanos() as u64
    }

    pub fn stop(&self, messages: u64, value_bytes: u64, latencies: &Latencies) -> Measurement {
        let seconds = self.started.elapsed().as_secs_f64();
        let broker_ns = host::cpu_time(self.pids).saturating_sub(self.broker).as_nanos() as f64;
        let generator_busy = (host::thread_cpu_time() - self.generator_cpu).as_secs_f64() / seconds;
        Measurement {
            messages,
            seconds,
            rate: messages as f64 / seconds,
            mb_per_s: value_bytes as f64 / seconds / 1e6,
            latency: latencies.quantiles(),
            end_to_end: None,
            broker_cpu_ns_per_message: (!self.pids.is_empty())
                .then(|| broker_ns / messages.max(1) as f64),
            broker_peak_rss_mib: self
                .pids
                .iter()
                .filter_map(|pid| host::memory_mib(*pid, "VmHWM"))
                .reduce(f64::max),
            generator_busy,
            warning: (generator_busy > SATURATED)
                .then_some("the generator is the bottleneck; run several, on other CPUs"),
        }
    }
}

/// It is no number if there are none.
pub fn median(mut all: Vec<f64>) -> f64 {
    all.sort_by(f64::total_cmp);
    all.get(all.len() / 2).copied().unwrap_or(f64::NAN)
}
