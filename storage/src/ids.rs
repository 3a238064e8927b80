//! What names a stream or a file.

/// Names a sequence of items that the log indexes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub u64);

/// Segments count up from 1. Packs have the top bit set, so they sort after all segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FileId(pub u64);

impl FileId {
    pub const FIRST_PACK: Self = Self(1 << 63);

    pub fn is_pack(self) -> bool {
        self >= Self::FIRST_PACK
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn name(self) -> String {
        let kind = if self.is_pack() { "pack" } else { "seg" };
        format!("{:012}.{kind}", self.0 & !Self::FIRST_PACK.0)
    }

    pub fn index_name(self) -> String {
        self.name() + ".idx"
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (number, kind) = name.split_once('.')?;
        let number = number.parse::<u64>().ok().filter(|number| *number < 1 << 62)?;
        let id = Self(if kind == "pack" { number | Self::FIRST_PACK.0 } else { number });
        (id.name() == name).then_some(id)
    }
}
