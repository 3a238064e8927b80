//! The suite's step for the Kafka listener, with the native protocol beside it.

use anyhow::Result;

use super::{Figures, Suite};
use crate::crowd;
use crate::drain::{self, Drain};
use crate::kafka::{Codec, Kafka};
use crate::publish::{self, Load};

impl Suite {
    pub(super) fn kafka(&self, figures: &mut Figures) -> Result<()> {
        let (start, seconds) = (|partitions| Kafka::start(&self.rig, partitions), self.seconds);
        let drain = |node: &Kafka| drain::run(&node.broker.target, &Drain::new(16_384));
        {
            let node = start(4)?;
            figures.add_run(
                "kafka.native_publish",
                &publish::run(&node.broker.target, &Load::new(100, seconds))?,
            );
            figures.add_run("kafka.native_drain", &drain(&node)?);
            figures.add("kafka.fetch_native", node.fetch(0)?);
        }
        for (name, codec) in [("plain", Codec::None), ("lz4", Codec::Lz4), ("zstd", Codec::Zstd)] {
            let node = start(4)?;
            figures.add(&format!("kafka.produce_{name}"), node.produce(codec, seconds)?);
            figures.add(&format!("kafka.fetch_{name}"), node.fetch(0)?);
            figures.add_run(&format!("kafka.drain_{name}"), &drain(&node)?);
        }
        {
            let node = start(4)?;
            let followed = std::thread::scope(|scope| {
                let consumer = scope.spawn(|| node.fetch(500));
                node.produce(Codec::None, seconds).and(consumer.join().expect("it does not panic"))
            });
            figures.add("kafka.followed", followed?);
        }
        {
            let node = start(4)?;
            figures.add_run(
                "kafka.native_crowd",
                &crowd::publish(&node.broker.target, 1000, seconds)?,
            );
        }
        figures.add_run("kafka.crowd", &start(4)?.produce_singly(seconds)?);
        let node = start(1000)?;
        figures.add_run("kafka.waiting", &node.wait(seconds.max(2.0))?);
        figures.add("kafka.wake_us", node.wake_us()?);
        Ok(())
    }
}
