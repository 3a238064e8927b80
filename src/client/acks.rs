//! Turns the application's ACKs, NACKs and lease renewals into as few frames as is safe.

use crate::protocol::{Ack, AckOptions, DeliveryRef, Nack, NackOptions, NackReason, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AckKind {
    Ack,
    Retry(Option<u32>),
    Reject,
    Release,
    Progress,
}

impl AckKind {
    /// Whether the application must be told if the broker does not confirm it.
    pub fn needs_confirmation(self) -> bool {
        !matches!(self, Self::Release | Self::Progress)
    }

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

/// Folds the ACKs of consecutive deliveries into spans. CUMULATIVE would not do: it passes over
/// deliveries whose lease has ended, and its OK does not say so.
#[derive(Debug, Default)]
pub(super) struct Folder {
    /// The last of some consecutive ACKs, and how many came before it.
    span: Option<(DeliveryRef, u8)>,
}

impl Folder {
    /// Adds an ACK, NACK or renewal. Gives `send` each request that has to go now, with how many
    /// ACKs and NACKs its answer confirms.
    pub fn push(
        &mut self,
        delivery: DeliveryRef,
        kind: AckKind,
        send: &mut impl FnMut(Request<'_>, u64),
    ) {
        let follows = |last: &DeliveryRef| {
            let (sequence, delivery_id) = (last.sequence + 1, last.delivery_id + 1);
            delivery == DeliveryRef { sequence, delivery_id, ..*last }
        };
        match (kind, self.span) {
            (AckKind::Ack, Some((last, earlier))) if earlier < u8::MAX && follows(&last) => {
                self.span = Some((delivery, earlier + 1));
            }
            (AckKind::Ack, _) => {
                self.flush(send);
                self.span = Some((delivery, 0));
            }
            _ => send(kind.request(delivery), kind.needs_confirmation().into()),
        }
    }

    /// Sends the span that has gathered.
    pub fn flush(&mut self, send: &mut impl FnMut(Request<'_>, u64)) {
        if let Some((delivery, earlier)) = self.span.take() {
            let options = AckOptions::NONE.earlier(earlier);
            send(Request::Ack(Ack { delivery, options }), u64::from(earlier) + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_covers_exactly_what_was_acknowledged() {
        let (mut folder, mut sent) = (Folder::default(), Vec::new());
        let mut send = |request: Request<'_>, count| match request {
            Request::Ack(ack) => sent.push((ack.delivery.sequence, ack.options.earlier, count)),
            other => panic!("{other:?}"),
        };
        for (sequence, delivery_id) in
            [(1, 1), (2, 2), (4, 3)].into_iter().chain((5..305).map(|n| (n, n)))
        {
            let (subscription_id, topic_id, partition, ownership_epoch) = (1, 1, 0, 1);
            let delivery = DeliveryRef {
                subscription_id,
                topic_id,
                partition,
                sequence,
                delivery_id,
                ownership_epoch,
            };
            folder.push(delivery, AckKind::Ack, &mut send);
        }
        folder.flush(&mut send);
        assert_eq!(sent, [(2, 1, 2), (4, 0, 1), (260, 255, 256), (304, 43, 44)]);
    }
}
