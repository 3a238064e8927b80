//! The workloads of the suite.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Figures, SWEEPS, Suite, sweep_point};
use crate::broker::{Broker, Rig};
use crate::drain::{self, Drain};
use crate::peers::fio::Fio;
use crate::peers::nats;
use crate::peers::redis::Redis;
use crate::publish::{self, Load};
use crate::{crowd, host, jobs};

type Step = fn(&Suite, &mut Figures) -> Result<()>;

/// Those whose names end in `peers` do not involve the broker.
pub const STEPS: [(&str, Step); 24] = [
    ("peers", Suite::peers),
    ("small", Suite::small),
    ("keys", Suite::keys),
    ("large-peers", Suite::large_peers),
    ("large", Suite::large),
    ("crowd-peers", Suite::crowd_peers),
    ("crowd", Suite::crowd),
    ("paced-peers", Suite::paced_peers),
    ("paced", Suite::paced),
    ("delivery", Suite::delivery),
    ("churn", Suite::churn),
    ("trickle", Suite::trickle),
    ("spaced", Suite::spaced),
    ("jobs-peers", Suite::jobs_peers),
    ("jobs", Suite::jobs),
    ("kafka", Suite::kafka),
    ("sqs", Suite::sqs),
    ("polls", Suite::polls),
    ("client", Suite::client),
    ("cluster", Suite::cluster),
    ("cores", Suite::cores),
    ("shards", Suite::shards),
    ("idle", Suite::idle),
    ("sweeps", Suite::sweeps),
];

const CROWDS: [usize; 3] = [1, 128, 1000];
const PACES: [(&str, u64); 2] = [("100k", 100_000), ("1m", 1_000_000)];

impl Suite {
    fn load(&self, size: u32) -> Load {
        Load::new(size, self.seconds)
    }

    fn publish(&self, name: &str, load: &Load, figures: &mut Figures) -> Result<Broker> {
        let broker = Broker::start(&self.rig, &[])?;
        figures.add_run(name, &publish::run(&broker.target, load)?);
        Ok(broker)
    }

    fn peers(&self, figures: &mut Figures) -> Result<()> {
        let redis = Redis::start(&self.rig)?;
        figures.add("redis.publish", redis.publish((self.seconds * 400_000.0) as u64)?);
        figures.add("redis.drain", redis.drain()?);
        drop(redis);
        figures.add("nats.publish", nats::publish(&self.rig, 100, self.seconds)?);
        Ok(())
    }

    fn small(&self, figures: &mut Figures) -> Result<()> {
        let broker = self.publish("publish", &self.load(100), figures)?;
        figures.add_run("drain", &drain::run(&broker.target, &Drain::new(16_384))?);
        let each = Drain {
            group: "each".to_owned(),
            ack_each: true,
            seconds: Some(self.seconds),
            ..Drain::new(0)
        };
        figures.add_run("drain_each", &drain::run(&broker.target, &each)?);
        Ok(())
    }

    fn keys(&self, figures: &mut Figures) -> Result<()> {
        let load = Load { keys: true, connections: 4, ..self.load(100) };
        self.publish("keys_4", &load, figures)?;
        self.publish("keys_1000", &Load { partitions: 1000, ..load }, figures).map(drop)
    }

    fn large_peers(&self, figures: &mut Figures) -> Result<()> {
        figures.add("fio.mb_per_s", Fio::new(&self.rig, "1G")?.mb_per_s(self.seconds)?);
        Ok(())
    }

    fn large(&self, figures: &mut Figures) -> Result<()> {
        self.publish("publish_1k", &self.load(1024), figures)?;
        self.publish("publish_64k", &self.load(65_536), figures).map(drop)
    }

    fn crowd_peers(&self, figures: &mut Figures) -> Result<()> {
        for count in CROWDS {
            let measurement = Redis::start(&self.rig)?.crowd(count, self.seconds)?;
            figures.add_run(&format!("redis.crowd_{count}"), &measurement);
        }
        Ok(())
    }

    fn crowd(&self, figures: &mut Figures) -> Result<()> {
        for count in CROWDS {
            let broker = Broker::start(&self.rig, &[])?;
            let measurement = crowd::publish(&broker.target, count, self.seconds)?;
            figures.add_run(&format!("crowd_{count}"), &measurement);
        }
        Ok(())
    }

    fn paced_peers(&self, figures: &mut Figures) -> Result<()> {
        let fio = Fio::new(&self.rig, "256M")?;
        for (name, rate) in PACES {
            let [p99_us, p999_us] = fio.tail_us(rate, self.seconds)?;
            figures.add(&format!("fio.{name}.p99_us"), p99_us);
            figures.add(&format!("fio.{name}.p999_us"), p999_us);
        }
        drop(fio);
        figures.add_run("redis.100k", &Redis::start(&self.rig)?.deliver(100_000, self.seconds)?);
        Ok(())
    }

    fn paced(&self, figures: &mut Figures) -> Result<()> {
        self.publish("receipts_100k", &Load { rate: Some(100_000), ..self.load(100) }, figures)?;
        for (name, rate) in PACES {
            let load = Load { rate: Some(rate), end_to_end: true, ..self.load(100) };
            self.publish(&format!("delivery_{name}"), &load, figures)?;
        }
        Ok(())
    }

    fn churn(&self, figures: &mut Figures) -> Result<()> {
        let broker = Broker::start(&self.rig, &[])?;
        let one = || crowd::publish(&broker.target, 1, self.seconds / 2.0);
        figures.add_run("unchurned", &one()?);
        std::thread::scope(|scope| {
            let churn = scope.spawn(|| crowd::churn(&broker.target, 200, self.seconds));
            std::thread::sleep(Duration::from_secs_f64(self.seconds / 3.0));
            figures.add_run("churned", &one()?);
            figures.add_run("churn", &churn.join().ok().context("the churn panicked")??);
            Ok(())
        })
    }

    fn trickle(&self, figures: &mut Figures) -> Result<()> {
        let load = Load { rate: Some(1000), end_to_end: true, ..self.load(100) };
        self.publish("trickle", &load, figures)?;
        Ok(())
    }

    fn spaced(&self, figures: &mut Figures) -> Result<()> {
        let load = Load { rate: Some(1000), end_to_end: true, ..self.load(100) };
        let broker = Broker::start(&self.rig, &["commit_interval_ms=10"])?;
        figures.add_run("trickle_spaced", &publish::run(&broker.target, &load)?);
        Ok(())
    }

    fn jobs_peers(&self, figures: &mut Figures) -> Result<()> {
        let redis = Redis::start(&self.rig)?;
        redis.publish((self.seconds * 200_000.0) as u64)?;
        figures.add_run("redis.workers", &redis.work(1000, self.seconds)?);
        Ok(())
    }

    fn jobs(&self, figures: &mut Figures) -> Result<()> {
        let broker = self.publish("jobs_publish", &self.load(100), figures)?;
        figures.add_run("workers", &jobs::work(&broker.target, 1000, self.seconds)?);
        figures.add_run("drain_exclusive", &drain::run(&broker.target, &Drain::new(16_384))?);
        figures.add_run("drain_shared", &jobs::drain_shared(&broker.target, 8)?);
        drop(broker);
        let (seconds, ideal) = jobs::mixed_jobs(&self.rig)?;
        figures.add("mixed.seconds", seconds);
        figures.add("mixed.ideal", ideal);
        let (rate, during, before) = jobs::burst(&self.rig)?;
        figures.add("burst.rate", rate);
        figures.add_run("beside_burst", &during);
        figures.add_run("before_burst", &before);
        Ok(())
    }

    fn shards(&self, figures: &mut Figures) -> Result<()> {
        for count in [1, 8] {
            let broker = Broker::start(&self.rig, &[&format!("shards={count}")])?;
            let load = Load { partitions: 8, ..self.load(100) };
            figures.add_run(&format!("shards_{count}"), &publish::run(&broker.target, &load)?);
        }
        Ok(())
    }

    /// Capacity here is that of publishing and delivering together.
    fn delivery(&self, figures: &mut Figures) -> Result<()> {
        let (broker, load) =
            (Broker::start(&self.rig, &[])?, Load { end_to_end: true, ..self.load(100) });
        publish::run(
            &broker.on_topic("old"),
            &Load { seconds: 2.0 * self.seconds, ..self.load(100) },
        )?;
        let capacity = publish::run(&broker.target, &load)?;
        figures.add_run("delivery_capacity", &capacity);
        let half = Load { rate: Some(capacity.rate as u64 / 2), ..load };
        figures.add_run("delivery", &publish::run(&broker.target, &half)?);
        std::thread::scope(|scope| {
            let old = scope.spawn(|| {
                drain::run(
                    &broker.on_topic("old"),
                    &Drain { seconds: Some(self.seconds), ..Drain::new(0) },
                )
            });
            figures.add_run("delivery_disturbed", &publish::run(&broker.target, &half)?);
            figures.add_run(
                "delivery_backlog",
                &old.join().ok().context("the backlog's reader panicked")??,
            );
            Ok(())
        })
    }

    fn client(&self, figures: &mut Figures) -> Result<()> {
        let broker =
            self.publish("client_publish", &Load { client: true, ..self.load(100) }, figures)?;
        figures.add_run(
            "client_drain",
            &drain::run(&broker.target, &Drain { client: true, ..Drain::new(16_384) })?,
        );
        Ok(())
    }

    /// The first node leads, on the servers' CPUs. The followers share the load's.
    fn three_nodes(&self) -> Result<Broker> {
        Broker::cluster(
            &self.rig,
            &[self.rig.broker_cpus.clone(), vec![self.load_cpu], vec![self.load_cpu]],
            &["leaders=single"],
        )
    }

    fn cluster(&self, figures: &mut Figures) -> Result<()> {
        figures.add_run("cluster", &publish::run(&self.three_nodes()?.target, &self.load(100))?);
        figures
            .add_run("cluster_1k", &publish::run(&self.three_nodes()?.target, &self.load(1024))?);
        Ok(())
    }

    /// One shard on two executors, and one connection. The kernel chooses which executor accepts
    /// it, so this tries until it has seen both, and tells them apart by the second one's CPU time.
    fn cores(&self, figures: &mut Figures) -> Result<()> {
        let rig =
            Rig { broker_cpus: vec![self.rig.broker_cpus[0], self.load_cpu], ..self.rig.clone() };
        let (broker, load) = (
            Broker::start(&rig, &["shards=1"])?,
            Load { connections: 1, ..Load::new(100, self.seconds / 2.0) },
        );
        let (pid, thread) = (broker.target.pids[0], format!("mortarmq-{}", self.load_cpu));
        let (mut unseen, mut others) = (vec!["same_core", "other_core"], Vec::new());
        for _ in 0..12 {
            let before = host::thread_time(pid, &thread)?;
            let measurement = publish::run(&broker.target, &load)?;
            let crossed = (host::thread_time(pid, &thread)? - before).as_secs_f64()
                > 0.03 * measurement.seconds;
            let seen = unseen.extract_if(.., |name| (*name == "other_core") == crossed);
            seen.for_each(|name| figures.add_run(name, &measurement));
            if unseen.is_empty() {
                break;
            }
            others.push(crate::link::Link::open(&broker.target)?);
        }
        Ok(())
    }

    fn idle(&self, figures: &mut Figures) -> Result<()> {
        let brokers =
            [("idle.one", Broker::start(&self.rig, &[])?), ("idle.three", self.three_nodes()?)];
        let (before, started) = (
            brokers.each_ref().map(|(_, broker)| host::cpu_time(&broker.target.pids)),
            Instant::now(),
        );
        std::thread::sleep(Duration::from_secs_f64(self.seconds));
        for ((name, broker), before) in brokers.iter().zip(before) {
            figures.add(
                name,
                100.0
                    * (host::cpu_time(&broker.target.pids) - before)
                        .div_duration_f64(started.elapsed()),
            );
        }
        Ok(())
    }

    fn sweeps(&self, figures: &mut Figures) -> Result<()> {
        for (variable, name, values) in SWEEPS {
            let load = Load { partitions: 8, ..Load::new(100, self.seconds / 2.0) };
            for value in values {
                figures.add_run(
                    &format!("sweep.{name}.{value}"),
                    &sweep_point(&self.rig, &load, variable, value)?,
                );
            }
        }
        Ok(())
    }
}
