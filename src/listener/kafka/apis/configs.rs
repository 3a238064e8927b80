//! Describing and changing the settings of topics, and describing those of a node.

use std::collections::BTreeSet;

use mortarmq::protocol::is_kafka_name;
use mortarmq_shards::catalog::settings::LimitsChange;
use mortarmq_shards::catalog::{AdminRequest, Definition, Topic};
use mortarmq_shards::model::RequestError;
use mortarmq_shards::model::names::OFFSETS_TOPIC;
use mortarmq_shards::partition::compact::Cleanup;
use mortarmq_shards::partition::retain::DEFAULT_AGE_MS;

use super::cluster::offsets_topic;
use super::settings::{self, Editor, MESSAGE_DEFAULT_BYTES, Shown, Takes, show};
use crate::auth::Grant;
use crate::listener::kafka::codec::{Parsed, Reader, Writer};
use crate::listener::kafka::fault::{Code, Fault, Outcome};
use crate::listener::session::Port;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
/// A topic's settings take the memory of so many lines of a listing.
const SETTINGS_WEIGHT: usize = 40;

pub async fn listed(port: &Port, name: &str, grant: Grant) -> Outcome<Topic> {
    port.token().check(grant, name)?;
    if name == OFFSETS_TOPIC {
        return if grant == Grant::See { Ok(offsets_topic()) } else { Err(Fault::unchangeable()) };
    }
    port.topic(name).await.map_err(|error| match error {
        RequestError::UnknownTopic if !is_kafka_name(name.as_bytes()) => Fault::misnamed(),
        RequestError::UnknownTopic => {
            Code::UnknownTopicOrPartition.because("there is no such topic")
        }
        other => Fault::of_topic(other),
    })
}

fn of_node(port: &Port) -> Vec<Shown> {
    let (shared, nodes) = (&port.shared, port.shared.node_count());
    let group_retention_minutes = shared.policy.kafka_group_retention_ms / 60_000;
    let all = [
        ("auto.create.topics.enable", shared.kafka_auto_create.to_string()),
        ("broker.id", shared.node_id.to_string()),
        ("default.replication.factor", nodes.to_string()),
        ("log.cleanup.policy", "delete".to_owned()),
        ("log.retention.ms", DEFAULT_AGE_MS.to_string()),
        ("message.max.bytes", MESSAGE_DEFAULT_BYTES.to_string()),
        ("min.insync.replicas", (nodes / 2 + 1).to_string()),
        ("num.partitions", shared.policy.kafka_partitions().to_string()),
        ("offsets.retention.minutes", group_retention_minutes.to_string()),
    ];
    all.map(|(name, value)| Shown { name, value, is_default: true, takes: Takes::Text }).into()
}

pub async fn describe(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let mut resources = r.structs(|r| (r.i8(), r.string(), r.array(Reader::string)));
    let (wants_synonyms, _documentation) = (r.bool(), r.since(3, Reader::bool));
    r.finish()?;
    let (mut results, mut seen) = (Vec::new(), BTreeSet::new());
    resources.retain(|(kind, name, _)| seen.insert((*kind, *name)));
    let _turn =
        port.begin_listing(resources.len().min(usize::from(u16::MAX)) * SETTINGS_WEIGHT).await;
    for (kind, name, keys) in resources {
        let mut shown = match kind {
            TOPIC => listed(port, name, Grant::See).await.map(|topic| show(&topic, &port.shared)),
            BROKER if name.is_empty() => Ok(Vec::new()),
            BROKER if name == port.shared.node_id.to_string() => Ok(of_node(port)),
            _ => Err(Code::InvalidRequest.because("only topics and this node have settings here")),
        };
        if let Ok(all) = &mut shown {
            all.retain(|setting| keys.is_empty() || keys.contains(&setting.name));
        }
        results.push((kind, name, shown));
        if results.len() % 256 == 0 {
            futures_lite::future::yield_now().await;
        }
    }
    w.throttle(0)
        .many_structs(results, |w, (kind, name, shown)| {
            w.code(&shown).reason(&shown).i8(kind).string(name);
            w.structs(shown.unwrap_or_default(), |w, setting| {
                let value_type = if matches!(setting.takes, Takes::Number) { 5 } else { 2 };
                setting.write(w, kind == BROKER);
                w.structs(wants_synonyms.then_some(&setting), |w, setting| {
                    w.string(setting.name).string(&setting.value).i8(setting.source())
                });
                w.since(3, |w| w.i8(value_type).nullable_string(None))
            })
        })
        .await;
    Ok(())
}

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

pub async fn alter(
    port: &Port,
    is_incremental: bool,
    r: &mut Reader<'_>,
    w: &mut Writer,
) -> Parsed {
    let operation = |r: &mut Reader<'_>| if is_incremental { r.i8() } else { SET };
    let resources = r.structs(|r| {
        (r.i8(), r.string(), r.structs(|r| (r.string(), operation(r), r.nullable_string())))
    });
    let is_trial = r.bool();
    r.finish()?;
    let mut results = Vec::new();
    for (kind, name, changes) in resources {
        let outcome = match kind {
            TOPIC => alter_topic(port, name, changes, is_incremental, is_trial).await,
            _ => Err(Code::InvalidRequest
                .because("only topics can be changed here; a node has its configuration file")),
        };
        results.push((kind, name, outcome));
    }
    w.throttle(0).structs(results, |w, (kind, name, outcome)| {
        w.code(&outcome).reason(&outcome).i8(kind).string(name)
    });
    Ok(())
}

async fn alter_topic(
    port: &Port,
    name: &str,
    changes: Vec<(&str, i8, Option<&str>)>,
    is_incremental: bool,
    is_trial: bool,
) -> Outcome {
    let Topic { route, limits, .. } = listed(port, name, Grant::Admin).await?;
    let policy = &port.shared.policy;
    let repeatable = settings::repeatable_age(changes.len(), is_incremental, &limits, policy);
    let deletes = Some(limits.cleanup == Cleanup::Both);
    let mut editor = Editor {
        definition: Definition {
            name: name.to_owned(),
            limits: LimitsChange { deletes, ..LimitsChange::default() },
            properties: Vec::new(),
        },
        partitions: route.shards.len() as u64,
        nodes: port.shared.node_count(),
        has_quota: limits.quota_bytes().is_some(),
        cleanup: limits.cleanup,
        before: limits,
    };
    for name in settings::reset_unless_given().filter(|_| !is_incremental) {
        editor.set(name, None)?;
    }
    for (name, operation, value) in changes {
        match (operation, name) {
            (SET | APPEND | SUBTRACT, _) if value.is_none() => {
                return Err(Code::InvalidRequest.because(settings::null_value(name)));
            }
            (SET, settings::RETENTION_MS) if value.map(str::trim) == repeatable.as_deref() => {}
            (SET, _) => editor.set(name, value)?,
            (APPEND | SUBTRACT, settings::CLEANUP) => {
                let given: Vec<_> = value.unwrap_or_default().split(',').map(str::trim).collect();
                let others = editor.cleanup.name().split(',').filter(|word| !given.contains(word));
                let words: Vec<_> =
                    others.chain(given.iter().copied().filter(|_| operation == APPEND)).collect();
                editor.set(name, Some(&words.join(",")))?
            }
            (DELETE, _) => editor.set(name, None)?,
            _ => {
                let reason = format!("{name}: it can only be set or deleted");
                return Err(Code::InvalidConfig.because(reason));
            }
        }
    }
    let request = if is_trial { AdminRequest::TryRedefine } else { AdminRequest::Redefine };
    port.ask(request(editor.definition)).await.map(drop).map_err(Fault::of_topic)
}
