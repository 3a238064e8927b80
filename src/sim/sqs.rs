//! A simulated client's connection in SQS's protocol. A queue is named `TOPIC`, or `GROUP/TOPIC`.

use serde_json::Value;

use super::cluster::Cluster;
use super::socket::{ClientEnd, Lost};
use crate::listener::SqsSession;

fn body_start(response: &[u8]) -> Option<usize> {
    Some(4 + response.windows(4).position(|four| four == b"\r\n\r\n")?)
}

fn response_bytes(bytes: &[u8]) -> Option<usize> {
    let head = str::from_utf8(&bytes[..body_start(bytes)?]).unwrap();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    Some(head.len() + length.unwrap().parse::<usize>().unwrap())
}

pub struct SqsClient<'a> {
    pub socket: ClientEnd<'a>,
    token: &'a str,
}

impl<'a> SqsClient<'a> {
    pub fn connect(cluster: &'a Cluster, token: &'a str) -> Result<Self, Lost> {
        Ok(Self { socket: ClientEnd::connect::<SqsSession>(cluster, response_bytes)?, token })
    }

    /// Returns the answer, or the name of the error.
    pub async fn call(
        &mut self,
        action: &str,
        queue: &str,
        mut body: Value,
    ) -> Result<Result<Value, String>, Lost> {
        body["QueueUrl"] = queue.into();
        let (wait_s, body) = (body["WaitTimeSeconds"].as_u64().unwrap_or(0), body.to_string());
        let request = format!(
            "POST / HTTP/1.1\r\nx-amz-target: AmazonSQS.{action}\r\nauthorization: Bearer {}\r\n\
             content-length: {}\r\n\r\n{body}",
            self.token,
            body.len()
        );
        self.socket.write(request.as_bytes(), 1000 * wait_s);
        let response = self.socket.read().await?;
        let answer: Value =
            serde_json::from_slice(&response[body_start(&response).unwrap()..]).unwrap();
        Ok(match answer["__type"].as_str().and_then(|kind| kind.split_once('#')) {
            Some((_, name)) => Err(name.to_owned()),
            None => Ok(answer),
        })
    }
}
