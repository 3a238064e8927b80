//! A member of a native group, which acknowledges, fails, releases or just holds its deliveries.

use std::collections::VecDeque;

use mortarmq::protocol::{
    Ack, AckOptions, ControlResult, DeliveryRef, ErrorCode, Heartbeat, MemberState, Nack,
    NackOptions, NackReason, Op, Reply, Request, Response, Start, Subscribe, SubscribeOptions,
};
use mortarmq_shards::model::Origin;
use mortarmq_shards::sim::workload::{GROUPS, TOPIC};

use super::cluster::{Cluster, next_step};
use super::native::{NativeClient, decode};
use super::producer::plain;
use super::socket::Lost;

struct SimMember<'a> {
    cluster: &'a Cluster,
    group: &'static str,
    client: NativeClient<'a>,
    holding: Vec<(DeliveryRef, Origin)>,
    /// What a cumulative ACK may still settle.
    unsettled: Vec<(DeliveryRef, Origin)>,
    /// One for each unanswered request: its delivery, if it is an ACK.
    sent: VecDeque<Option<DeliveryRef>>,
}

/// Consumes until the connection is lost.
pub async fn consume(cluster: &Cluster, group: &'static str) -> Result<(), Lost> {
    let (mut client, topic_id) = NativeClient::open(cluster, "consumer", TOPIC).await?;
    client.send(Request::Publish(plain(topic_id, 0, b"")));
    assert!(client.receipt().await?.is_err(), "a token published without the grant");
    client.send(Request::Subscribe(Subscribe {
        group: group.as_bytes(),
        topic_id,
        start: Start::Earliest,
        credit_count: cluster.draw(4..60) as u16,
        credit_bytes: 0,
        options: SubscribeOptions::NONE.stream(true),
    }));
    let subscribed = client
        .reply(|reply| if let Reply::Subscribed(member) = reply { Some(member) } else { None });
    let heartbeat = Heartbeat { member: subscribed.await??, state: MemberState::Active };
    let (holding, unsettled, sent) = Default::default();
    let mut member = SimMember { cluster, group, client, holding, unsettled, sent };
    loop {
        while let Some(frame) = member.client.socket.try_read()? {
            member.handle(decode(&frame)?)?;
        }
        cluster.world().rng.shuffle(&mut member.holding);
        for (delivery, origin) in member.holding.split_off(member.holding.len() / 2) {
            member.settle(delivery, origin);
        }
        if member.sent.is_empty() && cluster.one_in(30) {
            member.send(Request::Heartbeat(heartbeat));
        }
        next_step().await;
    }
}

impl SimMember<'_> {
    fn send(&mut self, request: Request<'_>) {
        self.sent.push_back(if let Request::Ack(ack) = request {
            Some(ack.delivery)
        } else {
            None
        });
        self.client.send(request);
    }

    fn handle(&mut self, response: Response<'_>) -> Result<(), Lost> {
        let (cluster, group) = (self.cluster, self.group);
        match response {
            Response::Msg(message) => {
                let DeliveryRef { partition, sequence, delivery_id, .. } = message.delivery;
                let origin = Origin { producer: message.producer_id, seq: message.producer_seq };
                let (delivery, content) = ((partition, sequence), (message.key, message.value));
                cluster.world().oracle.delivered(group, delivery, delivery_id, origin, content);
                cluster.count(if group == GROUPS[1] { "ordered delivery" } else { "delivery" });
                self.holding.push((message.delivery, origin));
                self.unsettled.push((message.delivery, origin));
            }
            Response::Notice(notice) if cluster.one_in(2) => {
                self.send(Request::ControlAck(notice.answer(ControlResult::Ok)))
            }
            Response::Notice(_) => {}
            Response::Err(refusal) if refusal.code == ErrorCode::UNKNOWN_MEMBER => {
                return Err(Lost);
            }
            answer => {
                let acked = self.sent.pop_front().expect("every answer has its request");
                if answer == Response::Ok(Reply::Empty(Op::Ack)) {
                    let DeliveryRef { partition, sequence, delivery_id, .. } =
                        acked.expect("answers come in order");
                    cluster.world().oracle.acknowledged(group, (partition, sequence), delivery_id);
                }
            }
        }
        Ok(())
    }

    fn settle(&mut self, delivery: DeliveryRef, origin: Origin) {
        let cluster = self.cluster;
        let nack = |reason, options| Nack { delivery, reason, options };
        let draw = cluster.draw(..if cluster.is_stormy() { 16 } else { 10 });
        let cumulative = draw == 0;
        let request = match draw {
            0..10 => {
                Request::Ack(Ack { delivery, options: AckOptions::NONE.cumulative(cumulative) })
            }
            10 | 11 => Request::NackWithDetail(nack(NackReason::Retry, NackOptions::NONE), b"why"),
            12 => Request::Nack(nack(NackReason::Retry, NackOptions::NONE.release(true))),
            13 | 14 if self.group == GROUPS[2] => {
                Request::NackWithDetail(nack(NackReason::Terminal, NackOptions::NONE), b"why")
            }
            _ => return,
        };
        let ended = self.unsettled.extract_if(.., |(other, _)| {
            let is_earlier = cumulative && other.delivery_id < delivery.delivery_id;
            other.partition == delivery.partition
                && (is_earlier || other.delivery_id == delivery.delivery_id)
        });
        let ended: Vec<_> = ended.map(|(_, origin)| origin).chain([origin]).collect();
        if request.op() == Op::Ack {
            cluster.count(if cumulative { "cumulative ACK" } else { "ACK" });
            for origin in ended {
                cluster.world().oracle.handled(self.group, origin);
            }
        }
        self.send(request);
    }
}
