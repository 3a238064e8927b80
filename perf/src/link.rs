//! A bare connection to the broker, which costs the generator as little as it can.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mortarmq::protocol::{
    Connect, ConnectOptions, Declare, DeclareOptions, Declared, Frame, Reply, Request, Response,
    VERSION,
};
use nix::poll::{PollFd, PollFlags, ppoll};
use serde_json::Value;

use crate::Target;

pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Link {
    socket: TcpStream,
    pub output: Vec<u8>,
    written: usize,
    input: Vec<u8>,
    /// The part of `input` that is not decoded yet.
    unread: std::ops::Range<usize>,
}

impl Link {
    pub fn open(target: &Target) -> Result<Self> {
        let socket = TcpStream::connect(&target.server)
            .with_context(|| format!("cannot reach {}", target.server))?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let mut link = Self {
            socket,
            output: Vec::new(),
            written: 0,
            input: vec![0; 256 << 10],
            unread: 0..0,
        };
        let connect = Connect {
            version: VERSION,
            token: target.token.as_bytes(),
            options: ConnectOptions::NONE,
        };
        link.call(Request::Connect(connect), |_| Some(()))?;
        Ok(link)
    }

    pub fn into_socket(self) -> TcpStream {
        self.socket
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    pub fn write(&mut self) -> Result<()> {
        if !self.is_flushed() {
            match self.socket.write(&self.output[self.written..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => self.written += written?,
            }
        }
        if self.written == self.output.len() {
            self.output.clear();
            self.written = 0;
        }
        Ok(())
    }

    /// Reads once, and says whether anything came.
    pub fn read(&mut self) -> Result<bool> {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        if self.unread.end == self.input.len() {
            self.input.resize(2 * self.input.len(), 0);
        }
        match self.socket.read(&mut self.input[self.unread.end..]) {
            Ok(0) => bail!("the broker closed the connection"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            read => self.unread.end += read?,
        }
        Ok(true)
    }

    /// The next whole frame, with the output to answer it in. An ERR ends the run.
    #[inline]
    pub fn next(&mut self) -> Result<Option<(Response<'_>, &mut Vec<u8>)>> {
        let Some(frame) = Frame::split(&self.input[self.unread.clone()], usize::MAX)? else {
            return Ok(None);
        };
        self.unread.start += frame.wire_bytes();
        match Response::decode(frame.op, frame.payload)? {
            Response::Err(refusal) => {
                bail!("the broker refused: {} ({})", refusal.message, refusal.code)
            }
            response => Ok(Some((response, &mut self.output))),
        }
    }

    pub fn call<T>(
        &mut self,
        request: Request<'_>,
        take: impl FnOnce(Reply<'_>) -> Option<T>,
    ) -> Result<T> {
        request.encode(&mut self.output);
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            self.write()?;
            if let Some((Response::Ok(reply), _)) = self.next()? {
                return take(reply).context("the answer does not fit the request");
            }
            wait([&*self], Duration::from_millis(100))?;
            self.read()?;
        }
        bail!("the broker does not answer")
    }

    pub fn declare(
        &mut self,
        topic: &str,
        partitions: u16,
        options: DeclareOptions,
    ) -> Result<Declared> {
        let declared = |reply: Reply<'_>| {
            if let Reply::Declared(declared) = reply { Some(declared) } else { None }
        };
        self.call(
            Request::Declare(Declare { topic: topic.as_bytes(), partitions, options }),
            declared,
        )
    }

    pub fn admin(&mut self, command: &Value) -> Result<Value> {
        let parse = |reply: Reply<'_>| {
            if let Reply::Admin(json) = reply { serde_json::from_slice(json).ok() } else { None }
        };
        self.call(Request::Admin(command.to_string().as_bytes()), parse)
    }

    /// A figure of the row of one of `top`'s lists that has these fields.
    pub fn figure(&mut self, list: &str, fields: &[(&str, &str)], figure: &str) -> Result<u64> {
        let top = self.admin(&serde_json::json!({ "command": "top" }))?;
        let row = top[list]
            .as_array()
            .into_iter()
            .flatten()
            .find(|row| fields.iter().all(|(name, value)| row[name] == *value));
        row.and_then(|row| row[figure].as_u64())
            .with_context(|| format!("the broker reports no {figure} for {fields:?}"))
    }
}

/// Waits until some link can be read, or written if it has output.
pub fn wait<'a>(links: impl IntoIterator<Item = &'a Link>, limit: Duration) -> Result<()> {
    let events = |link: &Link| {
        if link.is_flushed() { PollFlags::POLLIN } else { PollFlags::POLLIN | PollFlags::POLLOUT }
    };
    let mut descriptors: Vec<_> =
        links.into_iter().map(|link| PollFd::new(link.socket.as_fd(), events(link))).collect();
    match ppoll(&mut descriptors, Some(limit.into()), None) {
        Err(error) if error != nix::errno::Errno::EINTR => Err(error.into()),
        _ => Ok(()),
    }
}
