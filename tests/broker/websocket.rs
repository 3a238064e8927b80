//! The same protocol, caps and memory budget over a WebSocket.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use async_tungstenite::tungstenite::client::{IntoClientRequest, client_with_config};
use async_tungstenite::tungstenite::protocol::WebSocketConfig;
use async_tungstenite::tungstenite::{Error, HandshakeError, Message, WebSocket};
use mortarmq::protocol::*;

use crate::rig::{Node, PATIENCE, Wire, message};

/// The budget, and what the manual allows beyond it.
const CAP_MIB: u64 = 64 + 64 + 128;
const SETTINGS: [&str; 4] = [
    "listen_ws=127.0.0.1:0",
    "ws_origins=['https://App.example:8443']",
    "memory_max_bytes=64 MiB",
    "cores=[0]",
];

struct Page(WebSocket<TcpStream>);

impl Page {
    /// The error is the HTTP status with which the handshake was refused.
    fn open(node: &Node, origin: Option<&str>) -> Result<Self, u16> {
        let socket = TcpStream::connect(node.address("ws")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut request = "ws://test/any/path".into_client_request().unwrap();
        origin.map(|origin| request.headers_mut().insert("origin", origin.parse().unwrap()));
        let config = WebSocketConfig::default().max_frame_size(None);
        match client_with_config(request, socket, Some(config)) {
            Ok((socket, _)) => Ok(Self(socket)),
            Err(HandshakeError::Failure(Error::Http(response))) => Err(response.status().as_u16()),
            Err(error) => panic!("{error}"),
        }
    }

    fn allowed(node: &Node) -> Self {
        Self::open(node, Some("https://APP.example:8443")).unwrap()
    }

    fn connected(node: &Node) -> Self {
        let mut page = Self::allowed(node);
        page.call(Wire::hello(b""));
        page
    }

    #[track_caller]
    fn call(&mut self, request: Request<'_>) {
        let mut frame = Vec::new();
        request.encode(&mut frame);
        self.0.send(Message::binary(frame)).unwrap();
        assert_eq!(self.next()[4], Op::Ok as u8);
    }

    fn next(&mut self) -> Vec<u8> {
        self.0.read().unwrap().into_data().into()
    }

    /// Starts a message of 16 MiB, and sends as much of `bytes` as the broker takes.
    fn start_large(&mut self, bytes: usize) {
        let socket = self.0.get_mut();
        socket.set_write_timeout(Some(Duration::from_millis(20))).unwrap();
        socket.write_all(&[0x82, 0xFF, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0]).unwrap();
        _ = socket.write_all(&vec![0; bytes]);
    }
}

#[test]
fn it_needs_a_listed_origin_and_carries_one_frame_a_message() {
    let node = Node::start(&SETTINGS);
    for origin in [None, Some("https://app.example"), Some("http://app.example:8443"), Some("null")]
    {
        assert_eq!(Page::open(&node, origin).err(), Some(403), "{origin:?}");
    }
    let mut page = Page::allowed(&node);
    page.call(Request::Ping);
    page.0.send(Message::binary([0, 0, 0, 1, 7].repeat(2))).unwrap();
    assert_eq!(page.next()[4..7], [0x08, 0, 1]);
}

#[test]
fn a_large_message_before_connect_is_refused_before_it_is_whole() {
    let node = Node::start(&SETTINGS);
    let mut page = Page::allowed(&node);
    page.start_large(64 << 10);
    assert_eq!(page.next()[4..7], [0x08, 0, 1]);
}

#[test]
fn unfinished_messages_stay_within_the_budget() {
    let node = Node::start(&SETTINGS);
    let mut pages: Vec<_> = (0..40).map(|_| Page::connected(&node)).collect();
    pages.iter_mut().for_each(|page| page.start_large(15 << 20));
    Page::connected(&node).call(Request::Ping);
    assert!(node.peak_rss_mib() < CAP_MIB, "{} MiB", node.peak_rss_mib());
}

#[test]
fn large_messages_pass_between_pongs_and_leave_no_buffers_behind() {
    let (node, value) = (Node::start(&SETTINGS), vec![7; 8 << 20]);
    let exchange = |number: u64| {
        let (topic_id, mut page) =
            (node.wire().declare(&format!("t{number}"), 1), Page::connected(&node));
        page.call(Request::Publish(message(topic_id, 7, 1, &value)));
        let (start, options) = (Start::Earliest, SubscribeOptions::NONE.stream(true));
        let subscribe =
            Subscribe { group: b"g", topic_id, start, credit_count: 0, credit_bytes: 0, options };
        page.call(Request::Subscribe(subscribe));
        assert_eq!(page.next()[4], Op::Notice as u8);
        page.0.send(Message::Ping("there?".into())).unwrap();
        let mut both = [page.next(), page.next()];
        both.sort_by_key(Vec::len);
        assert!(both[0] == b"there?" && both[1].windows(value.len()).any(|part| part == value));
        page.call(Request::Ping);
        page
    };
    let _open: Vec<_> = (0..30).map(exchange).collect();
    assert!(node.peak_rss_mib() < CAP_MIB, "{} MiB", node.peak_rss_mib());
}

#[test]
fn an_error_has_an_http_status_or_a_close_status_after_the_answers() {
    let node = Node::start(&SETTINGS);
    assert_eq!(node.request("ws", "GET / HTTP/1.1").0, 400);
    let (topic_id, mut page) = (node.wire().declare("t", 1), Page::connected(&node));
    let mut frame = Vec::new();
    Request::Publish(message(topic_id, 0, 0, b"v")).encode(&mut frame);
    page.0.write(Message::binary(frame)).unwrap();
    page.0.send(Message::text("hello")).unwrap();
    assert_eq!([page.next()[4], page.next()[4]], [Op::Ok as u8, Op::Err as u8]);
    let Message::Close(Some(close)) = page.0.read().unwrap() else { panic!("no status") };
    assert_eq!(u16::from(close.code), 1003);
}

#[test]
fn a_silent_page_is_pinged() {
    let node = Node::start(&SETTINGS);
    assert!(Page::connected(&node).0.read().unwrap().is_ping());
}
