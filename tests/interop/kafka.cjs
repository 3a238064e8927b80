// node kafka.cjs SERVER produce VALUE... | node kafka.cjs SERVER consume COUNT
const { Kafka, logLevel } = require("kafkajs");

async function main(/** @type {string[]} */ [server, mode, ...rest]) {
  const kafka = new Kafka({ brokers: [server], logLevel: logLevel.ERROR });
  if (mode === "produce") {
    const producer = kafka.producer();
    await producer.connect();
    await producer.send({ topic: "t", messages: rest.map((value) => ({ value })) });
    return producer.disconnect();
  }
  const consumer = kafka.consumer({ groupId: "kafkajs", maxWaitTimeInMs: 100 });
  await consumer.connect();
  await consumer.subscribe({ topic: "t", fromBeginning: true });
  let left = Number(rest[0]);
  await new Promise((resolve) => {
    consumer.run({
      eachMessage: async ({ message }) => {
        console.log(String(message.value));
        if (--left === 0) resolve(undefined);
      },
    });
  });
  return consumer.disconnect();
}

main(process.argv.slice(2));
