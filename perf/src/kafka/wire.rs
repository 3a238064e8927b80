//! Just enough of a Kafka client to load a broker: Produce version 3 and Fetch version 4.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use mortarmq_shards::content::kafka::{BatchWriter, Producer, Record};

use crate::crowd::Client;
use crate::link::PATIENCE;

#[derive(Clone, Copy)]
pub enum Codec {
    None = 0,
    Lz4 = 3,
    Zstd = 4,
}

pub fn connect(port: u16) -> Result<TcpStream> {
    let socket = TcpStream::connect(("127.0.0.1", port))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

/// A batch of records with values of `size` bytes. Those of 100 compress to about half.
pub fn batch(records: usize, size: usize, codec: Codec) -> Result<Vec<u8>> {
    let (mut bytes, time_ms) = (Vec::new(), UNIX_EPOCH.elapsed()?.as_millis() as i64);
    let mut writer = BatchWriter::new(&mut bytes);
    for _ in 0..records {
        let value = format!("{:032x}{:02$}", fastrand::u128(..), fastrand::u64(..), size - 32);
        writer.push(&Record { time_ms, value: Some(value.as_bytes()), ..Record::default() });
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

/// A request's header, with no correlation id and no client id.
pub fn header(api: u8, version: u8) -> [u8; 10] {
    [0, api, 0, version, 0, 0, 0, 0, 0, 0]
}

pub fn put_string(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u16).to_be_bytes());
    out.extend(text.as_bytes());
}

/// Appends what `write` appends, after its length.
pub fn frame(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len() + 4;
    out.extend([0; 4]);
    write(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
}

/// A request about one topic. `each` appends what follows a partition's number.
pub fn request(
    out: &mut Vec<u8>,
    head: &[&[u8]],
    topic: &str,
    partitions: impl ExactSizeIterator<Item = u32>,
    mut each: impl FnMut(u32, &mut Vec<u8>),
) {
    frame(out, |out| {
        head.iter().for_each(|field| out.extend(*field));
        out.extend(1u32.to_be_bytes());
        put_string(out, topic);
        out.extend((partitions.len() as u32).to_be_bytes());
        for number in partitions {
            out.extend(number.to_be_bytes());
            each(number, out);
        }
    });
}

fn number(input: &mut &[u8], bytes: usize) -> Result<u64> {
    let field = input.split_off(..bytes).context("the response is cut short")?;
    Ok(field.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)))
}

/// What follows `skip` bytes of a response, once it is whole.
pub fn body(mut input: &[u8], skip: usize) -> Option<&[u8]> {
    number(&mut input, 4).ok().filter(|length| *length == input.len() as u64).and(input.get(skip..))
}

/// An idempotent producer, which sends the same batch to its partitions in turn.
pub struct Writer {
    topic: String,
    partitions: Range<u32>,
    /// How many of them one request has.
    width: u32,
    batch: Vec<u8>,
    /// How many batches it has sent.
    sent: u32,
}

impl Writer {
    /// Each request has all the partitions.
    pub fn new(topic: &str, partitions: Range<u32>, batch: &[u8]) -> Self {
        let mut batch = batch.to_vec();
        batch[43..51].copy_from_slice(&fastrand::i64(0..).to_be_bytes());
        Self { topic: topic.to_owned(), width: partitions.len() as u32, partitions, batch, sent: 0 }
    }

    pub fn with_width(self, width: u32) -> Self {
        Self { width, ..self }
    }
}

impl Client for Writer {
    fn ask(&mut self, output: &mut Vec<u8>) {
        let Self { topic, partitions, width, batch, sent } = self;
        let (count, records) = (partitions.len() as u32, number(&mut &batch[57..], 4).unwrap_or(0));
        let numbers = (*sent..*sent + *width).map(|at| partitions.start + at % count);
        // No transaction, acks=all and a timeout.
        let head: [&[u8]; 4] = [&header(0, 3), &[0xff; 2], &[0xff; 2], &[0, 1, 0, 0]];
        request(output, &head, topic, numbers, |_, out| {
            // The batch is the same for a whole round of the partitions.
            if sent.is_multiple_of(count) {
                batch[53..57].copy_from_slice(&(*sent / count * records as u32).to_be_bytes());
                let crc = crc_fast::crc32_iscsi(&batch[21..]);
                batch[17..21].copy_from_slice(&crc.to_be_bytes());
            }
            *sent += 1;
            frame(out, |out| out.extend_from_slice(batch));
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
    partitions: Range<u32>,
    /// The next offset of each.
    pub offsets: Vec<u64>,
    wait_ms: u32,
    /// The partition after the last that had records. Like Java's consumer, it begins there.
    turn: u32,
}

impl Fetcher {
    pub fn new(topic: &str, partitions: Range<u32>, wait_ms: u32) -> Self {
        let offsets = vec![0; partitions.len()];
        Self { topic: topic.to_owned(), offsets, partitions, wait_ms, turn: 0 }
    }

    pub fn records(&self) -> u64 {
        self.offsets.iter().sum()
    }
}

impl Client for Fetcher {
    fn ask(&mut self, output: &mut Vec<u8>) {
        // No replica, the wait, and Java's default sizes.
        let (wait, most) = (self.wait_ms.to_be_bytes(), (50u32 << 20).to_be_bytes());
        let head: [&[u8]; 6] = [&header(1, 4), &[0xff; 4], &wait, &[0, 0, 0, 1], &most, &[0]];
        let (start, count) = (self.partitions.start, self.partitions.len() as u32);
        let numbers = (0..count).map(|at| start + (self.turn + at) % count);
        request(output, &head, &self.topic, numbers, |number, out| {
            out.extend(self.offsets[(number - start) as usize].to_be_bytes());
            out.extend((1u32 << 20).to_be_bytes());
        });
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        let Some(mut rest) = body(input, 18 + self.topic.len()) else { return Ok(false) };
        while !rest.is_empty() {
            let (partition, code) = (number(&mut rest, 4)? as u32, number(&mut rest, 2)?);
            ensure!(code == 0, "a fetch got error {code}");
            ensure!(self.partitions.contains(&partition), "a stray partition");
            let at = partition - self.partitions.start;
            rest = &rest[20..];
            let (length, next) = (number(&mut rest, 4)? as usize, &mut self.offsets[at as usize]);
            let mut batches = rest.split_off(..length).context("the records are cut short")?;
            // Apache Kafka cuts the last batch short.
            while batches.len() >= 12
                && let (offset, length) = (number(&mut batches, 8)?, number(&mut batches, 4)?)
                && let Some(batch) = batches.split_off(..length as usize)
            {
                ensure!(offset == *next, "offset {offset} is out of place");
                *next += number(&mut &batch[45..], 4)?;
                self.turn = at + 1;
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

pub fn call(socket: &TcpStream, client: &mut impl Client, buffer: &mut Vec<u8>) -> Result<()> {
    send(socket, client)?;
    receive(socket, client, buffer)
}
