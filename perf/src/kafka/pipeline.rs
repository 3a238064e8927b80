//! A few connections that each keep several of Kafka's requests in flight.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;

use anyhow::{Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::crowd::Client;
use crate::link::PATIENCE;

/// As many as Kafka lets an idempotent producer have.
pub const IN_FLIGHT: usize = 5;

struct Connection<C> {
    socket: TcpStream,
    client: C,
    output: Vec<u8>,
    written: usize,
    input: Vec<u8>,
    in_flight: usize,
}

impl<C: Client> Connection<C> {
    /// Writes each request by itself, as clients do. It makes new ones while `goes_on`.
    fn write(&mut self, goes_on: bool) -> Result<()> {
        loop {
            if self.is_flushed() && goes_on && self.in_flight < IN_FLIGHT {
                self.output.clear();
                self.client.ask(&mut self.output);
                (self.written, self.in_flight) = (0, self.in_flight + 1);
            } else if self.is_flushed() {
                return Ok(());
            }
            match self.socket.write(&self.output[self.written..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                written => self.written += written?,
            }
        }
    }

    fn is_flushed(&self) -> bool {
        self.written == self.output.len()
    }

    /// Returns how many answers have come.
    fn read(&mut self, scratch: &mut [u8]) -> Result<usize> {
        match self.socket.read(scratch) {
            Ok(0) => bail!("the broker closed a connection"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            read => self.input.extend_from_slice(&scratch[..read?]),
        }
        let (mut rest, before) = (&self.input[..], self.in_flight);
        while let Some(length) = rest.first_chunk()
            && let Some(answer) = rest.split_off(..4 + u32::from_be_bytes(*length) as usize)
        {
            ensure!(self.client.is_answered(answer)?, "an answer is cut short");
            self.in_flight -= 1;
        }
        self.input.drain(..self.input.len() - rest.len());
        Ok(before - self.in_flight)
    }
}

/// Asks for as long as `goes_on`, given the answers so far. Returns their number once all have come.
pub fn run<C: Client>(clients: Vec<(TcpStream, C)>, goes_on: impl Fn(u64) -> bool) -> Result<u64> {
    let (mut all, mut scratch, mut answers) = (Vec::new(), vec![0; 256 << 10], 0);
    for (socket, client) in clients {
        socket.set_nonblocking(true)?;
        let (output, input) = Default::default();
        all.push(Connection { socket, client, output, written: 0, input, in_flight: 0 });
    }
    loop {
        let goes_on = goes_on(answers);
        all.iter_mut().try_for_each(|connection| connection.write(goes_on))?;
        if all.iter().all(|connection| connection.in_flight == 0) {
            return Ok(answers);
        }
        let mut descriptors = Vec::from_iter(all.iter().map(|connection| {
            let mut events = PollFlags::POLLIN;
            events.set(PollFlags::POLLOUT, !connection.is_flushed());
            PollFd::new(connection.socket.as_fd(), events)
        }));
        ensure!(ppoll(&mut descriptors, Some(PATIENCE.into()), None)? > 0, "no answer has come");
        let ready = Vec::from_iter(descriptors.iter().map(|polled| polled.any() == Some(true)));
        for (connection, _) in all.iter_mut().zip(ready).filter(|(_, is_ready)| *is_ready) {
            answers += connection.read(&mut scratch)? as u64;
        }
    }
}
