//! One of a router's connections: it writes what it is given, and reports the answers in order.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::routes::RouterEvent;
use crate::client::Error;
use crate::client::connection::{Connection, responses};
use crate::client::dialer::Dialer;
use crate::client::watchdog::Watchdog;
use crate::protocol::{Op, Published, Reply, Response};

/// PUB frames, and how many.
pub(super) type Frames = (Bytes, usize);

/// Runs until its connection fails, or its router has done with it.
pub(super) async fn run(
    number: u64,
    dialer: Arc<Dialer>,
    connect: impl Future<Output = Result<Connection, Error>>,
    mut input: mpsc::UnboundedReceiver<Frames>,
    events: mpsc::UnboundedSender<RouterEvent>,
) {
    let carry = async {
        let (mut connection, mut in_flight) = (connect.await?, 0);
        let (mut watchdog, epoch) = (Watchdog::new(dialer, &connection), connection.epoch);
        _ = events.send(RouterEvent::Connected(number));
        loop {
            tokio::select! {
                biased;
                frames = input.recv() => {
                    let Some((frames, count)) = frames else { return Ok(()) };
                    if in_flight == 0 {
                        watchdog.reset(epoch);
                    }
                    connection.bulk.push_back(frames);
                    in_flight += count;
                }
                exchanged = connection.exchange() => {
                    let mut answers = Vec::new();
                    let read = exchanged.and_then(|()| read(&mut connection, &mut answers));
                    in_flight = in_flight.checked_sub(answers.len()).ok_or_else(Error::unexpected)?;
                    _ = events.send(RouterEvent::Answers(number, answers));
                    read?;
                    watchdog.reset(epoch);
                }
                error = watchdog.expired(epoch), if in_flight > 0 => return Err(error),
            }
        }
    };
    if let Err(error) = carry.await {
        _ = events.send(RouterEvent::Failed(number, error));
    }
}

fn read(
    connection: &mut Connection,
    answers: &mut Vec<Result<Published, Box<Error>>>,
) -> Result<(), Error> {
    for response in responses(&connection.frames()?) {
        answers.push(match response? {
            Response::Ok(Reply::Published(published)) => Ok(published),
            Response::Err(refusal)
                if refusal.request_op == Op::Publish && !refusal.code.closes() =>
            {
                Err(Box::new(Error::answered(refusal)))
            }
            Response::Err(refusal) => return Err(Error::answered(refusal)),
            _ => return Err(Error::unexpected()),
        });
    }
    Ok(())
}
