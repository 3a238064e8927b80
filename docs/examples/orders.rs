//! Publishes three orders and bills them. Start a broker, then run `cargo run --example orders`.

use std::time::Duration;

use mortarmq::client::{Client, ConsumerOptions, Error, Message};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let server = std::env::var("MORTARMQ_SERVER").unwrap_or("127.0.0.1:7188".to_owned());
    let client = Client::connect(&server).await?;
    client.declare("orders", 0).await?;

    // Sending only queues a message, so all three can share one sync.
    let producer = client.producer("orders").await?;
    let mut pending = Vec::new();
    for (key, amount) in [("order-1", "20"), ("order-2", "lots"), ("order-3", "12")] {
        pending.push(producer.send(Message::new(amount).key(key)).await?);
    }
    for receipt in pending {
        let receipt = receipt.await?;
        println!("stored in partition {} at sequence {}", receipt.partition, receipt.sequence);
    }

    let mut consumer = client.consumer("orders", "billing", ConsumerOptions::new()).await?;
    while let Some(delivery) = consumer.next_within(Duration::from_secs(1)).await? {
        match String::from_utf8_lossy(delivery.value()).parse::<u32>() {
            Ok(amount) => {
                println!("charged {amount}");
                delivery.ack();
            }
            // A retry would not help, so this makes it a dead letter at once.
            Err(_) => delivery.reject(),
        }
    }
    // This waits until the answers are on stable storage too.
    consumer.close().await
}
