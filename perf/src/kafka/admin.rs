//! The requests that set a workload up on any Kafka broker, and the one that commits an offset.

use std::net::TcpStream;

use anyhow::{Result, ensure};

use super::wire::{body, call, frame, header, put_string, request};
use crate::crowd::Client;

const TIMEOUT: [u8; 4] = 60_000_u32.to_be_bytes();

/// A request whose answer has an error code at a known place.
struct Simple {
    request: Vec<u8>,
    code_at: usize,
}

impl Client for Simple {
    fn ask(&mut self, output: &mut Vec<u8>) {
        frame(output, |out| out.extend(&self.request));
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        has_succeeded(input, self.code_at)
    }
}

fn has_succeeded(input: &[u8], code_at: usize) -> Result<bool> {
    let Some(rest) = body(input, code_at) else { return Ok(false) };
    ensure!(rest.starts_with(&[0, 0]), "the broker answered with error {:?}", rest.get(..2));
    Ok(true)
}

/// Sends a request about one topic, whose name is followed by `fields`.
fn about_topic(socket: &TcpStream, head: [u8; 10], topic: &str, fields: &[&[u8]]) -> Result<()> {
    let mut request = [&head[..], &[0, 0, 0, 1]].concat();
    put_string(&mut request, topic);
    request.extend(fields.concat());
    call(socket, &mut Simple { request, code_at: 14 + topic.len() }, &mut Vec::new())
}

pub fn create_topic(socket: &TcpStream, topic: &str, partitions: u32) -> Result<()> {
    // One replica, no assignment and no settings; and not a dry run.
    let fields: [&[u8]; 5] = [&partitions.to_be_bytes(), &[0, 1], &[0; 8], &TIMEOUT, &[0]];
    about_topic(socket, header(19, 2), topic, &fields)
}

pub fn delete_topic(socket: &TcpStream, topic: &str) -> Result<()> {
    about_topic(socket, header(20, 1), topic, &[&TIMEOUT])
}

/// Fails unless every partition has its leader. It fetches nothing, which could fill a cache.
pub fn check_leaders(socket: &TcpStream, topic: &str, partitions: u32) -> Result<()> {
    for number in 0..partitions {
        let (one, latest) = (1_u32.to_be_bytes(), [0xff; 8]);
        let mut request = [&header(2, 1)[..], &[0xff; 4], &one].concat();
        put_string(&mut request, topic);
        request.extend([&one[..], &number.to_be_bytes(), &latest].concat());
        call(socket, &mut Simple { request, code_at: 18 + topic.len() }, &mut Vec::new())?;
    }
    Ok(())
}

/// Apache Kafka makes its topic of offsets when it is first asked this.
pub fn find_coordinator(socket: &TcpStream, group: &str) -> Result<()> {
    let mut request = header(10, 0).to_vec();
    put_string(&mut request, group);
    call(socket, &mut Simple { request, code_at: 4 }, &mut Vec::new())
}

/// A group with no members, which commits a later offset of one partition each time.
pub struct Committer {
    pub topic: String,
    pub group: String,
    pub partition: u32,
    pub offset: u64,
}

impl Client for Committer {
    fn ask(&mut self, output: &mut Vec<u8>) {
        self.offset += 1;
        let mut group = Vec::new();
        put_string(&mut group, &self.group);
        // No generation, no member, and the broker's own retention.
        let head: [&[u8]; 5] = [&header(8, 2), &group, &[0xff; 4], &[0; 2], &[0xff; 8]];
        request(output, &head, &self.topic, [self.partition].into_iter(), |_, out| {
            out.extend(self.offset.to_be_bytes());
            put_string(out, "");
        });
    }

    fn is_answered(&mut self, input: &[u8]) -> Result<bool> {
        has_succeeded(input, 18 + self.topic.len())
    }
}
