// Schedules, cancels, repeats and fails jobs through the JavaScript client.
import assert from "node:assert/strict";
import { Client } from "../../docs/browser/mortarmq.js";

const client = await Client.connect(process.argv[2], "", "https://app.example");
const topic = await client.declare("jobs", 1);
assert.equal(await client.publish(topic, "never", "order-1", { delayMs: 60_000 }), 0n);
assert.equal(await client.cancel("jobs", "order-1"), 1);

const sent = Date.now();
const options = { delayMs: 200, dedupId: "request-7", headers: { trace: "é" } };
await Promise.all([1, 2].map(() => client.publish(topic, "later", "", options)));
const job = await new Promise((resolve) => client.subscribe(topic, "workers", resolve, { shared: true, window: 1 }));
assert.ok(Date.now() >= sent + 200 && job.appended.getTime() >= sent + 200);
assert.deepEqual([job.text(), job.headers.get("trace")], ["later", "é"]);
await job.progress();
await job.nack(true, "no such user");
client.close();
