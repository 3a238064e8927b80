//! Just enough of a Kafka client to load a broker: Produce version 3 and Fetch version 4.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use mortarmq_shards::content::kafka::{BatchWriter, Producer, Record};

use crate::crowd::Client;

#[derive(Clone, Copy)]
pub enum Codec {
    None = 0,
    Lz4 = 3,
    Zstd = 4,
}

/// A batch of 100-byte records, which compress to about half.
pub fn batch(records: usize, codec: Codec) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut writer = BatchWriter::new(&mut bytes);
    for _ in 0..records {
        let value = format!("{:032x}{:068}", fastrand::u128(..), fastrand::u64(..));
        writer.push(&Record { value: Some(value.as_bytes()), ..Record::default() });
    }
    writer.finish(0, Some(Producer { id: 0, epoch: 0, sequence: 0 }));
    let plain = bytes.split_off(61);
    bytes.extend(match codec {
        Codec::None => plain,
        Codec::Lz4 => {
            let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
            encoder.write_all(&plain)?;
            encoder.finish()?
        }
        Codec::Zstd => zstd::encode_all(&plain[..], 3)?,
    });
    let length = bytes.len() as u32 - 12;
    bytes[8..12].copy_from_slice(&length.to_be_bytes());
    bytes[22] = codec as u8;
    Ok(bytes)
}

/// A request about one topic. `each` appends what follows a partition's number.
fn request(
    out: &mut Vec<u8>,
    head: &[&[u8]],
    topic: &str,
    partitions: &[u32],
    mut each: impl FnMut(usize, &mut Vec<u8>),
) {
    out.extend([0; 4]);
    head.iter().for_each(|field| out.extend(*field));
    out.extend(1u32.to_be_bytes());
    out.extend((topic.len() as u16).to_be_bytes());
    out.extend(topic.as_bytes());
    out.extend((partitions.len() as u32).to_be_bytes());
    for (at, number) in partitions.iter().enumerate() {
        out.extend(number.to_be_bytes());
        each(at, out);
    }
    let length = out.len() as u32 - 4;
    out[..4].copy_from_slice(&length.to_be_bytes());
}

fn number(input: &mut &[u8], bytes: usize) -> Result<u64> {
    let field = input.split_off(..bytes).context("the response is cut short")?;
    Ok(field.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)))
}

/// What follows `skip` bytes of a response, once it is whole.
fn body(mut input: &[u8], skip: usize) -> Option<&[u8]> {
    number(&mut input, 4).ok().filter(|length| *length == input.len() as u64).and(input.get(skip..))
}

/// An idempotent producer, which sends one batch to each of its partitions at a time.
pub struct Writer {
    pub topic: String,
    pub partitions: Vec<u32>,
    batch: Vec<u8>,
    sequence: u32,
}

impl Writer {
    pub fn new(topic: &str, partitions: Vec<u32>, batch: &[u8]) -> Self {
        let mut batch = batch.to_vec();
        batch[43..51].copy_from_slice(&fastrand::i64(0..).to_be_bytes());
        Self { topic: topic.to_owned(), partitions, batch, sequence: 0 }
    }
}

impl Client for Writer {
    fn ask(&mut self, output: &mut Vec<u8>) {
        self.batch[53..57].copy_from_slice(&self.sequence.to_be_bytes());
        self.sequence += number(&mut &self.batch[57..], 4).unwrap_or(0) as u32;
        let crc = crc32c::crc32c(&self.batch[21..]);
        self.batch[17..21].copy_from_slice(&crc.to_be_bytes());
        // The header, no transaction, acks=all and a timeout.
        let head: [&[u8]; 4] =
            [&[0, 0, 0, 3, 0, 0, 0, 0, 0, 0], &[0xff; 2], &[0xff; 2], &[0, 1, 0, 0]];
        request(output, &head, &self.topic, &self.partitions, |_, out| {
            out.extend((self.batch.len() as u32).to_be_bytes());
            out.extend(&self.batch);
        });
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        let Some(rest) = body(input, 14 + self.topic.len()) else { return Ok(false) };
        ensure!(rest.chunks_exact(22).all(|result| result[4..6] == [0, 0]), "a batch was refused");
        Ok(true)
    }
}

/// A consumer with no group, which checks that no offset is missing.
pub struct Fetcher {
    topic: String,
    partitions: Vec<u32>,
    offsets: Vec<u64>,
    wait_ms: u32,
}

impl Fetcher {
    pub fn new(topic: &str, partitions: Vec<u32>, wait_ms: u32) -> Self {
        Self { topic: topic.to_owned(), offsets: vec![0; partitions.len()], partitions, wait_ms }
    }

    pub fn records(&self) -> u64 {
        self.offsets.iter().sum()
    }
}

impl Client for Fetcher {
    fn ask(&mut self, output: &mut Vec<u8>) {
        // The header, no replica, the wait, and Java's default sizes.
        let (wait, most) = (self.wait_ms.to_be_bytes(), (50u32 << 20).to_be_bytes());
        let head: [&[u8]; 6] =
            [&[0, 1, 0, 4, 0, 0, 0, 0, 0, 0], &[0xff; 4], &wait, &[0, 0, 0, 1], &most, &[0]];
        request(output, &head, &self.topic, &self.partitions, |at, out| {
            out.extend(self.offsets[at].to_be_bytes());
            out.extend((1u32 << 20).to_be_bytes());
        });
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        let Some(mut rest) = body(input, 18 + self.topic.len()) else { return Ok(false) };
        while !rest.is_empty() {
            let (partition, code) = (number(&mut rest, 4)?, number(&mut rest, 2)?);
            ensure!(code == 0, "a fetch got error {code}");
            let at = self
                .partitions
                .iter()
                .position(|number| u64::from(*number) == partition)
                .context("a stray partition")?;
            rest = &rest[20..];
            let length = number(&mut rest, 4)? as usize;
            let mut batches = rest.split_off(..length).context("the records are cut short")?;
            while !batches.is_empty() {
                let (offset, length) =
                    (number(&mut batches, 8)?, number(&mut batches, 4)? as usize);
                ensure!(offset == self.offsets[at], "offset {offset} is out of place");
                self.offsets[at] += number(&mut &batches[45..], 4)?;
                batches = &batches[length..];
            }
        }
        Ok(true)
    }
}

pub fn send(mut socket: &TcpStream, client: &mut impl Client) -> Result<()> {
    let mut request = Vec::new();
    client.ask(&mut request);
    Ok(socket.write_all(&request)?)
}

/// `buffer` is only kept for its memory.
pub fn receive(
    mut socket: &TcpStream,
    client: &mut impl Client,
    buffer: &mut Vec<u8>,
) -> Result<()> {
    buffer.resize(buffer.len().max(4), 0);
    socket.read_exact(&mut buffer[..4])?;
    let end = 4 + number(&mut &buffer[..], 4)? as usize;
    buffer.resize(buffer.len().max(end), 0);
    socket.read_exact(&mut buffer[4..end])?;
    client.is_answered(&buffer[..end]).map(drop)
}
