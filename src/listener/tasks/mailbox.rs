//! Holds messages from the shards and the controller until a connection's task takes them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Waker;

use fnv::FnvHashMap;
use mortarmq_shards::messages::ToConnection;
use mortarmq_shards::model::ConnectionId;

#[derive(Default)]
pub struct Mailbox {
    messages: RefCell<Vec<ToConnection>>,
    waker: Cell<Option<Waker>>,
}

impl Mailbox {
    /// Takes all the messages, and has `waker` woken when more come.
    pub fn take(&self, waker: &Waker) -> Vec<ToConnection> {
        self.waker.set(Some(waker.clone()));
        self.messages.take()
    }

    fn wake(&self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// The mailboxes of one executor's open connections.
#[derive(Default)]
pub struct Mailboxes(RefCell<FnvHashMap<usize, Rc<Mailbox>>>);

impl Mailboxes {
    pub fn open(&self, id: ConnectionId) -> Rc<Mailbox> {
        let mailbox = Rc::<Mailbox>::default();
        let replaced = self.0.borrow_mut().insert(id.key, mailbox.clone());
        assert!(replaced.is_none(), "two open connections share an id");
        mailbox
    }

    pub fn close(&self, id: ConnectionId) {
        self.0.borrow_mut().remove(&id.key);
    }

    pub fn is_open(&self, id: ConnectionId) -> bool {
        self.0.borrow().contains_key(&id.key)
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// A message for a connection that has closed is dropped.
    pub fn deliver(&self, id: ConnectionId, message: ToConnection) {
        if let Some(mailbox) = self.0.borrow().get(&id.key) {
            mailbox.messages.borrow_mut().push(message);
            mailbox.wake();
        }
    }

    pub fn wake_all(&self) {
        self.0.borrow().values().for_each(|mailbox| mailbox.wake());
    }
}
