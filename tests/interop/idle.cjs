// node idle.cjs SERVER: reads the topic `t` until a second after its first record, and counts its fetches.
const { Kafka, logLevel } = require("kafkajs");

async function main(/** @type {string} */ server) {
  const kafka = new Kafka({ brokers: [server], logLevel: logLevel.ERROR });
  const consumer = kafka.consumer({ groupId: "kafkajs", maxWaitTimeInMs: 100 });
  const seen = { values: /** @type {string[]} */ ([]), fetches: 0 };
  consumer.on(consumer.events.FETCH, () => seen.fetches++);
  await consumer.connect();
  await consumer.subscribe({ topic: "t", fromBeginning: true });
  await new Promise((resolve) => {
    consumer.run({
      eachMessage: async ({ message }) => {
        seen.values.push(String(message.value));
        setTimeout(resolve, 1000);
      },
    });
  });
  console.log(JSON.stringify(seen));
  return consumer.disconnect();
}

main(process.argv[2]);
