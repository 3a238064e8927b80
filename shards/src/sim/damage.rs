//! Damage to stored files. Each run uses one kind, which decides whether an intact copy survives.

use bytes::Bytes;
use mortarmq_storage::disk::SimDisk;
use mortarmq_storage::record::batches;

use super::world::World;

const BLOCK: usize = 4096;
const COMMIT_HEAD: usize = 57;
const ENTRY_HEAD: usize = 24;

#[derive(Clone, Copy, Debug)]
pub enum DamagePlan {
    /// No damage, so the cluster may have any number of members.
    None,
    /// Wipes whole nodes, one at a time.
    Wipes(Option<u64>),
    /// Any damage, but only to so few founding nodes that they are a minority of every shard. The
    /// value is the index of the first of them.
    Victims(usize),
    /// Message bodies on every founding node, but never the same batch on two.
    Bodies,
    /// Any part of an entry on every founding node, but never the same entry on two.
    Entries,
    /// Anything anywhere, so that messages are lost and the operator has to salvage.
    Ruin,
}

/// A stretch of a file, and which node may damage it.
struct Spot {
    file: String,
    bytes: std::ops::Range<usize>,
    /// The index of its log entry. It is 0 in a pack, and in a commit with no entry.
    index: u64,
    class: u64,
}

impl DamagePlan {
    pub fn choose(nodes: usize, rng: &mut fastrand::Rng) -> Self {
        match (nodes, rng.u8(..11)) {
            (1, 0..5) | (_, 0) => Self::Ruin,
            (1, _) | (_, 10) => Self::None,
            (_, 1 | 2) => Self::Wipes(None),
            (_, 3..6) => Self::Victims(rng.usize(..nodes)),
            (_, 6 | 7) => Self::Bodies,
            _ => Self::Entries,
        }
    }

    /// Does some damage, and names it.
    pub fn strike(&mut self, world: &mut World, at: usize) -> Option<&'static str> {
        let (count, founders) = (world.nodes.len(), world.founders);
        let (&log, &applied) = world.rng.choice(&world.applied)?;
        // Damage to the last commits shows only at a start.
        let mut struck = vec![at];
        if !matches!(self, Self::Wipes(_) | Self::None) && world.rng.u8(..3) > 0 {
            struck = (0..count).filter(|_| world.rng.u8(..5) > 0).collect();
            struck.iter().for_each(|at| world.crash(*at));
        }
        match self {
            Self::None => None,
            Self::Wipes(last) => {
                if world.nodes.iter().any(|node| Some(node.id) == *last && !node.is_whole()) {
                    return None;
                }
                world.crash(at);
                world.nodes[at].disks.clear();
                *last = Some(world.nodes[at].id);
                Some("wiped")
            }
            Self::Victims(first) => {
                let victim = ((*first + world.rng.usize(..world.copies / 2)) % founders) as u64 + 1;
                maul(
                    world.nodes.iter().find(|node| node.id == victim)?.disks.get(&log)?,
                    &mut world.rng,
                )
            }
            Self::Ruin => {
                world.oracle.is_ruined = true;
                let mauled =
                    struck.iter().map(|at| maul(world.nodes[*at].disks.get(&log)?, &mut world.rng));
                mauled.flatten().last()
            }
            Self::Bodies | Self::Entries => {
                let flipped = struck.iter().filter(|&&at| {
                    let Some(disk) = world.nodes[at].disks.get(&log) else { return false };
                    let mut targets = spots(disk, matches!(self, Self::Entries));
                    // What was never committed may be on one node only.
                    targets.retain(|spot| {
                        spot.class % founders as u64 + 1 == world.nodes[at].id
                            && spot.index <= applied
                    });
                    flip_one(disk, targets, &mut world.rng)
                });
                (flipped.count() > 1).then_some("damaged on several nodes")
            }
        }
    }
}

/// Flips bits, or removes or truncates a file.
fn maul(disk: &SimDisk, rng: &mut fastrand::Rng) -> Option<&'static str> {
    let names = disk.names();
    let name = rng.choice(&names)?;
    // With the last segment gone too, nothing shows that the log ever went on.
    let is_last = names.iter().rfind(|name| name.ends_with(".seg")) == Some(name);
    match rng.u8(..8) {
        0..4 => flip_one(disk, spots(disk, rng.bool()), rng).then_some("bit flipped"),
        4 if !is_last => {
            disk.lose(name);
            Some("file lost")
        }
        5 => {
            disk.tamper(name, |bytes| bytes.truncate(rng.usize(..=bytes.len()) / BLOCK * BLOCK));
            Some("file cut short")
        }
        _ => {
            disk.tamper(name, |bytes| {
                for block in
                    bytes.chunks_mut(BLOCK).filter(|_| rng.u8(..3) == 0).collect::<Vec<_>>()
                {
                    block[rng.usize(..300)] ^= 1 << rng.u8(..8);
                }
            });
            Some("bit flipped")
        }
    }
}

/// Flips a bit in one of the spots. Half the time it picks one of the two newest.
fn flip_one(disk: &SimDisk, mut spots: Vec<Spot>, rng: &mut fastrand::Rng) -> bool {
    spots.sort_by_key(|spot| std::cmp::Reverse(spot.index));
    spots.truncate(if rng.bool() { 2 } else { usize::MAX });
    let Some(spot) = rng.choice(spots) else { return false };
    disk.tamper(&spot.file, |bytes| bytes[rng.usize(spot.bytes)] ^= 1 << rng.u8(..8));
    true
}

/// The spots that may be damaged: the bodies of batches or, with `whole_entries`, the entries and
/// the header of each commit that has only one entry.
fn spots(disk: &SimDisk, whole_entries: bool) -> Vec<Spot> {
    let mut spots = Vec::new();
    let holds =
        |name: &String| name.ends_with(".seg") || (name.ends_with(".pack") && !whole_entries);
    for file in disk.names().into_iter().filter(holds) {
        let mut contents = Bytes::new();
        disk.tamper(&file, |bytes| contents = Bytes::copy_from_slice(bytes));
        for start in (BLOCK..contents.len()).step_by(BLOCK) {
            let entries = entries_at(&contents, start).unwrap_or_default();
            for (index, payload) in &entries {
                let mut spot = |bytes, class| {
                    spots.push(Spot { file: file.clone(), bytes, index: *index, class })
                };
                if whole_entries && entries.len() == 1 {
                    spot(start..payload.start, *index);
                }
                if whole_entries && !payload.is_empty() {
                    spot(payload.clone(), *index);
                }
                for (at, batch) in
                    batches(&contents.slice(payload.clone())).filter(|_| !whole_entries)
                {
                    let end = payload.start + at + batch.record().len();
                    spot(end - batch.body().len()..end, batch.header.stream.0 + batch.header.first);
                }
            }
        }
    }
    spots
}

/// Each entry's index and payload, if a commit starts here.
fn entries_at(file: &[u8], start: usize) -> Option<Vec<(u64, std::ops::Range<usize>)>> {
    let length = |at: usize| Some(u32::from_le_bytes(*file.get(at + 4..)?.first_chunk()?) as usize);
    let (mut at, end, mut entries) = (start + COMMIT_HEAD, start + length(start)?, Vec::new());
    while at < end.min(file.len()) {
        let index = u64::from_le_bytes(*file.get(at + 8..)?.first_chunk()?);
        let payload = at + ENTRY_HEAD..at + ENTRY_HEAD + length(at)?;
        at = payload.end;
        entries.push((index, payload));
    }
    (at == end && end <= file.len()).then_some(entries)
}
