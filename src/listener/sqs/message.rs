//! A message's attributes: their checks, their MD5, and how they are stored.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use md5::{Digest, Md5};
use mortarmq::protocol::MAX_HEADERS_BYTES;
use mortarmq_shards::content::message::{each_header, put_header};
use mortarmq_shards::content::sqs::Extension;
use mortarmq_shards::model::PartitionId;
use serde::{Deserialize, Serialize};

use super::fault::{Outcome, invalid};

/// The limit on a message with its attributes, and on a batch.
pub const MAX_BYTES: u64 = 1 << 20;
const ATTRIBUTES_MAX: usize = 10;
const PLAIN: &str = "String";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct WireAttribute {
    data_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    string_value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    binary_value: Option<String>,
}

/// The type and the value of each, by name.
#[derive(Default)]
pub struct Attributes(pub BTreeMap<String, (String, Vec<u8>)>);

/// The bytes as text, if they have only the characters that SQS carries.
pub fn text(bytes: &[u8]) -> Option<&str> {
    let is_control = |byte: &u8| *byte < 0x20 && !b"\t\n\r".contains(byte);
    let text = str::from_utf8(bytes).ok().filter(|_| !bytes.iter().any(is_control))?;
    (text.is_ascii() || !text.contains(['\u{fffe}', '\u{ffff}'])).then_some(text)
}

fn digits(bytes: [u8; 16]) -> [u8; 32] {
    let mut digits = [0; 32];
    hex::encode_to_slice(bytes, &mut digits).expect("two digits for each byte");
    digits
}

pub fn md5(bytes: &[u8]) -> String {
    String::from_utf8(digits(Md5::digest(bytes).into()).into()).expect("it is ASCII")
}

pub fn uuid(mut bytes: [u8; 16]) -> String {
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    let digits = digits(bytes);
    String::from_utf8([0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join(&b'-'))
        .expect("it is ASCII")
}

/// Derives the id from the partition and `number`: the sequence, or a delayed message's send time.
pub fn message_id(cluster_id: u64, partition: PartitionId, number: u64) -> String {
    uuid(Md5::digest([cluster_id, partition.0, number].map(u64::to_le_bytes).as_flattened()).into())
}

fn is_binary(kind: &str) -> bool {
    kind.starts_with("Binary")
}

fn is_name(name: &str) -> bool {
    let is_word = |word: &str| super::names::is_plain(word, 256);
    let is_reserved = name.split_once('.').is_some_and(|(first, _)| {
        ["aws", "amazon"].iter().any(|reserved| first.eq_ignore_ascii_case(reserved))
    });
    name.len() <= 256 && name.split('.').all(is_word) && !is_reserved
}

fn is_number(text: &str) -> bool {
    let digits = text.split(['e', 'E']).next().unwrap_or_default().replace(['+', '-', '.'], "");
    let is_in_range = |number: f64| number == 0.0 || (1e-128..=1e126).contains(&number.abs());
    text.parse().is_ok_and(is_in_range) && digits.trim_matches('0').len() <= 38
}

impl WireAttribute {
    fn check(self, name: &str) -> Outcome<(String, Vec<u8>)> {
        let fault = |cause: &str| invalid(format!("the message attribute {name:?} {cause}"));
        let is_valid = |kind: &String| kind.len() <= 256 && text(kind.as_bytes()).is_some();
        let kind = self.data_type.filter(is_valid).unwrap_or_default();
        let unlabelled = kind.split('.').next().unwrap_or_default();
        let value = match (unlabelled, self.string_value, self.binary_value) {
            ("Binary", None, Some(value)) => {
                STANDARD.decode(value).map_err(|_| fault("has a BinaryValue that is not base64"))?
            }
            ("Binary", ..) => return Err(fault("must have a BinaryValue, and no StringValue")),
            ("Number", Some(value), None) if !is_number(&value) => {
                return Err(fault("is no number of up to 38 digits"));
            }
            ("String", Some(value), None) if text(value.as_bytes()).is_none() => {
                return Err(fault("has a control character; send it as Binary"));
            }
            ("String" | "Number", Some(value), None) => value.into(),
            ("String" | "Number", ..) => {
                return Err(fault("must have a StringValue, and no BinaryValue"));
            }
            _ => {
                return Err(fault(
                    "must have a DataType of String, Number or Binary, with any label after a dot",
                ));
            }
        };
        if value.is_empty() { Err(fault("must not be empty")) } else { Ok((kind, value)) }
    }
}

impl Attributes {
    pub fn check(given: Vec<(String, WireAttribute)>) -> Outcome<Self> {
        if given.len() > ATTRIBUTES_MAX {
            return Err(invalid("a message can have up to 10 attributes"));
        }
        let check = |(name, attribute): (String, WireAttribute)| match is_name(&name) {
            true => attribute.check(&name).map(|checked| (name, checked)),
            false => Err(invalid(format!(
                "an attribute's name has up to 256 letters, digits, -, _ and single inner dots, and does not start with AWS. or Amazon.: {name:?}"
            ))),
        };
        given.into_iter().map(check).collect::<Outcome<_>>().map(Self)
    }

    /// What they add to the size of their message.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(name, (kind, value))| name.len() + kind.len() + value.len()).sum()
    }

    /// `None` if there are none.
    pub fn md5(&self) -> Option<String> {
        let mut digest = Md5::new();
        let add = |digest: &mut Md5, field: &[u8]| {
            digest.update((field.len() as u32).to_be_bytes());
            digest.update(field);
        };
        for (name, (kind, value)) in &self.0 {
            add(&mut digest, name.as_bytes());
            add(&mut digest, kind.as_bytes());
            digest.update([1 + u8::from(is_binary(kind))]);
            add(&mut digest, value);
        }
        (!self.0.is_empty()).then(|| hex::encode(digest.finalize()))
    }

    /// Encodes the attributes as headers, and puts what headers cannot hold in the extension.
    pub fn store(self, extension: &mut Extension) -> Vec<u8> {
        let mut headers = Vec::new();
        for (name, (kind, value)) in self.0 {
            let fits = name.len() <= 255
                && headers.len() + 3 + name.len() + value.len() <= MAX_HEADERS_BYTES;
            if fits {
                put_header(&mut headers, name.as_bytes(), &value);
            }
            if !fits || kind != PLAIN {
                extension.attributes.push((name, kind, (!fits).then(|| Bytes::from(value))));
            }
        }
        headers
    }

    /// Reverses [`Attributes::store`]. If several headers have the same name, the last one counts.
    pub fn load(headers: &[u8], extension: &Extension) -> Self {
        let mut all = BTreeMap::new();
        for (name, value) in each_header(headers) {
            let kind = if text(value).is_some() { PLAIN } else { "Binary" };
            let name = String::from_utf8_lossy(name).into_owned();
            all.insert(name, (kind.to_owned(), value.to_vec()));
        }
        for (name, kind, value) in &extension.attributes {
            let entry = all.entry(name.clone()).or_default();
            entry.0.clone_from(kind);
            if let Some(value) = value {
                entry.1 = value.to_vec();
            }
        }
        Self(all)
    }

    pub fn into_wire(self) -> BTreeMap<String, WireAttribute> {
        let wire = |(kind, value): (String, Vec<u8>)| {
            let (string_value, binary_value) = match is_binary(&kind) {
                true => (None, Some(STANDARD.encode(value))),
                false => (String::from_utf8(value).ok(), None),
            };
            WireAttribute { data_type: Some(kind), string_value, binary_value }
        };
        self.0.into_iter().map(|(name, attribute)| (name, wire(attribute))).collect()
    }
}
