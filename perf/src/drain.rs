//! Consumes with durable ACKs, and checks that every partition comes whole and in order.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use mortarmq::protocol::{
    Ack, AckOptions, DeclareOptions, DeliveryRef, Request, Response, Start, Subscribe,
    SubscribeOptions,
};

use crate::Target;
use crate::link::{Link, PATIENCE, wait};
use crate::measure::{Latencies, Measurement, Stopwatch};

#[derive(Args, Clone, Debug)]
pub struct Drain {
    #[arg(long, default_value = "perf")]
    pub group: String,
    /// The credit window; 0 is the broker's default
    #[arg(long, default_value_t = 16_384)]
    pub window: u16,
    /// Make the group a shared one
    #[arg(skip)]
    pub shared: bool,
    /// Send one ACK a message, rather than cumulative ones
    #[arg(long)]
    pub ack_each: bool,
    /// Stop after this long, even if the backlog is not drained
    #[arg(long)]
    pub seconds: Option<f64>,
    /// Go through the Rust client
    #[arg(long, conflicts_with = "ack_each")]
    pub client: bool,
}

impl Drain {
    pub fn new(window: u16) -> Self {
        Self {
            group: "perf".to_owned(),
            window,
            shared: false,
            ack_each: false,
            seconds: None,
            client: false,
        }
    }
}

pub struct Reader {
    pub link: Link,
    ack_each: bool,
    shared: bool,
    /// Each partition's last delivery, and how many of its deliveries are not acknowledged.
    partitions: Vec<Option<(DeliveryRef, u64)>>,
    touched: Vec<u16>,
    /// For each ACK on its way, how many messages it settles and when it was sent.
    acks: VecDeque<(u64, u64)>,
    pub settled: u64,
    value_bytes: u64,
    latencies: Latencies,
}

impl Reader {
    pub fn open(target: &Target, drain: &Drain, start: Start) -> Result<Self> {
        let mut link = Link::open(target)?;
        let topic = link.declare(&target.topic, 0, DeclareOptions::NONE.lookup(true))?;
        let (group, options) =
            (drain.group.as_bytes(), SubscribeOptions::NONE.stream(true).shared(drain.shared));
        let subscribe = Subscribe {
            group,
            topic_id: topic.topic_id,
            start,
            credit_count: drain.window,
            credit_bytes: 0,
            options,
        };
        link.call(Request::Subscribe(subscribe), |_| Some(()))?;
        let (partitions, (touched, acks, latencies)) =
            (vec![None; topic.partitions.into()], Default::default());
        Ok(Self {
            link,
            ack_each: drain.ack_each,
            shared: drain.shared,
            partitions,
            touched,
            acks,
            settled: 0,
            value_bytes: 0,
            latencies,
        })
    }

    /// Reads once and acknowledges what came. Says whether anything did.
    pub fn turn(
        &mut self,
        watch: &Stopwatch<'_>,
        mut end_to_end: Option<&mut Latencies>,
    ) -> Result<bool> {
        let (read, now_ns) = (self.link.read()?, watch.ns());
        while let Some((response, output)) = self.link.next()? {
            match response {
                Response::Msg(msg) => {
                    let (delivery, slot) =
                        (msg.delivery, &mut self.partitions[usize::from(msg.delivery.partition)]);
                    ensure!(
                        self.shared
                            || slot.is_none_or(|(last, _)| last.sequence + 1 == delivery.sequence),
                        "{delivery:?} is out of order"
                    );
                    let unacked = slot.map_or(0, |(_, unacked)| unacked);
                    *slot = Some((delivery, unacked + u64::from(!self.ack_each)));
                    if self.ack_each {
                        Ack { delivery, options: AckOptions::NONE }.encode(output);
                        self.acks.push_back((1, now_ns));
                    } else if unacked == 0 {
                        self.touched.push(delivery.partition);
                    }
                    self.value_bytes += msg.value.len() as u64;
                    if let (Some(latencies), Some(timestamp)) =
                        (&mut end_to_end, msg.value.first_chunk())
                    {
                        latencies.record(now_ns.saturating_sub(u64::from_le_bytes(*timestamp)), 1);
                    }
                }
                Response::Ok(_) => {
                    let (count, sent_ns) = self.acks.pop_front().unwrap_or_default();
                    self.settled += count;
                    self.latencies.record(now_ns - sent_ns, count);
                }
                _ => {}
            }
        }
        for partition in self.touched.drain(..) {
            if let Some((delivery, unacked)) = &mut self.partitions[usize::from(partition)] {
                Ack { delivery: *delivery, options: AckOptions::NONE.cumulative(true) }
                    .encode(&mut self.link.output);
                self.acks.push_back((std::mem::take(unacked), now_ns));
            }
        }
        self.link.write()?;
        Ok(read)
    }
}

pub fn backlog(target: &Target, group: &str) -> Result<u64> {
    Link::open(target)?.figure("groups", &[("topic", &target.topic), ("name", group)], "backlog")
}

pub fn run(target: &Target, drain: &Drain) -> Result<Measurement> {
    if drain.client {
        return crate::via_client::drain(target, drain);
    }
    let watch = Stopwatch::start(&target.pids);
    let mut reader = Reader::open(target, drain, Start::Earliest)?;
    let (total, mut moved_ns) = (backlog(target, &drain.group)?, 0);
    while reader.settled < total
        && drain.seconds.is_none_or(|seconds| (watch.ns() as f64) < seconds * 1e9)
    {
        if reader.turn(&watch, None)? {
            moved_ns = watch.ns();
        } else {
            ensure!(
                Duration::from_nanos(watch.ns() - moved_ns) < PATIENCE,
                "only {} of {total} messages came",
                reader.settled
            );
            wait([&reader.link], Duration::from_millis(100))?;
        }
    }
    Ok(watch.stop(reader.settled, reader.value_bytes, &reader.latencies))
}
