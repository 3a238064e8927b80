//! Turns the application's verdicts into as few frames as is safe.

use std::collections::VecDeque;

use crate::protocol::{Ack, AckOptions, DeliveryRef, Nack, NackOptions, NackReason, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Ack,
    Retry(Option<u32>),
    Reject,
    Release,
    Progress,
}

impl Verdict {
    pub fn request(self, delivery: DeliveryRef) -> Request<'static> {
        let nack = |reason, options| Request::Nack(Nack { delivery, reason, options });
        match self {
            Self::Ack | Self::Progress => Request::Ack(Ack {
                delivery,
                options: AckOptions::NONE.progress(self == Self::Progress),
            }),
            Self::Retry(delay_ms) => nack(NackReason::Retry, NackOptions::NONE.delay_ms(delay_ms)),
            Self::Reject => nack(NackReason::Terminal, NackOptions::NONE),
            Self::Release => nack(NackReason::Retry, NackOptions::NONE.release(true)),
        }
    }
}

/// The unsettled deliveries of each partition. A cumulative ACK covers every earlier one, so it may
/// only be used for the oldest.
#[derive(Debug, Default)]
pub(super) struct Unsettled {
    partitions: Vec<Partition>,
    /// The partitions that have a cumulative ACK waiting.
    waiting: Vec<u16>,
}

#[derive(Debug, Default)]
struct Partition {
    ids: VecDeque<u64>,
    /// The last of some consecutive ACKs, and how many they are.
    run: Option<(DeliveryRef, u64)>,
}

impl Unsettled {
    fn of(&mut self, partition: u16) -> &mut Partition {
        let at = usize::from(partition);
        if self.partitions.len() <= at {
            self.partitions.resize_with(at + 1, Partition::default);
        }
        &mut self.partitions[at]
    }

    pub fn received(&mut self, delivery: &DeliveryRef) {
        self.of(delivery.partition).ids.push_back(delivery.delivery_id);
    }

    /// Takes a verdict, and gives `send` each request that has to go now, with how many verdicts
    /// it stands for.
    pub fn judge(
        &mut self,
        delivery: DeliveryRef,
        verdict: Verdict,
        send: &mut impl FnMut(Request<'_>, u64),
    ) {
        if verdict == Verdict::Progress {
            return send(verdict.request(delivery), 0);
        }
        let partition = self.of(delivery.partition);
        if verdict == Verdict::Ack
            && partition.ids.pop_front_if(|oldest| *oldest == delivery.delivery_id).is_some()
        {
            match partition.run.replace((delivery, 1)) {
                Some((last, count)) if last.ownership_epoch == delivery.ownership_epoch => {
                    partition.run = Some((delivery, count + 1))
                }
                Some((last, count)) => send(cumulative(last), count),
                None => self.waiting.push(delivery.partition),
            }
        } else {
            _ = partition
                .ids
                .binary_search(&delivery.delivery_id)
                .map(|at| partition.ids.remove(at));
            send(verdict.request(delivery), (verdict != Verdict::Release).into());
        }
    }

    /// Sends the cumulative ACKs that have gathered.
    pub fn flush(&mut self, send: &mut impl FnMut(Request<'_>, u64)) {
        for partition in self.waiting.drain(..) {
            if let Some((last, count)) = self.partitions[usize::from(partition)].run.take() {
                send(cumulative(last), count);
            }
        }
    }
}

fn cumulative(delivery: DeliveryRef) -> Request<'static> {
    Request::Ack(Ack { delivery, options: AckOptions::NONE.cumulative(true) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cumulative_ack_never_covers_a_message_that_is_still_being_handled() {
        let delivery = |id| DeliveryRef {
            subscription_id: 1,
            topic_id: 1,
            partition: 0,
            sequence: id,
            delivery_id: id,
            ownership_epoch: 1,
        };
        let (mut unsettled, mut sent) = (Unsettled::default(), Vec::new());
        let mut send = |request: Request<'_>, count| match request {
            Request::Ack(ack) => sent.push((ack.delivery.sequence, ack.options.cumulative, count)),
            other => panic!("{other:?}"),
        };
        (1..=5).for_each(|id| unsettled.received(&delivery(id)));
        for round in [&[1, 2, 4][..], &[3, 5]] {
            round.iter().for_each(|id| unsettled.judge(delivery(*id), Verdict::Ack, &mut send));
            unsettled.flush(&mut send);
        }
        assert_eq!(sent, [(4, false, 1), (2, true, 2), (5, true, 2)]);
    }
}
