//! What only a shard's log can add to its figures.

use mortarmq_storage::Log;

use crate::messages::TopicFigures;
use crate::model::{Now, PartitionId};
use crate::partition::Pieces;
use crate::replication::Replica;
use crate::reports::FigureSource;

/// Adds each topic's size on disk, how much of that is unsettled, and its damaged messages.
pub fn add_storage(topics: &mut [TopicFigures], shard: &FigureSource<'_>, replica: &Replica) {
    for figures in topics.iter_mut() {
        let topic = figures.first.topic();
        let pieces = |id| Pieces::of(id, shard.state, replica.log());
        figures.disk_bytes = figures
            .partitions
            .iter()
            .map(|report| pieces(topic.partition(report.number)).bytes())
            .sum();
        let unsettled = |id: PartitionId| {
            shard.quotas.backlog_bytes(id).or_else(|| {
                let files = pieces(id).file_sizes(shard.state.partitions.get(&id)?.trim_limit());
                Some(files.into_iter().map(|(_, bytes)| bytes).sum())
            })
        };
        let ids = figures.partitions.iter().map(|report| topic.partition(report.number));
        figures.unsettled_bytes = ids.filter_map(unsettled).sum();
        // A topic can take several slices, of which the first has what is scheduled.
        let first = shard.state.topics.get(&topic).and_then(|known| known.numbers.first());
        if first == Some(&figures.first.number()) {
            let (count, bytes) = shard.state.schedule.totals(topic);
            figures.scheduled = count;
            figures.disk_bytes += bytes;
            figures.unsettled_bytes += bytes;
        }
    }
    for range in replica.damage() {
        let topic = shard.state.topic_of(range.stream);
        let Ok(at) = topics.binary_search_by_key(&topic, |figures| Some(figures.first.topic()))
        else {
            continue;
        };
        let TopicFigures { partitions, damaged, .. } = &mut topics[at];
        match shard.state.partition_of(range.stream).map(PartitionId::number) {
            None => damaged.push((u16::MAX, range.first, range.last)),
            Some(number)
                if partitions.binary_search_by_key(&number, |report| report.number).is_ok() =>
            {
                damaged.push((number, range.first, range.last))
            }
            Some(_) => {}
        }
    }
}

/// Adds the age of each group's oldest unsettled message, which can take a read from disk.
pub async fn add_ages(topics: &mut [TopicFigures], log: &Log, now: Now) {
    for figures in topics {
        for (_, progress) in figures.groups.iter_mut().filter(|(_, progress)| progress.lag > 0) {
            let stream = figures.first.topic().partition(progress.number).stream();
            let appended = log.appended_us(stream, progress.floor + 1).await;
            let age = |appended_us| now.unix_us.saturating_sub(appended_us) / 1000;
            progress.oldest_unsettled_ms = appended.ok().flatten().map(age);
        }
    }
}
