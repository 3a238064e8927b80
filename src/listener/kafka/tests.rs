use mortarmq_shards::mail::{AdminAnswer, AdminRequest, Directory, ToConnection, ToController};
use mortarmq_shards::model::{ConnectionId, Refusal};

use super::codec::Reader;
use super::request::APIS;
use super::session::KafkaSession;
use crate::listener::native::fixtures::context;
use crate::listener::session::outbox::Outgoing;
use crate::listener::session::traits::Session;

/// What a session says to one request, on a node that has no topics, and whether it then closes.
fn exchange(key: i16, version: i16, body: &[u8]) -> (Vec<u8>, bool) {
    let (context, id) = (&mut context(), ConnectionId { core: 0, key: 1 });
    let request =
        [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 7, 0, 0], body].concat();
    let mut session = KafkaSession::new(id, String::new(), 0);
    session.handle_bytes(
        &[&(request.len() as u32).to_be_bytes(), &request[..]].concat(),
        0,
        context,
    );
    loop {
        session.advance(context);
        let answer = match context.outbox.drain().next() {
            Some(Outgoing::Controller(ToController::Ask(_, AdminRequest::Directory(_)))) => {
                Ok(AdminAnswer::Directory(Directory::default()))
            }
            Some(_) => Err(Refusal::NotLeader(2)),
            None => return (session.unsent().to_vec(), session.is_over(0)),
        };
        session.handle_mail(ToConnection::Answer(answer), context);
    }
}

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
fn any_body_gets_one_whole_response_or_ends_the_connection() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (api, versions, _) in APIS {
        let mut answered = 0;
        for version in versions.clone().flat_map(|version| [version; 300]) {
            let byte = |_| [0, 0, 0, 0, 0, 1, 1, 2, 0xff, rng.u8(..)][rng.usize(..10)];
            let (response, _) =
                exchange(*api as i16, version, &(0..80).map(byte).collect::<Vec<_>>());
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
