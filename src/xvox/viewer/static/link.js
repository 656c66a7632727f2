// The connection to viewer/session.py. One request is in flight at a time, so neither side can
// flood the other. Events that happen meanwhile are merged, and go with the next request.

/** @import { Packet, ViewEvent } from "./types.js" */

const LATE_MS = 2000;

/**
 * viewer/packets.py describes the format.
 * @param {ArrayBufferView<ArrayBuffer>} view
 * @returns {Packet}
 */
export function readPacket({ buffer, byteOffset }) {
  const length = new DataView(buffer, byteOffset).getUint32(0, true);
  let start = byteOffset + 4 + length;
  const packet = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, byteOffset + 4, length)));
  for (const item of packet.items) {
    // A copy lets each brick be freed by itself.
    item.data = new Uint8Array(buffer.slice(start, start + item.bytes));
    start += item.bytes;
  }
  return packet;
}

/** @param {ViewEvent} event Two events with the same key set the same thing. */
function getKey(event) {
  if (event.kind === "style") return JSON.stringify([event.layer, Object.keys(event.value)]);
  return JSON.stringify([event.kind, event.name, event.kind === "look" && event.channel]);
}

export class Link {
  client = Math.random().toString(36).slice(2);
  hasAnswered = false;
  /** True if the reply is overdue, as it is while a cell runs. */
  isLate = false;
  /** @type {ViewEvent[]} */
  unsent = [];
  /** @type {ViewEvent[] | null} The events of the request in flight, if there is one. */
  sent = null;
  /** @type {() => object} Returns the rest of the next request. */
  makeRequest = () => ({});
  /** @type {(packet: Packet) => Promise<void> | void} */
  onReply = () => {};
  onChange = () => {};
  onFirstAnswer = () => {};
  #isAsked = false;
  #timer = 0;
  #transmit;

  /** @param {(request: object) => void} transmit */
  constructor(transmit) {
    this.#transmit = transmit;
  }

  get isBusy() {
    return this.sent !== null || this.unsent.length > 0;
  }

  /** @param {ViewEvent} event */
  queue(event) {
    const last = this.unsent.at(-1);
    if (last && getKey(last) === getKey(event)) this.unsent.pop();
    this.unsent.push(event);
  }

  /** Send a request now, or else as soon as the one in flight is answered. */
  ask() {
    this.#isAsked = this.sent !== null;
    if (this.#isAsked) return;
    [this.sent, this.unsent] = [this.unsent, []];
    this.#timer = setTimeout(() => {
      this.isLate = true;
      this.onChange();
    }, LATE_MS);
    this.#transmit({ client: this.client, events: this.sent, ...this.makeRequest() });
    this.onChange();
  }

  /** @param {Packet} packet */
  async receive(packet) {
    if (packet.client !== this.client) {
      // Another tab shows the same view.
      if (packet.has_changed) this.ask();
      return;
    }
    clearTimeout(this.#timer);
    if (!this.hasAnswered) this.onFirstAnswer();
    [this.hasAnswered, this.isLate, this.sent] = [true, false, []];
    try {
      await this.onReply(packet);
    } finally {
      this.sent = null;
      if (this.#isAsked) this.ask();
      this.onChange();
    }
  }

  close() {
    clearTimeout(this.#timer);
    this.#transmit = () => {};
  }
}
