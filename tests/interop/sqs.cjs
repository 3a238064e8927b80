// Makes every call with the JavaScript SDK, which checks the digests of bodies: sqs.cjs ENDPOINT KEY SECRET
const assert = require("node:assert/strict");
const { SQS } = require("@aws-sdk/client-sqs");

const [endpoint, accessKeyId, secretAccessKey] = process.argv.slice(2);
const sqs = new SQS({ endpoint, region: "eu-west-1", credentials: { accessKeyId, secretAccessKey } });
const arn = (name) => `arn:aws:sqs:eu-west-1:000000000000:${name}`;

async function main() {
  const dead = await sqs.createQueue({ QueueName: "dead" });
  await sqs.createQueue({ QueueName: "js", tags: { a: "1" } });
  const { QueueUrl } = await sqs.getQueueUrl({ QueueName: "js" });
  const RedrivePolicy = JSON.stringify({ deadLetterTargetArn: arn("dead"), maxReceiveCount: 1 });
  await sqs.setQueueAttributes({ QueueUrl, Attributes: { RedrivePolicy } });
  const { Attributes } = await sqs.getQueueAttributes({ QueueUrl, AttributeNames: ["QueueArn", "RedrivePolicy"] });
  assert.deepEqual(Attributes, { QueueArn: arn("js"), RedrivePolicy });
  assert.deepEqual((await sqs.listQueues({ QueueNamePrefix: "j" })).QueueUrls, [QueueUrl]);
  assert.deepEqual((await sqs.listDeadLetterSourceQueues({ QueueUrl: dead.QueueUrl })).queueUrls, [QueueUrl]);
  await sqs.tagQueue({ QueueUrl, Tags: { b: "2" } });
  await sqs.untagQueue({ QueueUrl, TagKeys: ["a"] });
  assert.deepEqual((await sqs.listQueueTags({ QueueUrl })).Tags, { b: "2" });

  const MessageAttributes = { raw: { DataType: "Binary", BinaryValue: Uint8Array.of(0, 255) } };
  await sqs.sendMessage({ QueueUrl, MessageBody: '"é😀\n', MessageAttributes });
  const Entries = ["a", "b", "c", "d"].map((Id) => ({ Id, MessageBody: Id }));
  assert.equal((await sqs.sendMessageBatch({ QueueUrl, Entries })).Successful.length, 4);
  const { Messages } = await sqs.receiveMessage({ QueueUrl, MaxNumberOfMessages: 10, MessageAttributeNames: ["All"] });
  assert.deepEqual(Messages.map((message) => message.Body), ['"é😀\n', "a", "b", "c", "d"]);
  assert.deepEqual([...Messages[0].MessageAttributes.raw.BinaryValue], [0, 255]);
  const handles = Messages.map(({ ReceiptHandle }, at) => ({ Id: `${at}`, ReceiptHandle, VisibilityTimeout: 0 }));
  await sqs.deleteMessage({ QueueUrl, ...handles[0] });
  await sqs.deleteMessageBatch({ QueueUrl, Entries: [handles[1]] });
  await sqs.changeMessageVisibility({ QueueUrl, ...handles[2] });
  await sqs.changeMessageVisibilityBatch({ QueueUrl, Entries: handles.slice(3) });

  const { TaskHandle } = await sqs.startMessageMoveTask({ SourceArn: arn("dead"), MaxNumberOfMessagesPerSecond: 1 });
  await sqs.cancelMessageMoveTask({ TaskHandle });
  const [task] = (await sqs.listMessageMoveTasks({ SourceArn: arn("dead") })).Results;
  assert.deepEqual([task.Status.slice(0, 7), task.ApproximateNumberOfMessagesToMove], ["CANCELL", 3]);

  await assert.rejects(sqs.changeMessageVisibility({ QueueUrl, ...handles[0] }), { name: "MessageNotInflight" });
  await assert.rejects(sqs.deleteMessage({ QueueUrl, ReceiptHandle: "x" }), { name: "ReceiptHandleIsInvalid" });
  await assert.rejects(sqs.sendMessage({ QueueUrl, MessageBody: "\0" }), { name: "InvalidMessageContents" });
  await assert.rejects(sqs.sendMessageBatch({ QueueUrl, Entries: [] }), { name: "EmptyBatchRequest" });
  await assert.rejects(sqs.createQueue({ QueueName: "js", Attributes: { DelaySeconds: "1" } }), { name: "QueueNameExists" });
  await assert.rejects(sqs.listMessageMoveTasks({ SourceArn: arn("none") }), { name: "ResourceNotFoundException" });
  await sqs.purgeQueue({ QueueUrl });
  await sqs.deleteQueue({ QueueUrl });
  await assert.rejects(sqs.getQueueUrl({ QueueName: "js" }), { name: "QueueDoesNotExist" });
  sqs.destroy();
}

main();
