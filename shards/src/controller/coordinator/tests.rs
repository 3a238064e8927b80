use bytes::Bytes;

use super::*;
use crate::controller::outgoing::Outgoing;
use crate::messages::internal::Envelope;
use crate::messages::{Event, Generation, Profile, ToConnection};

struct Rig(Coordinator, u64);

impl Rig {
    fn new() -> Self {
        Self(Coordinator::new(1 << 20), 0)
    }

    fn turn(&mut self, work: impl FnOnce(&mut Coordinator, &mut Turn<'_>)) -> Vec<GroupAnswer> {
        let mut out = Outgoing::default();
        work(&mut self.0, &mut Turn { now_ms: self.1, out: &mut out });
        let answer = |message| match message {
            Envelope::Core(
                _,
                Event::Message(_, ToConnection::Answer(Ok(AdminAnswer::Coordinator(answer)))),
            ) => answer,
            other => panic!("{other:?}"),
        };
        out.drain().map(answer).collect()
    }

    fn ask(&mut self, request: GroupRequest) -> Vec<GroupAnswer> {
        self.turn(|coordinator, on| {
            coordinator.ask((ConnectionId::new(0, 1), request), (&Catalog::default(), 1), on)
        })
    }

    fn join(&mut self, claim: Claim, protocol: &str) -> Vec<GroupAnswer> {
        let (protocol_type, protocols) =
            ("consumer".to_owned(), vec![(protocol.to_owned(), Bytes::new())]);
        let profile = Profile {
            session_ms: 6000,
            rebalance_ms: 3000,
            protocol_type,
            protocols,
            ..Profile::default()
        };
        self.ask(GroupRequest::Join(claim, profile.into()))
    }

    fn wait(&mut self, ms: u64) -> Vec<GroupAnswer> {
        self.1 += ms;
        self.turn(Coordinator::tick)
    }

    /// The one member of a stable group.
    fn sole_member(&mut self, instance: Option<&str>) -> Claim {
        let fresh = Claim { instance: instance.map(str::to_owned), ..Claim::default() };
        assert_eq!(self.join(fresh.clone(), "range"), []);
        let claim = claim_of(&self.wait(500)[0], fresh);
        let synced =
            self.ask(GroupRequest::Sync(claim.clone(), vec![(claim.member.clone(), "all".into())]));
        assert_eq!(
            synced,
            [GroupAnswer::Assigned("consumer".into(), "range".into(), "all".into())]
        );
        claim
    }
}

fn claim_of(answer: &GroupAnswer, before: Claim) -> Claim {
    let GroupAnswer::Joined(Generation { generation, member, .. }) = answer else {
        panic!("{answer:?}")
    };
    Claim { generation: *generation, member: member.clone(), ..before }
}

#[test]
fn a_member_that_does_not_join_again_is_left_out_and_can_no_longer_commit() {
    let mut rig = Rig::new();
    let slow = rig.sole_member(None);
    assert_eq!(
        rig.join(Claim::default(), "other"),
        [GroupAnswer::Failed(GroupError::InconsistentProtocol)]
    );
    assert_eq!(rig.join(Claim::default(), "range"), []);
    assert_eq!(
        rig.ask(GroupRequest::Heartbeat(slow.clone())),
        [GroupAnswer::Failed(GroupError::Rebalancing)]
    );
    assert_eq!(rig.0.admit_commit(&slow, rig.1), Ok(()));
    assert_eq!(rig.wait(2999), []);
    assert_eq!(claim_of(&rig.wait(1)[0], Claim::default()).generation, 2);
    assert_eq!(rig.0.admit_commit(&slow, rig.1), Err(GroupError::UnknownMember));
}

#[test]
fn a_static_member_takes_over_with_no_rebalance_and_fences_its_former_self() {
    let mut rig = Rig::new();
    let old = rig.sole_member(Some("a"));
    let fresh = Claim { member: String::new(), ..old.clone() };
    let new = claim_of(&rig.join(fresh.clone(), "range")[0], fresh);
    assert_eq!(new.generation, old.generation);
    assert!(
        matches!(&rig.ask(GroupRequest::Sync(new, vec![]))[0], GroupAnswer::Assigned(.., assignment) if assignment == "all")
    );
    assert_eq!(rig.ask(GroupRequest::Heartbeat(old)), [GroupAnswer::Failed(GroupError::Fenced)]);
}

#[test]
fn a_commit_from_no_member_is_taken_only_once_the_silent_ones_are_gone() {
    let (mut rig, manual) = (Rig::new(), Claim { generation: -1, ..Claim::default() });
    rig.sole_member(None);
    rig.wait(5999);
    assert_eq!(rig.0.admit_commit(&manual, rig.1), Err(GroupError::UnknownMember));
    rig.wait(1);
    assert_eq!(rig.0.admit_commit(&manual, rig.1), Ok(()));
}
