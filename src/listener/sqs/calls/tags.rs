//! A queue's tags, which are properties of its group.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::call::{Call, Done, Named};
use crate::auth::Grant;
use crate::listener::sqs::fault::{Outcome, invalid, required};
use crate::listener::sqs::json::{Few, KEPT, Pairs};

const PREFIX: &str = "tag ";
const TAGS_MAX: usize = 50;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Tagging {
    queue_url: Option<String>,
    tags: Option<Pairs<String>>,
    tag_keys: Option<Few<String>>,
}

/// Checks tags and turns them into properties. `others` counts the queue's other tags.
pub fn properties(
    tags: Vec<(String, String)>,
    others: usize,
) -> Outcome<Vec<(String, Option<String>)>> {
    if tags.len() + others > TAGS_MAX {
        return Err(invalid("a queue can have up to 50 tags; remove some first"));
    } else if tags.iter().any(|(key, value)| {
        !(1..=128).contains(&key.chars().count()) || value.chars().count() > 256
    }) {
        return Err(invalid("a tag's key has 1 to 128 characters, and its value up to 256"));
    }
    Ok(tags.into_iter().map(|(key, value)| (format!("{PREFIX}{key}"), Some(value))).collect())
}

pub async fn tag(call: &Call<'_>, request: Tagging) -> Outcome<Done> {
    let queue = call.queue(request.queue_url, Grant::Admin).await?;
    let tags = required("Tags", request.tags.filter(|tags| !tags.0.is_empty()))?.0;
    let is_given = |key| tags.iter().any(|(given, _)| given == key);
    let others = queue.properties_under(PREFIX).filter(|(key, _)| !is_given(*key)).count();
    queue.change_properties(call.port, properties(tags, others)?).await?;
    Ok(Done {})
}

pub async fn untag(call: &Call<'_>, request: Tagging) -> Outcome<Done> {
    let queue = call.queue(request.queue_url, Grant::Admin).await?;
    let keys = required("TagKeys", request.tag_keys.filter(|keys| !keys.0.is_empty()))?.0;
    if keys.len() >= KEPT {
        return Err(invalid("TagKeys names too many; a queue has up to 50 tags"));
    }
    let removals = keys.iter().map(|key| (format!("{PREFIX}{key}"), None)).collect();
    queue.change_properties(call.port, removals).await?;
    Ok(Done {})
}

pub async fn list(call: &Call<'_>, request: Named) -> Outcome<Value> {
    let queue = call.queue(request.queue_url, Grant::See).await?;
    let tags: BTreeMap<_, _> = queue.properties_under(PREFIX).collect();
    Ok(if tags.is_empty() { json!({}) } else { json!({ "Tags": tags }) })
}
