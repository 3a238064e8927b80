//! The frame codec, against seeded random frames.

use mortarmq::protocol::*;
use quickcheck::{Gen, QuickCheck};

fn check(property: fn(u64)) {
    QuickCheck::new().rng(Gen::from_size_and_seed(100, 1)).tests(3000).quickcheck(property);
}

/// Whatever decodes must encode to a frame that decodes to the same.
fn round_trip(op: Op, payload: &[u8]) -> bool {
    let mut frame = Vec::new();
    if let Ok(request) = Request::decode(op, payload) {
        request.encode(&mut frame);
        assert_eq!(Request::decode(op, &frame[5..]), Ok(request));
    } else if let Ok(response) = Response::decode(op, payload) {
        response.encode(&mut frame);
        assert_eq!(Response::decode(op, &frame[5..]), Ok(response));
    }
    (0..frame.len())
        .for_each(|cut| assert_eq!(Frame::split(&frame[..cut], MAX_FRAME_BYTES), Ok(None)));
    !frame.is_empty()
}

fn frames(rng: &mut fastrand::Rng) -> Vec<Vec<u8>> {
    let mut bytes = |most| (0..rng.usize(..most)).map(|_| rng.u8(..)).collect::<Vec<_>>();
    let (key, value, mut block) = (bytes(256), bytes(300), HeadersBuf::new());
    block.push(bytes(20), bytes(20)).unwrap();
    let headers = if rng.bool() { block.as_headers() } else { Headers::EMPTY };
    let ([a, b, c], [x, y, z]) = ([(); 3].map(|()| rng.u16(..)), [(); 3].map(|()| rng.u64(..)));
    let delivery = DeliveryRef {
        subscription_id: a,
        topic_id: b,
        partition: c,
        sequence: x,
        delivery_id: y,
        ownership_epoch: z,
    };
    let member = Subscribed {
        subscription_id: a,
        member_id: x,
        membership_epoch: y as u32,
        assignment_epoch: z as u32,
    };
    let (key, value, options) = (&key[..], &value[..], PublishOptions::NONE.headers(headers));
    let requests = [
        Request::Connect(Connect {
            version: a as u8,
            token: value,
            options: ConnectOptions::NONE.extended(rng.bool()),
        }),
        Request::Declare(Declare {
            topic: key,
            partitions: a,
            options: DeclareOptions::NONE.lookup(rng.bool()),
        }),
        Request::Publish(Publish {
            topic_id: a,
            partition: b,
            producer_id: x,
            producer_seq: y,
            key,
            value,
            options,
        }),
        Request::Subscribe(Subscribe {
            group: key,
            topic_id: a,
            start: Start::Latest,
            credit_count: b,
            credit_bytes: x as u32,
            options: SubscribeOptions::NONE,
        }),
        Request::Ack(Ack {
            delivery,
            options: match rng.bool() {
                true => AckOptions::NONE.progress(rng.bool()).cumulative(rng.bool()),
                false => AckOptions::NONE.earlier(rng.u8(..)),
            },
        }),
        Request::Nack(Nack {
            delivery,
            reason: NackReason::Poison,
            options: NackOptions::NONE.delay_ms(rng.bool().then_some(x as u32)),
        }),
        Request::Pull(Pull {
            member,
            ownership_epochs: value.as_chunks().0,
            max_msgs: a,
            max_bytes: y as u32,
            wait_ms: b,
            min_bytes: z as u32,
        }),
        Request::Heartbeat(Heartbeat { member, state: MemberState::Leave }),
        Request::Admin(value),
    ];
    let options = MsgOptions::NONE.headers(headers).appended_unix_us(rng.bool().then_some(z));
    let responses = [
        Response::Msg(Msg {
            delivery,
            attempt: a,
            producer_id: x,
            producer_seq: y,
            key,
            value,
            options,
        }),
        Response::Ok(Reply::Subscribed(member)),
        Response::Err(Refusal { code: ErrorCode(a), request_op: Op::Pull, message: "why" }),
    ];
    let mut frames = vec![Vec::new(); requests.len() + responses.len()];
    let (of_requests, of_responses) = frames.split_at_mut(requests.len());
    for (request, frame) in requests.iter().zip(of_requests) {
        request.encode(frame);
        assert_eq!(Request::decode(request.op(), &frame[5..]).as_ref(), Ok(request));
    }
    responses.iter().zip(of_responses).for_each(|(response, frame)| response.encode(frame));
    frames
}

#[test]
fn every_frame_survives_the_wire() {
    check(|seed| {
        for frame in frames(&mut fastrand::Rng::with_seed(seed)) {
            let split = Frame::split(&frame, MAX_FRAME_BYTES).unwrap().unwrap();
            assert!(split.wire_bytes() == frame.len() && round_trip(split.op, split.payload));
        }
    });
}

#[test]
fn a_short_or_padded_payload_is_refused_and_a_mangled_one_never_panics() {
    check(|seed| {
        let rng = &mut fastrand::Rng::with_seed(seed);
        for mut frame in frames(rng) {
            let (op, at) = (Op::from_u8(frame[4]).unwrap(), rng.usize(5..frame.len()));
            assert!(
                !round_trip(op, &frame[5..at]) && !round_trip(op, &[&frame[5..], &[0]].concat())
            );
            frame[at] = rng.u8(..);
            round_trip(op, &frame[5..]);
        }
    });
}
