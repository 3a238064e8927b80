// A MortarMQ client for browsers, over listen_ws. It has no dependencies, and does not reconnect.

const OP = { connect: 1, declare: 2, pub: 3, sub: 4, ack: 5, nack: 6, ping: 7, err: 8, ok: 9, msg: 10 };
const ANY_PARTITION = 0xffff;
const PING_MS = 15000;

/**
 * @typedef {object} Delivery
 * @property {number} partition
 * @property {bigint} sequence
 * @property {number} attempt
 * @property {Uint8Array} key
 * @property {Uint8Array} value
 * @property {() => string} text The value as UTF-8. It is another's text: never treat it as HTML.
 * @property {() => Promise<unknown>} ack Resolves once that is durable.
 * @property {(terminal?: boolean) => Promise<unknown>} nack Retries it, or dead-letters it.
 */

/** The broker's refusal of one request. */
export class Refused extends Error {
  /** @param {number} code @param {string} message */
  constructor(code, message) {
    super(`${message} (0x${code.toString(16).padStart(4, "0")})`);
    this.code = code;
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

export class Client {
  #socket;
  /** @type {{take: (result: Reader) => void, reject: (error: Error) => void}[]} */
  #waiting = [];
  /** @type {Map<number, (delivery: Delivery) => void>} */
  #handlers = new Map();
  #producer = crypto.getRandomValues(new BigUint64Array(1))[0] | 1n;
  #seq = 0;

  /** @param {string} url Such as `wss://mq.example.com:7187`. @param {string} token */
  static async connect(url, token = "") {
    const socket = new WebSocket(url);
    await new Promise((resolve, reject) => {
      socket.addEventListener("open", resolve);
      socket.addEventListener("error", () => reject(new Error(`cannot open ${url}; check listen_ws and ws_origins`)));
    });
    const client = new Client(socket);
    await client.#call(OP.connect, [int(1, 1), int(2, 0), ...sized(2, token), int(4, 0)], () => {});
    return client;
  }

  /** @param {WebSocket} socket */
  constructor(socket) {
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.addEventListener("message", (event) => this.#receive(new Reader(new Uint8Array(event.data, 4))));
    const ping = setInterval(() => this.#call(OP.ping, [], () => {}).catch(() => {}), PING_MS);
    /** Resolves when the connection has ended. What was unanswered may or may not be stored. */
    this.closed = new Promise((resolve) => socket.addEventListener("close", resolve)).then(() => {
      clearInterval(ping);
      for (const { reject } of this.#waiting.splice(0)) reject(new Error("the connection has closed"));
    });
  }

  /** Creates a topic unless it exists, and gives its id. @param {string} name */
  declare(name, partitions = 0) {
    return this.#call(OP.declare, [...sized(2, name), int(2, partitions), int(2, 0)], (result) => result.int(2));
  }

  /**
   * Gives the message's sequence, once it is on stable storage.
   * @param {number} topic @param {string | Uint8Array} value @param {string | Uint8Array} key
   */
  publish(topic, value, key = "") {
    const origin = [int(8, this.#producer), int(8, ++this.#seq)];
    const fields = [int(2, topic), int(2, ANY_PARTITION), ...origin, int(2, 0), ...sized(2, key), ...sized(4, value)];
    return this.#call(OP.pub, fields, (result) => result.u64()).catch((error) => {
      // Nothing is resent here, so a refusal must not fence the messages that follow.
      this.#producer = BigInt.asUintN(64, this.#producer + 2n);
      throw error;
    });
  }

  /** Joins a group. @param {number} topic @param {string} group @param {(delivery: Delivery) => void} handler */
  subscribe(topic, group, handler) {
    const fields = [...sized(2, group), int(2, topic), int(2, ANY_PARTITION), int(1, 0), int(2, 0), int(4, 0), int(2, 1)];
    return this.#call(OP.sub, fields, (result) => void this.#handlers.set(result.int(2), handler));
  }

  close() {
    this.#socket.close();
  }

  /** @template T @param {number} op @param {Uint8Array[]} fields @param {(result: Reader) => T} read @returns {Promise<T>} */
  #call(op, fields, read) {
    return new Promise((resolve, reject) => {
      if (this.#socket.readyState !== WebSocket.OPEN) throw new Error("the connection has closed");
      const length = fields.reduce((sum, field) => sum + field.length, 1);
      const frame = new Uint8Array(4 + length);
      [int(4, length), int(1, op), ...fields].reduce((at, field) => (frame.set(field, at), at + field.length), 0);
      this.#socket.send(frame);
      this.#waiting.push({ take: (result) => resolve(read(result)), reject });
    });
  }

  /** @param {Reader} frame */
  #receive(frame) {
    const op = frame.int(1);
    if (op === OP.ok) {
      frame.take(5);
      this.#waiting.shift()?.take(frame);
    } else if (op === OP.err) {
      const code = frame.int(2);
      this.#waiting.shift()?.reject(new Refused(code, new TextDecoder().decode(frame.rest.subarray(3))));
    } else if (op === OP.msg) {
      this.#deliver(frame);
    }
  }

  /** @param {Reader} frame */
  #deliver(frame) {
    const [head, attempt, epoch] = [frame.take(22), frame.int(2), frame.take(8)];
    frame.take(18);
    const [key, value, place] = [frame.take(frame.int(2)), frame.take(frame.int(4)), new Reader(head)];
    const [subscription, , partition, sequence] = [place.int(2), place.int(2), place.int(2), place.u64()];
    this.#handlers.get(subscription)?.({
      partition, sequence, attempt, key, value,
      text: () => new TextDecoder().decode(value),
      ack: () => this.#call(OP.ack, [head, epoch, int(2, 0)], () => {}),
      nack: (terminal) => this.#call(OP.nack, [head, epoch, int(1, terminal ? 1 : 0), int(2, 0)], () => {}),
    });
  }
}
