// The example page: connects, joins a group, and publishes what is typed.

import { Client } from "./mortarmq.js";

const form = (/** @type {string} */ name) => /** @type {HTMLFormElement} */ (document.forms.namedItem(name));
const [status, received] = [document.querySelector("output"), document.querySelector("tbody")];
const say = (/** @type {unknown} */ text) => status?.replaceChildren(String(text));

/** @param {string} name @param {(field: (name: string) => string) => Promise<void>} work */
function onSubmit(name, work) {
  form(name).onsubmit = (event) => {
    event.preventDefault();
    work((field) => String(new FormData(form(name)).get(field))).catch(say);
  };
}

/** @param {import("./mortarmq.js").Delivery} delivery */
function show(delivery) {
  const row = received?.insertRow(0);
  // Appending a string makes a text node, so no message can become markup.
  for (const cell of [delivery.partition, delivery.sequence, delivery.text()]) row?.insertCell().append(String(cell));
  delivery.ack().catch(say);
}

/** @type {Client | undefined} */
let current;
onSubmit("publish", async () => say("Connect first."));
onSubmit("connect", async (field) => {
  current?.close();
  const client = (current = await Client.connect(field("url"), field("token")));
  client.closed.then((cause) => client === current && say(cause ?? "Disconnected."));
  client.onchange = (connected) => say(connected ? "Connected." : "Reconnecting…");
  const topic = await client.declare(field("topic"));
  await client.subscribe(topic, "browser", show);
  onSubmit("publish", async (field) => say(`Stored at sequence ${await client.publish(topic, field("value"))}.`));
  say("Connected.");
});
