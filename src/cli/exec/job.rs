//! Runs the command for one message, and settles the message by how the command ends.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Weak};
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use mortarmq::client::Delivery;
use mortarmq::protocol::MAX_DETAIL_BYTES;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::Mutex;

use crate::cli::args::SubArgs;
use crate::cli::failure::{Failure, Outcome};
use crate::cli::output::tell;
use crate::cli::pipe::{drained, is_reader_gone};

/// How long to wait for the rest of a command's standard error, once it has ended.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// What only one command at a time may work on.
#[derive(PartialEq, Eq, Hash)]
pub enum Subject {
    Message(u16, u64),
    Key(u16, Vec<u8>),
}

pub struct CommandRunner<'a> {
    pub command: &'a OsStr,
    pub args: &'a SubArgs,
    /// How often to renew the lease.
    pub renewal: Duration,
    /// Whether the group promises one job of a key at a time.
    pub is_ordered: bool,
    /// A seek or a change of mode delivers messages again while their commands still run.
    pub turns: RefCell<HashMap<Subject, Weak<Mutex<()>>>>,
}

/// A command that is killed, with all that it started, if it is dropped before it ends.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(id) = self.0.id() {
            _ = killpg(Pid::from_raw(id as i32), Signal::SIGKILL);
        }
    }
}

impl CommandRunner<'_> {
    /// The message is given back, and costs no attempt, if the command cannot be started, if it
    /// fails once nobody reads its output, or if the reader ends and leaves output in the pipe.
    pub async fn run(&self, delivery: Delivery) -> Outcome {
        let mut renewals = tokio::time::interval(self.renewal);
        renewals.reset();
        let status = {
            let mut ended = std::pin::pin!(async {
                let (status, complaint) = self.execute(&delivery).await?;
                io::Result::Ok((status, complaint, status.success() && drained().await))
            });
            loop {
                tokio::select! {
                    status = &mut ended => break status,
                    _ = renewals.tick() => delivery.progress(),
                }
            }
        };
        let (status, complaint, is_done) = status.map_err(|error| {
            Failure::Failed(format!("cannot run the command: {error}; try fewer --jobs"))
        })?;
        if is_done {
            delivery.ack();
        } else if !is_reader_gone() {
            let (partition, sequence) = (delivery.partition(), delivery.sequence());
            let attempt = delivery.attempt();
            tell(&format!(
                "partition {partition}, sequence {sequence} failed attempt {attempt} ({status})"
            ));
            let complaint = String::from_utf8_lossy(&complaint);
            let excess = complaint.len().saturating_sub(MAX_DETAIL_BYTES);
            let end = complaint[complaint.ceil_char_boundary(excess)..].trim();
            let status = status.to_string();
            delivery.detail(if end.is_empty() { &status } else { end }).nack();
        }
        Ok(())
    }

    fn turn(&self, delivery: &Delivery) -> Arc<Mutex<()>> {
        let subject = match delivery.key() {
            key @ [_, ..] if self.is_ordered => Subject::Key(delivery.partition(), key.to_vec()),
            _ => Subject::Message(delivery.partition(), delivery.sequence()),
        };
        let turns = &mut *self.turns.borrow_mut();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&subject).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(subject, Arc::downgrade(&turn));
        turn
    }

    /// Also returns the end of what the command wrote to standard error.
    async fn execute(&self, delivery: &Delivery) -> io::Result<(ExitStatus, Vec<u8>)> {
        let _turn = self.turn(delivery).lock_owned().await;
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(self.command).stdin(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own, so that Ctrl-C reaches the worker alone.
        shell.process_group(0);
        self.describe(delivery, &mut shell);
        let mut running = KillOnDrop(shell.spawn()?);
        let mut input = running.0.stdin.take().expect("it is piped");
        let feed = async move {
            // A command need not read its input.
            _ = input.write_all(delivery.value()).await;
            drop(input);
            std::future::pending().await
        };
        let (errors, end) = (running.0.stderr.take().expect("it is piped"), Arc::default());
        // It goes on for as long as anything that the command started keeps the pipe.
        let copying = tokio::spawn(copy_errors(errors, Arc::clone(&end)));
        let status = tokio::select! {
            status = running.0.wait() => status?,
            never = feed => never,
        };
        _ = tokio::time::timeout(LAST_WORDS, copying).await;
        Ok((status, std::mem::take(&mut *end.lock().await)))
    }

    fn describe(&self, delivery: &Delivery, shell: &mut Command) {
        // Those of a worker that started this one describe another message.
        for (name, _) in std::env::vars_os() {
            if name.as_bytes().starts_with(b"MQ_KEY") || name.as_bytes().starts_with(b"MQ_HEADER_")
            {
                shell.env_remove(name);
            }
        }
        let appended = delivery.appended().duration_since(UNIX_EPOCH).unwrap_or_default();
        shell.envs([
            ("MQ_TOPIC", self.args.topic.clone()),
            ("MQ_GROUP", self.args.group.clone()),
            ("MQ_PARTITION", delivery.partition().to_string()),
            ("MQ_SEQUENCE", delivery.sequence().to_string()),
            ("MQ_ATTEMPT", delivery.attempt().to_string()),
            ("MQ_APPENDED_UNIX_US", appended.as_micros().to_string()),
        ]);
        set_bytes(shell, "MQ_KEY", delivery.key());
        for (name, value) in delivery.headers().iter() {
            let plain = |byte: &u8| match byte.is_ascii_alphanumeric() {
                true => byte.to_ascii_uppercase().into(),
                false => '_',
            };
            let name: String = name.iter().map(plain).collect();
            set_bytes(shell, &format!("MQ_HEADER_{name}"), value);
        }
    }
}

/// Passes a command's standard error on, and keeps its end.
async fn copy_errors(mut errors: ChildStderr, end: Arc<Mutex<Vec<u8>>>) {
    let mut buffer = vec![0; 8 << 10];
    while let Ok(count @ 1..) = errors.read(&mut buffer).await {
        {
            let mut end = end.lock().await;
            end.extend_from_slice(&buffer[..count]);
            let excess = end.len().saturating_sub(MAX_DETAIL_BYTES);
            end.drain(..excess);
        }
        let mut own_stderr = tokio::io::stderr();
        _ = own_stderr.write_all(&buffer[..count]).await;
        _ = own_stderr.flush().await;
    }
}

/// A variable cannot hold a zero byte.
fn set_bytes(shell: &mut Command, name: &str, value: &[u8]) {
    match value.contains(&0) {
        true => shell.env(format!("{name}_BASE64"), STANDARD.encode(value)),
        false => shell.env(name, OsStr::from_bytes(value)),
    };
}
