//! Runs a handler that has no client, for work that goes on after its request has been answered.

use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use mortarmq_shards::model::ConnectionId;

use super::executor::Executor;
use crate::listener::session::{Account, Holding, Port};

/// No connection has this key.
const KEY: usize = usize::MAX - 1;

/// Runs `work` until it ends or the node stops. An executor can have only one errand.
pub async fn run_errand(executor: Rc<Executor>, work: impl AsyncFnOnce(&Port)) {
    let id = ConnectionId::new(executor.core.index(), KEY);
    let port = executor.with_context(id, |context| Port::new(id, String::new(), context));
    let (mailbox, mut account, mut alarm_ms) = (executor.mailboxes.open(id), Account::new(id), 0);
    let mut work = pin!(work(&port));
    std::future::poll_fn(|task| {
        executor.with_context(id, |context| {
            for message in mailbox.take(task.waker()) {
                port.receive(message);
            }
            account.forget_denial();
            if executor.is_stopping() || port.run(work.as_mut(), &mut account, context).is_some() {
                return Poll::Ready(());
            }
            let holding = Holding { output_bytes: port.held_bytes.get(), ..Holding::default() };
            context.budget.charge(&mut account, holding, context.now_ms);
            executor.alarms.clear(alarm_ms, KEY);
            let latest_ms = account.retry_ms(context.now_ms).unwrap_or(context.now_ms + 1000);
            alarm_ms = port.due_ms(context.now_ms).min(latest_ms);
            executor.alarms.set(alarm_ms, KEY, task.waker());
            Poll::Pending
        })
    })
    .await;
    executor.mailboxes.close(id);
}
