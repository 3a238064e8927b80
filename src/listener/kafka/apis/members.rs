//! Joining a group, staying in it and leaving it. The group's coordinator decides.

use std::collections::BTreeSet;

use bytes::Bytes;
use mortarmq_shards::groups::messages::{Claim, Generation, GroupAnswer, GroupRequest, Profile};

use super::coordinator::{check_group, claim_group, coordinate};
use crate::auth::Grant;
use crate::listener::kafka::codec::{Parsed, Reader, Writer};
use crate::listener::kafka::fault::{Code, Outcome};
use crate::listener::session::Port;

const SESSION_MS: std::ops::RangeInclusive<i32> = 1000..=1_800_000;
const PROTOCOLS_MAX: usize = 32;

/// Sends a member's request to the coordinator, if its token may use the group.
async fn as_member(
    port: &Port,
    claim: Claim,
    request: impl FnOnce(Claim) -> GroupRequest,
) -> Outcome<GroupAnswer> {
    let group = claim.group.clone();
    check_group(port, &group, []).await?;
    coordinate(port, &group, request(claim)).await
}

async fn as_joiner(port: &Port, claim: Claim, profile: Profile) -> Outcome<GroupAnswer> {
    let group = claim.group.clone();
    check_group(port, &group, profile.topics.iter().map(String::as_str)).await?;
    // A token that can consume nothing could otherwise become a group's owner.
    if !port.token().principal.is_consumer() {
        return Err(Code::GroupAuthorizationFailed.into());
    }
    claim_group(port, &group).await?;
    coordinate(port, &group, GroupRequest::Join(claim, profile.into())).await
}

/// Reads the fields that identify a member. `instances` is the version that added static members.
pub fn claim(r: &mut Reader<'_>, instances: i16) -> Claim {
    let (group, generation, member) = (r.string().to_owned(), r.i32(), r.string().to_owned());
    Claim { group, generation, member, instance: instance(r, instances) }
}

/// A member that names no generation.
fn outsider(group: &str, member: &str, instance: Option<String>) -> Claim {
    Claim { group: group.to_owned(), generation: -1, member: member.to_owned(), instance }
}

fn instance(r: &mut Reader<'_>, since: i16) -> Option<String> {
    r.since(since, Reader::nullable_string).flatten().map(str::to_owned)
}

fn named_bytes(r: &mut Reader<'_>) -> Vec<(String, Bytes)> {
    r.structs(|r| (r.string().to_owned(), Bytes::copy_from_slice(r.bytes())))
}

/// The topics in a member's metadata, if it is a consumer's.
pub fn subscription<'a>(protocol_type: &str, metadata: &'a [u8]) -> Option<Vec<&'a str>> {
    let mut r = Reader::new(metadata);
    let (_version, topics) = (r.i16(), r.array(Reader::string));
    (protocol_type == "consumer" && r.check().is_ok()).then_some(topics)
}

/// A subscription to a topic that the token cannot read must have no effect on that topic.
fn consumed_topics(port: &Port, protocol_type: &str, protocols: &[(String, Bytes)]) -> Vec<String> {
    let all = protocols
        .iter()
        .take(PROTOCOLS_MAX)
        .filter_map(|(_, metadata)| subscription(protocol_type, metadata));
    let (topics, token) = (BTreeSet::from_iter(all.flatten()), port.token());
    let consumed = topics.into_iter().filter(|topic| token.allows(Grant::Consume, topic));
    consumed.map(str::to_owned).collect()
}

pub async fn join(port: &Port, client_id: &str, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (group, session_ms, rebalance_ms, member) =
        (r.string(), r.i32(), r.since(1, Reader::i32), r.string());
    let claim = outsider(group, member, instance(r, 5));
    let (protocol_type, protocols) = (r.string(), named_bytes(r));
    let profile = Profile {
        client_id: client_id.to_owned(),
        address: port.address.clone(),
        session_ms: session_ms.max(0) as u64,
        rebalance_ms: rebalance_ms.unwrap_or(session_ms).max(0) as u64,
        topics: consumed_topics(port, protocol_type, &protocols),
        protocol_type: protocol_type.to_owned(),
        protocols,
        awaits_id: r.version >= 4,
        can_skip_assignment: r.version >= 9,
    };
    let _reason = r.since(8, Reader::nullable_string);
    r.finish()?;
    let answer = if !SESSION_MS.contains(&session_ms) {
        Err(Code::InvalidSessionTimeout.into())
    } else if profile.protocols.len() > PROTOCOLS_MAX {
        Err(Code::InconsistentGroupProtocol.into())
    } else {
        as_joiner(port, claim, profile).await
    };
    let outside = |member| Generation { generation: -1, member, ..Generation::default() };
    let (outcome, joined) = match answer {
        Ok(GroupAnswer::Joined(joined)) => (Ok(()), joined),
        Ok(GroupAnswer::IdRequired(id)) => (Err(Code::MemberIdRequired.into()), outside(id)),
        other => (other.map(drop), outside(member.to_owned())),
    };
    let is_named = outcome.is_ok() || w.version < 7;
    w.throttle(2)
        .code(&outcome)
        .i32(joined.generation)
        .since(7, |w| w.nullable_string(is_named.then_some(&joined.protocol_type)))
        .nullable_string(is_named.then_some(&joined.protocol))
        .string(&joined.leader)
        .since(9, |w| w.bool(joined.skips_assignment))
        .string(&joined.member)
        .structs(joined.members, |w, member| {
            w.string(&member.id)
                .since(5, |w| w.nullable_string(member.instance.as_deref()))
                .bytes(&member.metadata)
        });
    Ok(())
}

pub async fn sync(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let (claim, _protocol, assignments) =
        (claim(r, 3), r.since(5, |r| (r.string(), r.string())), named_bytes(r));
    r.finish()?;
    let answer = as_member(port, claim, |claim| GroupRequest::Sync(claim, assignments)).await;
    let (kind, protocol, assignment) = match &answer {
        Ok(GroupAnswer::Assigned(kind, protocol, assignment)) => {
            (Some(&**kind), Some(&**protocol), &assignment[..])
        }
        _ => Default::default(),
    };
    port.make_room(assignment.len()).await;
    w.throttle(1)
        .code(&answer)
        .since(5, |w| w.nullable_string(kind).nullable_string(protocol))
        .bytes(assignment);
    Ok(())
}

pub async fn heartbeat(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let claim = claim(r, 3);
    r.finish()?;
    w.throttle(1).code(&as_member(port, claim, GroupRequest::Heartbeat).await);
    Ok(())
}

pub async fn leave(port: &Port, r: &mut Reader<'_>, w: &mut Writer) -> Parsed {
    let group = r.string();
    let member = |r: &mut Reader<'_>| {
        let claim = outsider("", r.string(), instance(r, 3));
        let _reason = r.since(5, Reader::string);
        claim
    };
    let claims = if r.version < 3 { vec![member(r)] } else { r.structs(member) };
    r.finish()?;
    let (mut outcome, mut left) = (Ok(()), Vec::new());
    for claim in claims {
        let in_group = Claim { group: group.to_owned(), ..claim.clone() };
        let result = as_member(port, in_group, GroupRequest::Leave).await.map(drop);
        if result.as_ref().is_err_and(|fault| {
            r.version < 3 || !matches!(fault.code, Code::UnknownMemberId | Code::FencedInstanceId)
        }) {
            outcome = result;
            break;
        }
        left.push((claim, result));
    }
    w.throttle(1).code(&outcome).since(3, |w| {
        w.structs(left, |w, (claim, result)| {
            w.string(&claim.member).nullable_string(claim.instance.as_deref()).code(&result)
        })
    });
    Ok(())
}
