//! Latency quantiles over the last minute, from two buffers of half a minute each.

use hdrhistogram::Histogram;

use super::report::{Quantiles, Totals};

const BUFFER_MS: u64 = 30_000;
const MAX_US: u64 = 30 * 86_400 * 1_000_000;

/// Estimates latency quantiles. Inserting or reading samples first drops those that have aged out.
#[derive(Clone, Debug)]
pub struct Estimator {
    /// The current buffer, and the one before it.
    buffers: [Histogram<u64>; 2],
    period: u64,
    totals: Totals,
}

impl Default for Estimator {
    fn default() -> Self {
        let empty = Histogram::new_with_max(MAX_US, 2).expect("the bounds are valid");
        Self { buffers: [empty.clone(), empty], period: 0, totals: Totals::default() }
    }
}

impl Estimator {
    pub fn insert(&mut self, latency_us: u64, count: u64, now_ms: u64) {
        self.rotate(now_ms);
        self.buffers[0].saturating_record_n(latency_us, count);
        self.totals.count += count;
        self.totals.sum_us = self.totals.sum_us.saturating_add(latency_us.saturating_mul(count));
    }

    /// The count and sum of all samples ever inserted.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Its samples, each value with its count.
    pub fn samples(&mut self, now_ms: u64) -> Vec<(u64, u64)> {
        self.rotate(now_ms);
        let all = self.buffers.iter().flat_map(Histogram::iter_recorded);
        all.map(|bucket| (bucket.value_iterated_to(), bucket.count_at_value())).collect()
    }

    /// The quantiles, unless there are no samples.
    pub fn query(&mut self, now_ms: u64) -> Option<Quantiles> {
        self.rotate(now_ms);
        let both = self.buffers[0].clone() + &self.buffers[1];
        let at = |percent: u8| (percent, both.value_at_quantile(f64::from(percent) / 100.0));
        (!both.is_empty()).then(|| [50, 90, 99].map(at))
    }

    fn rotate(&mut self, now_ms: u64) {
        let period = self.period.max(now_ms / BUFFER_MS);
        for _ in 0..(period - self.period).min(2) {
            self.buffers.swap(0, 1);
            self.buffers[0].reset();
        }
        self.period = period;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_age_out_within_a_minute_even_when_idle() {
        let (mut shard, mut merged) = (Estimator::default(), Estimator::default());
        (1..=100).for_each(|latency| shard.insert(latency, 1, 29_000));
        shard.samples(59_000).into_iter().for_each(|(us, count)| merged.insert(us, count, 59_000));
        assert_eq!(merged.query(59_000), Some([(50, 50), (90, 90), (99, 99)]));
        assert_eq!((shard.query(60_000), shard.samples(60_000)), (None, Vec::new()));
    }
}
