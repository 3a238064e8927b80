//! What the three batch calls have in common.

use serde::{Deserialize, Serialize};

use crate::listener::sqs::fault::{Code, Outcome, required};
use crate::listener::sqs::json::{Few, items};
use crate::listener::sqs::names::is_plain;

const ENTRIES_MAX: usize = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct BatchRequest<T> {
    pub queue_url: Option<String>,
    pub entries: Option<Few<T>>,
}

/// Checks a batch's entries, and returns their ids and the entries.
pub fn entries<T>(
    entries: Option<Few<T>>,
    id_of: impl Fn(&mut T) -> Option<String>,
) -> Outcome<(Vec<String>, Vec<T>)> {
    let (mut ids, mut entries) = (Vec::new(), items(entries));
    if entries.is_empty() {
        return Err(Code::EmptyBatchRequest.because("the batch has no entry"));
    } else if entries.len() > ENTRIES_MAX {
        return Err(Code::TooManyEntriesInBatchRequest.because("a batch can have up to 10 entries"));
    }
    for entry in &mut entries {
        let id = required("Id", id_of(entry))?;
        if !is_plain(&id, 80) {
            return Err(Code::InvalidBatchEntryId
                .because("an entry's Id has 1 to 80 letters, digits, - and _"));
        } else if ids.contains(&id) {
            let message = format!("two entries have the Id {id}");
            return Err(Code::BatchEntryIdsNotDistinct.because(message));
        }
        ids.push(id);
    }
    Ok((ids, entries))
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct BatchResults<T> {
    successful: Vec<Success<T>>,
    failed: Vec<FailedEntry>,
}

#[derive(Serialize)]
struct Success<T> {
    #[serde(rename = "Id")]
    id: String,
    #[serde(flatten)]
    result: T,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct FailedEntry {
    id: String,
    sender_fault: bool,
    code: String,
    message: String,
}

/// If the node could serve no entry, the whole call fails: SDKs retry that, but not an entry.
pub fn results<T>(ids: Vec<String>, outcomes: Vec<Outcome<T>>) -> Outcome<BatchResults<T>> {
    let is_unserved = |outcome: &Outcome<T>| {
        outcome.as_ref().is_err_and(|fault| {
            matches!(fault.code, Code::ServiceUnavailable | Code::QueueDoesNotExist)
        })
    };
    let fails_whole = outcomes.iter().all(is_unserved);
    let mut results = BatchResults { successful: Vec::new(), failed: Vec::new() };
    for (id, outcome) in ids.into_iter().zip(outcomes) {
        match outcome {
            Ok(result) => results.successful.push(Success { id, result }),
            Err(fault) if fails_whole => return Err(fault),
            Err(fault) => results.failed.push(FailedEntry {
                id,
                sender_fault: fault.code.blames_sender(),
                code: fault.code.query_name(),
                message: fault.message,
            }),
        }
    }
    Ok(results)
}
