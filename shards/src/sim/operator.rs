//! An operator who sets the groups up, and then pauses, seeks, redrives and moves the leader.

use super::clients::{Client, Link};
use super::consumer::GROUPS;
use super::{PARTITIONS, TOPIC};
use crate::messages::{AdminAnswer, AdminRequest, Query, QueryAnswer, ToConnection};
use crate::model::{RulesChange, Seek};

#[derive(Default)]
pub struct Operator {
    /// How many of the groups have their rules.
    configured: usize,
    asking: bool,
    /// The meddled group is known not to be paused.
    resumed: bool,
}

fn configure(group: usize, change: RulesChange) -> AdminRequest {
    AdminRequest::ConfigureGroup(TOPIC.to_owned(), GROUPS[group].to_owned(), change)
}

impl Operator {
    fn meddle(&mut self, link: &mut Link<'_>) -> AdminRequest {
        let (rng, unchanged) = (&mut link.world.rng, RulesChange::default());
        let (number, sequence) = (rng.u16(..PARTITIONS), rng.u64(..60));
        let partition = link.route.topic.partition(number);
        match rng.u8(..10) {
            0 => {
                self.resumed = false;
                configure(2, RulesChange { paused: Some(rng.u8(..3) == 0), ..unchanged })
            }
            1 => configure(2, RulesChange { ordered: Some(rng.bool()), ..unchanged }),
            2 => AdminRequest::Seek(
                TOPIC.to_owned(),
                GROUPS[2].to_owned(),
                Seek(vec![(number, sequence)]),
            ),
            3 | 4 => AdminRequest::Query(vec![(
                partition.dlq(),
                Query::Redrive((1..sequence).collect()),
            )]),
            5 => AdminRequest::Query(vec![
                (partition, Query::Read(sequence)),
                (partition, Query::Explain(sequence)),
            ]),
            6 if rng.bool() => AdminRequest::Transfer(None),
            8 => configure(
                rng.usize(..3),
                RulesChange { shared: Some(rng.u8(..4) > 0), ..unchanged },
            ),
            _ => AdminRequest::Report(Default::default()),
        }
    }
}

impl Client for Operator {
    fn connected(&mut self, _: &mut Link<'_>) {
        self.asking = false;
    }

    fn on_message(&mut self, message: ToConnection, link: &mut Link<'_>) {
        self.asking = false;
        match message {
            ToConnection::Answer(Ok(AdminAnswer::Rules(rules))) => {
                self.configured += 1;
                self.resumed =
                    self.configured > GROUPS.len() && !rules.paused && !link.world.is_stormy();
                link.world.oracle.is_set_up = self.configured >= GROUPS.len();
            }
            ToConnection::Answer(Ok(AdminAnswer::QueryAnswers(answers)))
                if matches!(answers[..], [QueryAnswer::Redriven(1.., _)]) =>
            {
                link.world.count("redriven");
            }
            ToConnection::Answer(Ok(AdminAnswer::Count(1..))) => {
                link.world.count("messages given up")
            }
            ToConnection::Answer(Ok(AdminAnswer::Report(report))) => {
                for topic in report.topics.iter().filter(|topic| topic.ready) {
                    let depth: u64 = topic
                        .partitions
                        .iter()
                        .map(|partition| partition.last_sequence - partition.ack_floor)
                        .sum();
                    let counters = topic.counters;
                    assert_eq!(
                        counters.produced,
                        counters.delivered + counters.dropped + counters.dlq + depth,
                        "{topic:?}"
                    );
                }
            }
            _ => {}
        }
    }

    fn act(&mut self, link: &mut Link<'_>) {
        let patient = RulesChange { max_attempts: Some(Some(u16::MAX)), ..RulesChange::default() };
        let request = match self.configured {
            _ if self.asking => return,
            _ if let Some(topic) = link.world.hopeless.pop_first() => AdminRequest::Salvage(topic),
            group @ (0 | 1) => {
                configure(group, RulesChange { ordered: Some(group == 1), ..patient })
            }
            2 => configure(2, RulesChange::default()),
            _ if link.world.is_stormy() && link.world.one_in(15) => self.meddle(link),
            // Again and again, since a pause whose connection was lost can still take effect.
            _ if !link.world.is_stormy() && link.world.one_in(15) => {
                configure(2, RulesChange { paused: Some(false), ..RulesChange::default() })
            }
            _ => return,
        };
        self.asking = true;
        link.ask(request);
    }

    fn is_waiting(&self) -> bool {
        self.asking
    }

    fn is_done(&self) -> bool {
        self.resumed
    }
}
