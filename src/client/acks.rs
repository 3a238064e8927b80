//! Turns the application's ACKs, NACKs and lease renewals into as few frames as is safe.

use crate::protocol::{Ack, AckOptions, DeliveryRef, Nack, NackOptions, NackReason, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AckAction {
    Ack,
    Retry(Option<u32>),
    Reject,
    Release,
    Progress,
}

impl AckAction {
    /// Whether the application must be told if the broker does not confirm it.
    pub fn needs_confirmation(self) -> bool {
        !matches!(self, Self::Release | Self::Progress)
    }

    fn request(self, delivery: DeliveryRef) -> Request<'static> {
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

/// Gives `send` the requests for some ACKs, NACKs and renewals, each with how many ACKs and NACKs
/// its answer confirms. The ACKs of consecutive deliveries fold into spans. CUMULATIVE would not
/// do: it passes over deliveries whose lease has ended, and its OK does not say so.
pub(super) fn fold(
    acks: impl IntoIterator<Item = (DeliveryRef, AckAction)>,
    mut send: impl FnMut(Request<'_>, u64),
) {
    let mut span: Option<Ack> = None;
    for (delivery, kind) in acks {
        if kind != AckAction::Ack {
            send(kind.request(delivery), kind.needs_confirmation().into());
        } else if let Some(span) = span.as_mut().filter(|span| is_extended_by(span, delivery)) {
            span.delivery = delivery;
            span.options.earlier += 1;
        } else if let Some(ended) = span.replace(Ack { delivery, options: AckOptions::NONE }) {
            send(Request::Ack(ended), u64::from(ended.options.earlier) + 1);
        }
    }
    if let Some(last) = span {
        send(Request::Ack(last), u64::from(last.options.earlier) + 1);
    }
}

fn is_extended_by(Ack { delivery: last, options }: &Ack, delivery: DeliveryRef) -> bool {
    let (sequence, delivery_id) = (last.sequence + 1, last.delivery_id + 1);
    options.earlier < u8::MAX && delivery == DeliveryRef { sequence, delivery_id, ..*last }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_covers_exactly_what_was_acknowledged() {
        let ids = [(1, 1), (2, 2), (4, 3)].into_iter().chain((5..305).map(|n| (n, n)));
        let delivery = |(sequence, delivery_id)| DeliveryRef {
            subscription_id: 1,
            topic_id: 1,
            partition: 0,
            sequence,
            delivery_id,
            ownership_epoch: 1,
        };
        let mut sent = Vec::new();
        fold(ids.map(|ids| (delivery(ids), AckAction::Ack)), |request, count| match request {
            Request::Ack(ack) => sent.push((ack.delivery.sequence, ack.options.earlier, count)),
            other => panic!("{other:?}"),
        });
        assert_eq!(sent, [(2, 1, 2), (4, 0, 1), (260, 255, 256), (304, 43, 44)]);
    }
}
