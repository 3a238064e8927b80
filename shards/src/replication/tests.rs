//! Each part of a replica, alone.

use mortarmq_storage::disk::SimDisk;
use mortarmq_storage::record::StreamId;
use mortarmq_storage::{HardState, Range};
use raft::StateRole;
use raft::eraftpb::Message;

use super::appends::Appends;
use super::checkpoints::Checkpoints;
use super::election::Election;
use super::fetcher::Fetcher;
use super::fixtures::{Text, at, context, follower, leader};
use super::followers::Followers;
use super::node::RaftNode;
use super::rejoin::{AdmittedBy, Rejoin};
use super::repair::Repairs;
use super::{ElectionPolicy, Packet, PeerMessage};
use crate::reports::Estimator;

fn set_matched(node: &mut RaftNode, id: u64, index: u64) {
    node.raw.raft.mut_prs().get_mut(id).unwrap().matched = index;
}

fn followers_of(node: &RaftNode) -> Followers {
    let mut followers = Followers::default();
    assert!(followers.track_leadership(node));
    followers
}

#[test]
fn a_vote_is_sent_only_once_it_is_durable() {
    let disk = SimDisk::new(0);
    let (mut node, mut appends, mut latency) =
        (follower(&disk), Appends::default(), Estimator::default());
    disk.set_faults(|faults| faults.stalled = true);
    appends.append(Vec::new(), HardState { term: 1, vote: 2, ..HardState::default() }, &node);
    appends.hold(1, vec![Message::new()]);
    let mut sent = |appends: &mut Appends| {
        let poll = |_| appends.poll(&mut context(), &mut node, &mut latency).unwrap().len();
        (0..50).map(poll).sum::<usize>()
    };
    assert_eq!((sent(&mut appends), appends.stalled_ms(at(300))), (0, 300));
    disk.set_faults(|faults| faults.stalled = false);
    assert_eq!((sent(&mut appends), appends.stalled_ms(at(300))), (1, 0));
    assert_eq!(node.log().hard_state().vote, 2);
}

#[test]
fn a_hard_state_is_written_alone_only_if_it_has_changed() {
    let (node, mut appends) = (follower(&SimDisk::new(0)), Appends::default());
    assert!(!appends.close(HardState::default(), false, &node));
    assert!(appends.close(HardState { term: 1, ..HardState::default() }, false, &node));
}

#[test]
fn a_checkpoint_that_found_the_disk_full_is_tried_again_later() {
    let disk = SimDisk::new(0);
    let (mut node, mut checkpoints) = (follower(&disk), Checkpoints::default());
    let poll = |checkpoints: &mut Checkpoints, node: &RaftNode| {
        for _ in 0..200 {
            let (mut repairs, state) = (Repairs::default(), Text(vec![7; 100_000]));
            checkpoints.poll(&mut context(), false, node, &mut repairs, &state).unwrap();
        }
    };
    disk.set_faults(|faults| faults.capacity_bytes = 0);
    checkpoints.request();
    poll(&mut checkpoints, &node);
    assert!(checkpoints.is_requested() && !checkpoints.is_busy(at(499)));
    disk.set_faults(|faults| faults.capacity_bytes = u64::MAX);
    node.now = at(500);
    poll(&mut checkpoints, &node);
    assert!(!checkpoints.is_requested() && !checkpoints.is_saving());
}

#[test]
fn only_a_replica_that_has_its_vote_and_is_willing_stands_for_election() {
    let stands = |policy, has_vote| {
        let (mut node, mut election) = (follower(&SimDisk::new(0)), Election::default());
        election.set_policy(policy);
        (0..20).for_each(|_| election.tick(&mut node, has_vote));
        node.raw.raft.state != StateRole::Follower
    };
    assert!(stands(ElectionPolicy::Any, true));
    assert!(!stands(ElectionPolicy::Lead, false));
    assert!(!stands(ElectionPolicy::Abstain, true));
}

#[test]
fn a_leader_hands_over_only_to_a_follower_that_is_in_sync() {
    let (mut node, mut election) = (leader(), Election::default());
    election.set_policy(ElectionPolicy::Favour(2));
    let mut followers = followers_of(&node);
    assert_eq!(election.successor(&node, &followers), None);
    set_matched(&mut node, 2, 1);
    followers.heard_from(2, &mut node);
    assert_eq!(election.successor(&node, &followers), Some(2));
}

#[test]
fn a_silent_follower_falls_out_of_sync_and_later_holds_no_entries_back() {
    let mut node = leader();
    let mut followers = followers_of(&node);
    for id in [2, 3] {
        set_matched(&mut node, id, 1);
        followers.heard_from(id, &mut node);
    }
    assert!(!followers.has_laggard(&node));
    node.now = at(1001);
    followers.heard_from(3, &mut node);
    assert_eq!(
        (Vec::from_iter(followers.successors(&node)), followers.needed_from(&node)),
        (vec![3], 2)
    );
    node.now = at(62_000);
    assert_eq!(followers.needed_from(&node), u64::MAX);
}

#[test]
fn a_follower_that_lost_its_log_is_admitted_once_an_entry_has_committed_without_it() {
    let (mut node, mut out) = (leader(), Vec::new());
    let mut followers = followers_of(&node);
    set_matched(&mut node, 2, 1);
    followers.handle_rejoin(2, 77, &mut node, &mut out);
    node.raw.raft.raft_log.committed = 1;
    followers.grant_admissions(&mut node, &mut out);
    assert!(out.is_empty() && followers.awaits_admission(2) && node.matched(2) == 0);
    node.raw.raft.raft_log.committed = 2;
    followers.grant_admissions(&mut node, &mut out);
    let is_admit =
        |packet: &Packet| matches!(packet.message, PeerMessage::Admit { nonce: 77, index: 2, .. });
    assert!(
        matches!(&out[..], [(2, packet)] if is_admit(packet)) && !followers.awaits_admission(2)
    );
}

#[test]
fn a_rejoiner_takes_no_admission_that_was_meant_for_an_earlier_start() {
    let (mut node, mut out) = (follower(&SimDisk::new(0)), Vec::new());
    let (mut rejoin, admitted) = (Rejoin::new(&node), AdmittedBy { leader: 2, term: 0, index: 0 });
    assert!(!rejoin.is_admitted_by(2, 0, &mut out));
    let PeerMessage::Rejoin { nonce } = out[0].1.message else { panic!("it asks for admission") };
    rejoin.handle_admit(nonce + 1, admitted);
    assert!(!rejoin.finish(&mut node));
    rejoin.handle_admit(nonce, AdmittedBy { index: 1, ..admitted });
    assert!(rejoin.is_admitted_by(2, 0, &mut out) && !rejoin.finish(&mut node));
    rejoin.handle_admit(nonce, admitted);
    assert!(rejoin.finish(&mut node));
    assert_eq!(node.raw.raft.vote, 2, "it must not vote for another in that term");
}

#[test]
fn damage_is_listed_once_and_is_beyond_repair_only_when_no_peer_gives_it() {
    let (node, mut repairs, fetcher) =
        (follower(&SimDisk::new(0)), Repairs::default(), Fetcher::new(0));
    let range = |first, last| Range { stream: StreamId(4096), first, last };
    for (first, last) in [(3, 4), (1, 9), (5, 5)] {
        repairs.report(node.log().gap(range(first, last)), &node);
    }
    assert_eq!(Vec::from_iter(repairs.damage()), [range(1, 9)]);
    repairs.tick(&node, &fetcher);
    for peer in [2, 3] {
        assert_eq!(repairs.beyond_repair(&node), []);
        assert!(!repairs.poll(&mut context(), &node).unwrap());
        fetcher.set_patience(peer, false);
    }
    (0..50).for_each(|_| assert!(!repairs.poll(&mut context(), &node).unwrap()));
    assert_eq!(repairs.beyond_repair(&node), [range(1, 9)]);
}
