//! The calls that answer with queues' URLs.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use mortarmq_shards::model::RequestError;
use mortarmq_shards::queues::QueueName;
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use crate::auth::Grant;
use crate::listener::sqs::fault::{Outcome, invalid, required, within};
use crate::listener::sqs::names::DEFAULT_GROUP;
use crate::listener::sqs::queue::list;

const PAGE_MAX: u64 = 1000;

#[derive(Deserialize)]
pub struct UrlRequest {
    #[serde(rename = "QueueName")]
    topic: Option<String>,
    #[serde(rename = "QueueOwnerAWSAccountId")]
    group: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Listing {
    queue_url: Option<String>,
    queue_name_prefix: Option<String>,
    max_results: Option<i64>,
    next_token: Option<String>,
}

pub async fn url(call: &Call<'_>, request: UrlRequest) -> Outcome<Value> {
    let group =
        request.group.filter(|group| !group.is_empty()).unwrap_or_else(|| DEFAULT_GROUP.to_owned());
    let name = QueueName { topic: required("QueueName", request.topic)?, group };
    // A sender needs the URL, whoever owns the queue.
    let grant = if call.check(Grant::Publish, &name).is_ok() { Grant::Publish } else { Grant::See };
    let queue = call.named(name, grant).await?;
    Ok(json!({ "QueueUrl": call.url(&queue.name) }))
}

/// One page of the queues that `is_wanted` picks, given each with its dead-letter queue. Returns
/// their URLs, and the rest of the answer.
async fn page(
    call: &Call<'_>,
    request: &Listing,
    is_wanted: impl Fn(&QueueName, Option<&QueueName>) -> bool,
) -> Outcome<(Vec<String>, Value)> {
    let limit = within("MaxResults", request.max_results, 1, PAGE_MAX)?;
    let read = |token: &String| {
        let (topic, group) = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
        Some(QueueName { topic, group })
    };
    let unknown = || invalid("NextToken is not from an earlier page");
    let first =
        request.next_token.as_ref().map(|token| read(token).ok_or_else(unknown)).transpose()?;
    let catalog = call.port.catalog().await;
    // A node that has lost its data, and reaches no leader, would say that there are no queues.
    if !catalog.is_recovered {
        return Err(RequestError::MetadataReadOnly.into());
    }
    let _turn = call.port.begin_listing(catalog.group_count()).await;
    let mut visible = Vec::new();
    for (name, target) in list(&catalog, None) {
        let is_candidate = Some(&name) >= first.as_ref() && is_wanted(&name, target.as_ref());
        if is_candidate && visible.len() <= PAGE_MAX as usize && call.may_see(&name).await? {
            visible.push(name);
        }
    }
    let (count, mut answer) = (limit.unwrap_or(PAGE_MAX) as usize, json!({}));
    if let Some(QueueName { topic, group }) = limit.and(visible.get(count)) {
        answer["NextToken"] = URL_SAFE_NO_PAD.encode(json!([topic, group]).to_string()).into();
    }
    Ok((visible.iter().take(count).map(|name| call.url(name)).collect(), answer))
}

/// Lists only the default group's queues, since job frameworks tell queues apart by the last part
/// of the URL.
pub async fn queues(call: &Call<'_>, request: Listing) -> Outcome<Value> {
    let prefix = request.queue_name_prefix.as_deref().unwrap_or_default();
    let (urls, mut answer) = page(call, &request, |name, _| {
        name.group == DEFAULT_GROUP && name.topic.starts_with(prefix)
    })
    .await?;
    if !urls.is_empty() {
        answer["QueueUrls"] = urls.into();
    }
    Ok(answer)
}

pub async fn sources(call: &Call<'_>, mut request: Listing) -> Outcome<Value> {
    let queue = call.queue(request.queue_url.take(), Grant::See).await?;
    let (urls, mut answer) = page(call, &request, |_, target| target == Some(&queue.name)).await?;
    answer["queueUrls"] = urls.into();
    Ok(answer)
}
