//! The bytes of a topic's limits. Settings are stored by number, and only if they are set, so a new
//! one changes no stored bytes.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::settings;
use super::settings::TopicLimits;

impl Serialize for TopicLimits {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let set =
            settings::ALL.iter().filter_map(|setting| Some((setting.number, (setting.get)(self)?)));
        (Vec::from_iter(set), self.default_age, self.keeps_max_bytes, self.cleanup).serialize(out)
    }
}

impl<'de> Deserialize<'de> for TopicLimits {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (set, default_age, keeps_max_bytes, cleanup): (Vec<(u8, u64)>, _, _, _) =
            Deserialize::deserialize(input)?;
        let mut limits = Self { default_age, keeps_max_bytes, cleanup, ..Self::default() };
        for (number, value) in set {
            let unknown = || D::Error::custom("a topic setting is unknown");
            let setting = settings::ALL.get(usize::from(number)).ok_or_else(unknown)?;
            (setting.set)(&mut limits, Some(value));
        }
        Ok(limits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stored::decode;

    #[test]
    fn a_setting_of_a_later_release_is_not_skipped() {
        let with_number = |number| decode::<TopicLimits>(&[1, number, 9, 0, 0, 0]);
        assert_eq!(with_number(2).unwrap().max_bytes, Some(9));
        assert_eq!(with_number(settings::ALL.len() as u8), None);
    }
}
