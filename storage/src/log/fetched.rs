//! Keeps the packs of a snapshot that is being fetched, so that a restart or a new leader loses
//! none.
//!
//! No checkpoint lists them yet. Each has an empty file beside it, whose name says where the pack
//! ends and the term of the snapshot.

use std::rc::Rc;

use super::FetchedPacks;
use super::segment::Segment;
use crate::disk::padded;
use crate::format::checkpoint::ListedFile;
use crate::format::index::Row;
use crate::ids::FileId;
use crate::{Log, Packs, Range, Result};

const MARKER: &str = "fetched-";

impl FetchedPacks {
    pub fn has(&self, id: FileId) -> bool {
        self.packs.iter().any(|(pack, ..)| pack.id == id)
    }

    pub fn disk_bytes(&self) -> u64 {
        let open = self.open.iter().filter_map(|pack| Some(pack.upgrade()?.disk_bytes()));
        self.packs.iter().map(|(pack, ..)| pack.disk_bytes()).chain(open).sum()
    }
}

fn parse(name: &str) -> Option<(FileId, u64, u64)> {
    let mut fields = name.strip_prefix(MARKER)?.splitn(3, '-');
    let (term, end) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    Some((FileId::parse(fields.next()?).filter(|id| id.is_pack())?, end, term))
}

impl Log {
    pub(super) async fn keep_fetched(
        &self,
        pack: Rc<Segment>,
        rows: Vec<Row>,
        term: u64,
    ) -> Result<()> {
        let name = format!("{MARKER}{term}-{}-{}", pack.listing.get().end, pack.id.name());
        {
            let fetched = &mut self.state.borrow_mut().fetched;
            fetched.markers.push((pack.id, name.clone()));
            fetched.open.retain(|open| open.upgrade().is_some_and(|open| open.id != pack.id));
            fetched.packs.push((pack, rows, term));
        }
        self.files.named(&name, true).await?;
        self.files.disk.sync().await
    }

    pub(super) async fn recover_fetched(&self, names: &[String]) -> Result<()> {
        for (name, (id, end, term)) in names.iter().filter_map(|name| Some((name, parse(name)?))) {
            let pack = Segment::listed(ListedFile { id, bytes: padded(end), end, entries: None });
            let is_listed = self.state.borrow().segments.contains_key(&id);
            if is_listed || !names.contains(&id.name()) {
                self.files.remove(name).await?;
                continue;
            }
            let rows = self.files.rows(&pack).await?;
            let fetched = &mut self.state.borrow_mut().fetched;
            fetched.markers.push((id, name.clone()));
            fetched.packs.push((pack, rows, term));
        }
        Ok(())
    }

    /// Removes the markers of the packs that have been taken or given up.
    pub(super) async fn remove_markers(&self) -> Result<()> {
        let spent: Vec<_> = {
            let FetchedPacks { packs, markers, .. } = &mut self.state.borrow_mut().fetched;
            let is_spent = |id: FileId| packs.iter().all(|(pack, ..)| pack.id != id);
            markers.extract_if(.., |(id, _)| is_spent(*id)).collect()
        };
        for (_, name) in spent {
            self.files.remove(&name).await?;
        }
        Ok(())
    }

    /// Gives up the fetched packs, but for those that hold some of `wanted` and whose snapshot's
    /// term `fits`. Returns what is left to fetch.
    pub fn resume_fetching(&self, wanted: &[Range], fits: impl Fn(u64) -> bool) -> Vec<Range> {
        let state = &mut *self.state.borrow_mut();
        let useless = state.fetched.packs.extract_if(.., |(_, rows, term)| {
            !fits(*term) || !rows.iter().any(|row| row.range.meets(wanted))
        });
        state.retired.extend(useless.map(|(pack, ..)| (0, pack)));
        let held = state.fetched.packs.iter().flat_map(|(_, rows, _)| rows);
        Range::uncovered(wanted, held.map(|row| row.range))
    }

    /// All the packs that have been fetched, to be installed or dropped.
    pub fn take_fetched(&self) -> Packs {
        let packs = std::mem::take(&mut self.state.borrow_mut().fetched.packs);
        let files = packs.into_iter().map(|(pack, rows, _)| (pack, rows)).collect();
        Packs { log: self.clone(), files }
    }
}
