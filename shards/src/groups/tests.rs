use bytes::Bytes;

use super::coordinator::Coordinator;
use super::fences::CommitFences;
use super::idle::CatalogTime;
use super::messages::{
    Claim, Generation, GenerationId, GroupAnswer, GroupError, GroupRequest, Profile,
};
use super::slots::CoordinatorSlots;
use super::state::GroupStates;
use super::table::GroupTable;
use crate::catalog::{Catalog, Edit};
use crate::messages::ReplyTo;
use crate::model::{ConnectionId, GroupId, RequestError, ShardId, TICK_MS, TopicId};
use crate::partition::deliver::{CommittedOffset, GroupKind, GroupRules, Start};
use crate::shard::{Command, ControlRecord, CursorKey, ShardState};
use crate::stored::{decode, encode};

const SHARD: ShardId = ShardId(0);
const ASKER: ReplyTo = ReplyTo { connection: ConnectionId::new(0, 1), correlation_id: 1 };
const SESSION_MS: u64 = 6000;

/// A shard's leader and its log.
struct Leader {
    coordinator: Coordinator,
    stored: GroupStates,
    leader_epoch: u64,
    now_ms: u64,
    records: usize,
}

impl Leader {
    fn new() -> Self {
        let (mut coordinator, stored) = (Coordinator::new(SHARD), GroupStates::default());
        coordinator.set_budget(1 << 20);
        let mut leader = Self { coordinator, stored, leader_epoch: 0, now_ms: 0, records: 0 };
        leader.fail_over();
        leader
    }

    /// The next leader starts from a checkpoint. Returns how many were left without an answer.
    fn fail_over(&mut self) -> usize {
        self.stored = decode(&encode(&self.stored)).unwrap();
        self.stored.recount();
        self.leader_epoch += 1;
        let unanswered = self.coordinator.step_down().count();
        self.coordinator.start_serving(self.leader_epoch, &self.stored, self.now_ms);
        unanswered
    }

    fn commit(&mut self) -> Vec<GroupAnswer> {
        for (name, change) in Vec::from_iter(self.coordinator.take_changes()) {
            self.coordinator.change_committed(&name);
            self.stored.apply(name, decode(&encode(&change)).unwrap());
            self.records += 1;
        }
        std::iter::from_fn(|| Some(self.coordinator.poll_answer()?.1)).collect()
    }

    fn send(&mut self, request: GroupRequest) {
        self.coordinator.ask(ASKER, request, self.now_ms);
    }

    fn ask(&mut self, request: GroupRequest) -> Vec<GroupAnswer> {
        self.send(request);
        self.commit()
    }

    fn error(&mut self, request: GroupRequest) -> Option<GroupError> {
        match self.ask(request).pop().unwrap() {
            GroupAnswer::Failed(error) => Some(error),
            _ => None,
        }
    }

    fn wait(&mut self, ms: u64) -> Vec<GroupAnswer> {
        self.now_ms += ms;
        self.coordinator.tick(self.now_ms);
        self.commit()
    }

    fn assignment(&mut self, claim: &Claim, assigned: &[(&Claim, &'static str)]) -> Bytes {
        let assigned = assigned.iter().map(|(to, bytes)| (to.member.clone(), Bytes::from(*bytes)));
        match self.ask(GroupRequest::Sync(claim.clone(), assigned.collect())).pop() {
            Some(GroupAnswer::Assigned(.., assignment)) => assignment,
            other => panic!("{other:?}"),
        }
    }

    /// The one member of a stable group.
    fn sole_member(&mut self, instance: Option<&str>) -> Claim {
        let fresh = Claim { instance: instance.map(str::to_owned), ..Claim::default() };
        assert!(self.ask(join(&fresh, "range")).is_empty());
        let claim = claim_of(&self.wait(500)[0], fresh);
        assert_eq!(self.assignment(&claim, &[(&claim, "all")]), "all");
        claim
    }

    fn generation(&mut self, claim: &Claim) -> GenerationId {
        match self.ask(commit(claim)).pop() {
            Some(GroupAnswer::Admitted(Some(generation))) => generation,
            other => panic!("{other:?}"),
        }
    }
}

fn profile(protocol: &str) -> Profile {
    Profile {
        session_ms: SESSION_MS,
        rebalance_ms: 3000,
        protocol_type: "consumer".to_owned(),
        protocols: vec![(protocol.to_owned(), Bytes::new())],
        ..Profile::default()
    }
}

fn join(claim: &Claim, protocol: &str) -> GroupRequest {
    GroupRequest::Join(claim.clone(), profile(protocol).into())
}

fn heartbeat(claim: &Claim) -> GroupRequest {
    GroupRequest::Heartbeat(claim.clone())
}

fn commit(claim: &Claim) -> GroupRequest {
    GroupRequest::Commit(claim.clone(), Vec::new())
}

fn claim_of(answer: &GroupAnswer, before: Claim) -> Claim {
    let GroupAnswer::Joined(Generation { generation, member, .. }) = answer else {
        panic!("{answer:?}")
    };
    Claim { generation: *generation, member: member.clone(), ..before }
}

#[test]
fn a_member_that_does_not_join_again_is_left_out_and_can_no_longer_commit() {
    let (mut leader, new) = (Leader::new(), Claim::default());
    let slow = leader.sole_member(None);
    assert_eq!(leader.error(join(&new, "other")), Some(GroupError::InconsistentProtocol));
    assert!(leader.ask(join(&new, "range")).is_empty());
    assert_eq!(leader.error(heartbeat(&slow)), Some(GroupError::Rebalancing));
    assert_eq!(leader.error(commit(&slow)), None);
    assert!(leader.wait(2999).is_empty());
    assert_eq!(claim_of(&leader.wait(1)[0], new).generation, 2);
    assert_eq!(leader.error(commit(&slow)), Some(GroupError::UnknownMember));
}

#[test]
fn a_static_member_takes_over_with_no_rebalance_and_fences_its_former_self() {
    let mut leader = Leader::new();
    let old = leader.sole_member(Some("a"));
    let fresh = Claim { member: String::new(), ..old.clone() };
    let new = claim_of(&leader.ask(join(&fresh, "range"))[0], fresh);
    assert_eq!(new.generation, old.generation);
    leader.fail_over();
    assert_eq!(leader.assignment(&new, &[]), "all");
    assert_eq!(leader.error(heartbeat(&old)), Some(GroupError::Fenced));
}

#[test]
fn a_commit_from_no_member_is_taken_only_once_the_silent_ones_are_gone() {
    let (mut leader, manual) = (Leader::new(), Claim { generation: -1, ..Claim::default() });
    leader.sole_member(None);
    leader.wait(SESSION_MS - 1);
    assert_eq!(leader.error(commit(&manual)), Some(GroupError::UnknownMember));
    leader.wait(TICK_MS);
    assert_eq!(leader.error(commit(&manual)), None);
}

#[test]
fn a_new_leader_keeps_the_generation_and_starts_the_sessions_afresh() {
    let mut leader = Leader::new();
    let member = leader.sole_member(None);
    let (generation, records) = (leader.generation(&member), leader.records);
    for _ in 0..3 {
        leader.wait(SESSION_MS - 1);
        leader.fail_over();
    }
    assert_eq!(leader.error(heartbeat(&member)), None);
    assert_eq!(leader.assignment(&member, &[]), "all");
    assert_eq!((leader.generation(&member), leader.records), (generation, records));
    leader.wait(SESSION_MS);
    assert_eq!(leader.error(heartbeat(&member)), Some(GroupError::UnknownMember));
}

#[test]
fn nobody_is_told_what_is_not_committed() {
    let mut leader = Leader::new();
    let profile = Box::new(Profile { awaits_id: true, ..profile("range") });
    leader.send(GroupRequest::Join(Claim::default(), profile));
    assert!(leader.coordinator.poll_answer().is_none());
    let Some(GroupAnswer::IdRequired(member)) = leader.commit().pop() else { panic!() };
    leader.fail_over();

    let invited = Claim { member, ..Claim::default() };
    leader.ask(join(&invited, "range"));
    leader.coordinator.tick(500);
    assert!(leader.coordinator.poll_answer().is_none());
    assert_eq!(leader.fail_over(), 1);
    let member = claim_of(&leader.ask(join(&invited, "range"))[0], invited.clone());
    assert_eq!((member.generation, &member.member), (1, &invited.member));
}

#[test]
fn a_rebalance_goes_on_across_a_failover_at_each_step() {
    let mut leader = Leader::new();
    let first = leader.sole_member(None);
    let new = Claim { instance: Some("b".to_owned()), ..Claim::default() };
    leader.ask(join(&new, "range"));
    assert_eq!(leader.fail_over(), 1);
    assert_eq!(leader.error(heartbeat(&first)), Some(GroupError::Rebalancing));
    leader.ask(join(&new, "range"));
    let answers = leader.ask(join(&first, "range"));
    let (first, second) = (claim_of(&answers[0], first), claim_of(&answers[1], new));
    leader.fail_over();
    assert_eq!(leader.assignment(&first, &[(&first, "even"), (&second, "odd")]), "even");
    leader.fail_over();
    assert_eq!((second.generation, leader.assignment(&second, &[])), (2, "odd".into()));
}

#[test]
fn a_full_coordinator_refuses_newcomers_and_serves_its_members() {
    let mut leader = Leader::new();
    let member = leader.sole_member(None);
    leader.coordinator.set_budget(leader.stored.bytes() as u64);
    assert_eq!(leader.error(join(&Claim::default(), "range")), Some(GroupError::Full));
    let member = claim_of(&leader.ask(join(&member, "range"))[0], member);
    assert_eq!(leader.assignment(&member, &[(&member, "all")]), "all");
    assert_eq!(leader.error(GroupRequest::Forget(String::new())), Some(GroupError::NotEmpty));
    leader.ask(GroupRequest::Leave(member));
    leader.ask(GroupRequest::Forget(String::new()));
    assert_eq!(leader.stored, GroupStates::default());
}

#[test]
fn a_partition_refuses_a_commit_that_a_later_generations_has_overtaken() {
    let mut leader = Leader::new();
    let member = leader.sole_member(None);
    let old = leader.generation(&member);
    // The group is deleted, so that its next member is in generation 1 too.
    leader.ask(GroupRequest::Leave(member));
    leader.ask(GroupRequest::Forget(String::new()));
    leader.fail_over();
    let member = leader.sole_member(None);
    let new = leader.generation(&member);

    let (topic, group, mut state) = (TopicId(1), GroupId(1), ShardState::default());
    let cursor = CursorKey { partition: topic.partition(0), group };
    let create_group =
        Command::CreateGroup { topic, group, name: String::new(), start: Start::Earliest };
    let commands = [Command::CreateTopic { topic, numbers: vec![0], total: 1 }, create_group];
    for (serial, command) in (1..).zip(commands) {
        state.apply(ControlRecord::Command(serial, command), &mut Vec::new());
    }
    state.partitions.get_mut(&cursor.partition).unwrap().last = 10;
    let mut fences = CommitFences::default();
    assert!(fences.pass(cursor, Some(old), &state).unwrap().is_some());
    let record = fences.pass(cursor, Some(new), &state).unwrap().unwrap();
    assert_eq!(fences.pass(cursor, Some(old), &state), Err(RequestError::StaleEpoch));

    state.apply(record, &mut Vec::new());
    for offset in [9, 2] {
        let offset = CommittedOffset { offset, epoch: -1, metadata: String::new() };
        state.apply(ControlRecord::Committed(cursor, Some(offset)), &mut Vec::new());
    }
    let (state, mut fences) =
        (ShardState::decode(&state.encode()).unwrap(), CommitFences::default());
    assert_eq!(fences.pass(cursor, Some(old), &state), Err(RequestError::StaleEpoch));
    assert_eq!(fences.pass(cursor, Some(new), &state), Ok(None));
}

#[test]
fn a_group_loses_no_offsets_while_its_coordinator_is_away() {
    let (mut catalog, mut table, mut leader) =
        (Catalog::default(), GroupTable::default(), Leader::new());
    let route = catalog.place("t", 1, 1).unwrap();
    let (topic, group) = (route.topic, GroupId(1));
    let create = Command::CreateGroup { topic, group, name: String::new(), start: Start::Earliest };
    let rules = GroupRules::of(GroupKind::Kafka);
    catalog.edit(Edit::Create { route, epoch: 1 });
    catalog.edit(Edit::Command(topic, create));
    catalog.edit(Edit::Command(topic, Command::ConfigureGroup(group, rules)));
    catalog.edit(Edit::Slots(CoordinatorSlots::over(1)));
    let outsider = Claim { generation: -1, ..Claim::default() };
    leader.ask(GroupRequest::Commit(outsider, vec![group]));
    table.on_news(SHARD, leader.coordinator.poll_news(&leader.stored).unwrap(), &catalog);

    let mut keeps = |has_failed_over: bool, now_ms| {
        if has_failed_over {
            leader.fail_over();
            table.on_news(SHARD, leader.coordinator.poll_news(&leader.stored).unwrap(), &catalog);
        }
        let time = CatalogTime { now_ms, ahead_ms: 0 };
        table.next_round(&catalog);
        catalog.edit(Edit::All(table.expire_offsets(&catalog, 1000, time)));
        catalog.kafka_groups().count() == 1
    };
    assert!(keeps(false, 0) && keeps(true, 6000) && keeps(false, 6999));
    assert!(!keeps(false, 7000));
}

#[test]
fn a_names_slot_never_changes_and_few_shards_have_slots() {
    let slots = CoordinatorSlots::over(100);
    assert_eq!(slots.shards().len(), 8);
    assert_eq!(["", "a"].map(|name| slots.shard_of(name).unwrap().0), [5, 4]);
    assert_eq!(CoordinatorSlots::default().shard_of("a"), None);
}
