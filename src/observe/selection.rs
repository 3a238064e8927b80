//! What a request for `/stats` asks for.

use hyper::StatusCode;
use mortarmq_shards::reports::{Filter, ShardReport};
use serde_json::json;

use super::page::{self, HttpPage};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    #[default]
    Json,
    Prometheus,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StatsSelection {
    pub filter: Filter,
    pub format: Format,
    /// `None` asks for no shard, and `Some(None)` for all of them.
    shard: Option<Option<u64>>,
}

impl StatsSelection {
    pub fn parse(query: &[(String, String)]) -> Result<Self, HttpPage> {
        let usage = |problem: &str| {
            let filters = ["topic=NAME", "group=NAME", "shard=N", "shard=all"];
            let error = format!("{problem}; add {}", filters.join(" or "));
            page::json(StatusCode::BAD_REQUEST, &json!({ "error": error, "filters": filters }))
        };
        let mut selection = Self::default();
        for (name, value) in query {
            match (name.as_str(), value.as_str()) {
                ("topic", _) => selection.filter.topic = (value != "*").then(|| value.clone()),
                ("group", _) => selection.filter.group = (value != "*").then(|| value.clone()),
                ("shard", "all") => selection.shard = Some(None),
                ("shard", _) => {
                    let shard = value.parse().map_err(|_| usage("the shard is not a number"))?;
                    selection.shard = Some(Some(shard));
                }
                ("format", _) => {
                    let problem = "there is no such format; use json or prometheus";
                    selection.format = match value.to_ascii_lowercase().as_str() {
                        "json" => Format::Json,
                        "prometheus" => Format::Prometheus,
                        _ => return Err(page::error(StatusCode::BAD_REQUEST, problem)),
                    };
                }
                _ => {}
            }
            selection.filter.ages |= name == "topic" || name == "group";
        }
        if !selection.has_shards() && !selection.has_topics() {
            return Err(usage("a filter is required"));
        }
        Ok(selection)
    }

    /// Whether it asks for topics and groups, which always come with their ages.
    pub fn has_topics(&self) -> bool {
        self.filter.ages
    }

    pub fn has_shards(&self) -> bool {
        self.shard.is_some()
    }

    /// Those of `shards` that it asks for.
    pub fn choose<'a>(&self, shards: &'a [ShardReport]) -> Vec<&'a ShardReport> {
        let is_chosen = |shard: &&ShardReport| {
            self.shard.is_some_and(|only| only.is_none_or(|only| only == u64::from(shard.shard.0)))
        };
        shards.iter().filter(is_chosen).collect()
    }
}
