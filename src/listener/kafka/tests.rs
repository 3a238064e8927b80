use super::codec::{Reader, Writer};
use super::fixtures::exchange;
use super::request::{APIS, Api};
use super::session::KafkaSession;
use crate::listener::native::fixtures::{ID, context};
use crate::listener::session::Session;

#[test]
fn too_new_an_api_versions_gets_error_35_in_a_version_0_body() {
    let (response, is_over) = exchange(18, 99, &[0]);
    let mut r = Reader::new(&response[4..]);
    assert_eq!((r.i32(), r.i16(), is_over), (7, 35, false));
    assert_eq!(r.array(|r| (r.i16(), r.i16(), r.i16()))[..2], [(0, 0, 11), (1, 4, 12)]);
    assert_eq!(response.len(), 14 + 6 * APIS.len());
}

#[test]
fn a_count_that_is_only_claimed_ends_the_connection() {
    assert_eq!(exchange(3, 1, &i32::MAX.to_be_bytes()), (vec![], true));
    assert_eq!(exchange(3, 9, &[0, 0xff, 0xff, 0xff, 0xff, 0x07]), (vec![], true));
    assert_eq!(exchange(999, 0, &[]), (vec![], true));
}

#[test]
fn a_run_of_refused_produces_with_acks_0_ends_the_connection_at_once() {
    let (mut request, mut frame) = (Writer::default(), Writer::default());
    let (key, version, correlation, acks, timeout_ms) = (0, 3, 7, 0, 1000);
    request.i16(key).i16(version).i32(correlation).string("client");
    request.nullable_string(None).i16(acks).i32(timeout_ms);
    request.topics(vec![("unknown", vec![(0, &[][..])])], Writer::bytes);
    frame.bytes(&request.out);

    let context = &mut context();
    let mut session = KafkaSession::new(ID, String::new(), context);
    session.handle_bytes(&frame.out.repeat(20), 0, context);
    assert!(!session.is_over(0), "the requests are well formed");
    session.advance(context);
    assert!(session.is_over(0));
}

#[test]
fn any_body_gets_one_whole_response_or_ends_the_connection() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (api, versions, _) in APIS {
        let mut answered = 0;
        for version in versions.clone().flat_map(|version| [version; 300]) {
            let byte = |_| [0, 0, 0, 0, 0, 1, 1, 2, 0xff, rng.u8(..)][rng.usize(..10)];
            let (response, is_over) =
                exchange(*api as i16, version, &(0..80).map(byte).collect::<Vec<_>>());
            let may_wait = matches!(api, Api::Fetch | Api::Produce);
            assert!(is_over || may_wait || !response.is_empty(), "{api:?} got no answer");
            if let Some((length, rest)) = response.split_first_chunk() {
                assert_eq!(
                    (u32::from_be_bytes(*length) as usize, &rest[..4]),
                    (rest.len(), &[0, 0, 0, 7][..])
                );
                answered += 1;
            }
        }
        assert!(answered > 0, "{api:?} was never reached");
    }
}
