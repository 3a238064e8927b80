//! The figures behind `/metrics`, `/stats` and the listings. Each shard counts its `figures`, the
//! catalog leader's `collector` joins them into a `report`, and `local` adapts that to the
//! node that was asked.

mod collector;
mod figures;
mod latency;
mod local;
mod report;

pub(crate) use self::collector::{Collector, ReportContext};
pub(crate) use self::figures::FigureSource;
pub(crate) use self::latency::Estimator;
pub(crate) use self::local::LocalReports;
pub use self::report::{
    Counters, Filter, GroupReport, Holding, MemberReport, PartitionReport, ProgressReport, Report,
    ShardReport, TopicReport,
};
pub(crate) use self::report::{DedupReport, FollowerReport};
