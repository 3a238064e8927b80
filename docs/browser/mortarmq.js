// A MortarMQ client for browsers and Node 22, over listen_ws. It has no dependencies. When its connection ends it
// makes another, joins its groups again, and resends what was unanswered, which is stored once.

const OP = { connect: 1, declare: 2, pub: 3, sub: 4, ack: 5, nack: 6, ping: 7, err: 8, ok: 9, msg: 10, admin: 128 };
const ANY_PARTITION = 0xffff;
const PING_MS = 15000;
const RETRY_MS = { first: 100, most: 5000 };
/** The most requests that may be unanswered. The broker deduplicates within this span. */
const MAX_WAITING = 16384;

/**
 * @typedef {object} Delivery
 * @property {number} partition
 * @property {bigint} sequence
 * @property {number} attempt
 * @property {Uint8Array} key
 * @property {Uint8Array} value
 * @property {Map<string, string>} headers As UTF-8. The last of each name counts.
 * @property {Date} appended
 * @property {() => string} text The value as UTF-8. It is another's text: never treat it as HTML.
 * @property {() => Promise<unknown>} ack Resolves once that is durable.
 * @property {(terminal?: boolean, detail?: string) => Promise<unknown>} nack Retries it, or dead-letters it.
 *   The detail says why, in at most 1 KiB.
 * @property {() => Promise<unknown>} progress Renews its lease.
 */

/**
 * @typedef {object} PublishOptions
 * @property {Record<string, string | Uint8Array>} [headers]
 * @property {number} [delayMs] Schedules the message.
 * @property {string} [dedupId] The message is stored only if none with this id has come lately.
 */

/**
 * @typedef {object} SubscribeOptions
 * @property {boolean} [shared] If the group is new, any member takes the next message.
 * @property {number} [window] The most unsettled messages that the broker sends ahead.
 */

/**
 * @typedef {object} Request
 * @property {Uint8Array} frame
 * @property {boolean} resend Whether it means the same on another connection.
 * @property {(result: Reader) => void} take
 * @property {(error: Error) => void} reject
 */

/** The broker's refusal of one request. */
export class Refused extends Error {
  /** @param {number} code @param {string} message */
  constructor(code, message) {
    super(`${message} (0x${code.toString(16).padStart(4, "0")})`);
    this.code = code;
  }

  /** Whether asking again later may work: the broker is busy, full, or lacks a leader. */
  get passing() {
    return this.code >= 0x4000 || this.code === 0x2003;
  }
}

/** A big-endian integer of `size` bytes. @param {number} size @param {number | bigint} value */
function int(size, value) {
  const number = BigInt(value);
  if (BigInt.asUintN(8 * size, number) !== number) throw new RangeError(`${value} does not fit its field`);
  return Uint8Array.from({ length: size }, (_, at) => Number((number >> BigInt(8 * (size - 1 - at))) & 255n));
}

/** Bytes after their length. @param {number} size @param {string | Uint8Array} value */
function sized(size, value) {
  const bytes = typeof value === "string" ? new TextEncoder().encode(value) : value;
  return [int(size, bytes.length), bytes];
}

class Reader {
  /** @param {Uint8Array} bytes */
  constructor(bytes) {
    this.rest = bytes;
  }

  /** @param {number} size */
  take(size) {
    const taken = this.rest.subarray(0, size);
    this.rest = this.rest.subarray(size);
    return taken;
  }

  /** @param {number} size */
  int(size) {
    return this.take(size).reduce((sum, byte) => sum * 256 + byte, 0);
  }

  u64() {
    return this.take(8).reduce((sum, byte) => (sum << 8n) | BigInt(byte), 0n);
  }
}

/** The flag bits and the tails of a frame, from the tails that it may have. @param {(Uint8Array[] | false)[]} tails */
function flagged(tails) {
  const flags = tails.reduce((/** @type {number} */ sum, tail, bit) => sum + (tail ? 1 << bit : 0), 0);
  return { flags: int(2, flags), tails: tails.flatMap((tail) => tail || []) };
}

/** @param {Record<string, string | Uint8Array>} headers */
function headerBlock(headers) {
  const fields = Object.entries(headers).flatMap(([name, value]) => [...sized(1, name), ...sized(2, value)]);
  return fields.length > 0 && [int(2, fields.reduce((sum, field) => sum + field.length, 0)), ...fields];
}

/** @param {Reader} block */
function readHeaders(block) {
  const [headers, text] = [new Map(), (/** @type {number} */ size) => new TextDecoder().decode(block.take(block.int(size)))];
  while (block.rest.length > 0) headers.set(text(1), text(2));
  return headers;
}

/** The first KiB of a text, cut between characters. @param {string} text */
function cut(text) {
  const bytes = new Uint8Array(1024);
  return bytes.subarray(0, new TextEncoder().encodeInto(text, bytes).written);
}

/** @param {string} url @param {string} origin @returns {Promise<WebSocket>} */
function open(url, origin) {
  // A browser sends its page's origin. Node sends none, but takes headers in place of the protocols.
  const socket = new WebSocket(url, /** @type {any} */ (origin ? { headers: { origin } } : []));
  return new Promise((resolve, reject) => {
    socket.addEventListener("open", () => resolve(socket));
    socket.addEventListener("error", () => reject(new Error(`cannot open ${url}; check listen_ws and ws_origins`)));
  });
}

export class Client {
  #socket;
  #token = "";
  #origin = "";
  /** @type {"connecting" | "connected" | "reconnecting" | "closed"} */
  #state = "connected";
  /** Sent on this connection, and unanswered. @type {Request[]} */
  #waiting = [];
  /** To send once there is a connection again. @type {Request[]} */
  #held = [];
  /** How to join each group again. @type {(() => Promise<void>)[]} */
  #joins = [];
  /** @type {Map<number, (delivery: Delivery) => void>} */
  #handlers = new Map();
  #producer = crypto.getRandomValues(new BigUint64Array(1))[0] | 1n;
  #seq = 0;
  /** @type {(cause?: Error) => void} */
  #ended = () => {};
  /** Resolves after `close`, or with the refusal that ended the client, such as a revoked token's. @type {Promise<Error | undefined>} */
  closed = new Promise((resolve) => (this.#ended = resolve));
  /** Told when the connection is lost, and when it is back. @type {(connected: boolean) => void} */
  onchange = () => {};

  /**
   * @param {string} url Such as `wss://mq.example.com:7187`. @param {string} token
   * @param {string} origin In Node only: one of the broker's ws_origins.
   */
  static async connect(url, token = "", origin = "") {
    const client = new Client(await open(url, origin));
    client.#token = token;
    client.#origin = origin;
    client.#state = "connecting";
    await client.#greet();
    client.#state = "connected";
    return client;
  }

  /** @param {WebSocket} socket */
  constructor(socket) {
    this.#socket = this.#listen(socket);
  }

  /** Creates a topic unless it exists, and gives its id. @param {string} name */
  declare(name, partitions = 0) {
    return this.#call(OP.declare, [...sized(2, name), int(2, partitions), int(2, 0)], (result) => result.int(2), true);
  }

  /**
   * Gives the message's sequence, once it is on stable storage. A scheduled message has 0.
   * @param {number} topic @param {string | Uint8Array} value @param {string | Uint8Array} key
   * @param {PublishOptions} options
   */
  publish(topic, value, key = "", { headers = {}, delayMs = 0, dedupId = "" } = {}) {
    const { flags, tails } = flagged([headerBlock(headers), delayMs > 0 && [int(8, Math.ceil(delayMs))], !!dedupId && sized(2, dedupId)]);
    const origin = [int(8, this.#producer), int(8, ++this.#seq)];
    const fields = [int(2, topic), int(2, ANY_PARTITION), ...origin, flags, ...sized(2, key), ...sized(4, value), ...tails];
    return this.#call(OP.pub, fields, (result) => result.u64(), true).catch((error) => {
      // A refused message is not resent, so it must not fence the messages that follow.
      this.#producer = BigInt.asUintN(64, this.#producer + 2n);
      throw error;
    });
  }

  /**
   * Joins a group.
   * @param {number} topic @param {string} group @param {(delivery: Delivery) => void} handler
   * @param {SubscribeOptions} options
   */
  subscribe(topic, group, handler, { shared = false, window = 0 } = {}) {
    const fields = [...sized(2, group), int(2, topic), int(2, ANY_PARTITION), int(1, 0), int(2, window), int(4, 0), int(2, shared ? 3 : 1)];
    const joined = (/** @type {Reader} */ result) => void this.#handlers.set(result.int(2), handler);
    const first = (/** @type {Reader} */ result) => {
      joined(result);
      this.#joins.push(() => this.#call(OP.sub, fields, joined));
    };
    return this.#call(OP.sub, fields, first, true);
  }

  /** Cancels the scheduled messages that have a key, and counts them. @param {string} topic Its name. @param {string} key */
  cancel(topic, key) {
    const count = (/** @type {Reader} */ result) => Number(JSON.parse(new TextDecoder().decode(result.rest)).cancelled);
    return this.#call(OP.admin, sized(4, JSON.stringify({ command: "scheduled cancel", topic, key })), count, true);
  }

  /** Ends the client. What was unanswered may or may not be stored. */
  close() {
    this.#end();
  }

  /** @param {Error} [cause] */
  #end(cause) {
    this.#state = "closed";
    this.#socket.close();
    for (const { reject } of this.#held.splice(0)) reject(cause ?? new Error("the connection has closed"));
    this.#ended(cause);
  }

  /** @param {WebSocket} socket */
  #listen(socket) {
    socket.binaryType = "arraybuffer";
    socket.addEventListener("message", (event) => this.#receive(new Reader(new Uint8Array(event.data, 4))));
    // A background tab gets few timers, but the browser itself answers the broker's WebSocket pings.
    const ping = setInterval(() => this.#call(OP.ping, [], () => {}).catch(() => {}), PING_MS);
    socket.addEventListener("close", () => {
      clearInterval(ping);
      this.#lost();
    });
    return socket;
  }

  #greet() {
    return this.#call(OP.connect, [int(1, 1), int(2, 1), ...sized(2, this.#token), int(4, 0)], () => {});
  }

  #lost() {
    const unanswered = this.#waiting.splice(0);
    const kept = (/** @type {Request} */ request) => request.resend && this.#state !== "closed";
    this.#held.unshift(...unanswered.filter(kept));
    for (const request of unanswered) if (!kept(request)) request.reject(new Error("the connection has closed"));
    this.#handlers.clear();
    if (this.#state !== "connected") return;
    this.#state = "reconnecting";
    this.#reconnect();
    this.onchange(false);
  }

  async #reconnect() {
    const goesOn = () => this.#state === "reconnecting";
    for (let pause = RETRY_MS.first; goesOn(); pause = Math.min(2 * pause, RETRY_MS.most)) {
      await new Promise((resolve) => setTimeout(resolve, pause * (0.5 + Math.random())));
      try {
        this.#socket = this.#listen(await open(this.#socket.url, this.#origin));
        if (goesOn()) await this.#greet();
        if (goesOn()) await Promise.all(this.#joins.map((join) => join()));
        if (!goesOn()) return this.#socket.close();
        this.#state = "connected";
        for (const request of this.#held.splice(0)) this.#send(request);
        this.onchange(true);
      } catch (error) {
        if (error instanceof Refused && !error.passing) return this.#end(error);
        if (goesOn()) await this.#hangUp();
      }
    }
  }

  /** Waits for the end of the connection, so that it is not taken for the end of the next. */
  async #hangUp() {
    if (this.#socket.readyState === WebSocket.CLOSED) return;
    this.#socket.close();
    await new Promise((resolve) => this.#socket.addEventListener("close", resolve));
  }

  /**
   * @template T @param {number} op @param {Uint8Array[]} fields @param {(result: Reader) => T} read
   * @returns {Promise<T>}
   */
  #call(op, fields, read, resend = false) {
    return new Promise((resolve, reject) => {
      const hold = resend && this.#state === "reconnecting";
      const isOpen = this.#socket.readyState === WebSocket.OPEN;
      if (this.#state === "closed" || !(isOpen || resend)) throw new Error("the connection has closed");
      if (resend && this.#waiting.length + this.#held.length >= MAX_WAITING) {
        throw new Error(`${MAX_WAITING} requests are unanswered; wait for some of them`);
      }
      const length = fields.reduce((sum, field) => sum + field.length, 1);
      const frame = new Uint8Array(4 + length);
      [int(4, length), int(1, op), ...fields].reduce((at, field) => (frame.set(field, at), at + field.length), 0);
      const request = { frame, resend, take: (/** @type {Reader} */ result) => resolve(read(result)), reject };
      if (hold) this.#held.push(request);
      else this.#send(request);
    });
  }

  /** @param {Request} request */
  #send(request) {
    this.#socket.send(request.frame);
    this.#waiting.push(request);
  }

  /** @param {Reader} frame */
  #receive(frame) {
    const op = frame.int(1);
    if (op === OP.ok) {
      frame.take(5);
      this.#waiting.shift()?.take(frame);
    } else if (op === OP.err) {
      const [code, about] = [frame.int(2), frame.int(1)];
      // An error about no request says why the broker is about to close the connection.
      if (about !== OP.err) this.#waiting.shift()?.reject(new Refused(code, new TextDecoder().decode(frame.rest.subarray(2))));
    } else if (op === OP.msg) {
      this.#deliver(frame);
    }
  }

  /** @param {Reader} frame */
  #deliver(frame) {
    const [head, attempt, epoch] = [frame.take(22), frame.int(2), frame.take(8)];
    frame.take(16);
    const hasHeaders = frame.int(2) & 1;
    const [key, value, place] = [frame.take(frame.int(2)), frame.take(frame.int(4)), new Reader(head)];
    const [subscription, , partition, sequence] = [place.int(2), place.int(2), place.int(2), place.u64()];
    const headers = readHeaders(new Reader(frame.take(hasHeaders ? frame.int(2) : 0)));
    const [appended, socket] = [new Date(frame.int(8) / 1000), this.#socket];
    /** @param {number} op @param {Uint8Array[]} rest */
    const settle = async (op, ...rest) => {
      if (socket !== this.#socket) throw new Error("the connection has closed, so the message will come again");
      await this.#call(op, [head, epoch, ...rest], () => {});
    };
    this.#handlers.get(subscription)?.({
      partition, sequence, attempt, key, value, headers, appended,
      text: () => new TextDecoder().decode(value),
      ack: () => settle(OP.ack, int(2, 0)),
      progress: () => settle(OP.ack, int(2, 1)),
      nack: (terminal, detail = "") => {
        const { flags, tails } = flagged([false, false, !!detail && sized(2, cut(detail))]);
        return settle(OP.nack, int(1, terminal ? 1 : 0), flags, ...tails);
      },
    });
  }
}
