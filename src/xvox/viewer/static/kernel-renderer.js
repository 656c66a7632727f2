// Shows the pictures that Python draws, for a browser that cannot draw well itself.

/** @import { Link } from "./link.js" */
/** @import { Packet, Pick, Report, State } from "./types.js" */
/** @import { Viewer } from "./viewer.js" */

export class KernelRenderer {
  name = "the kernel";
  /** @type {Report} */
  report = { levels: [], is_preview: false, is_limited: false, loading: 0, errors: [] };
  isSettled = false;
  isIdle = false;
  /** @type {{at: number[], resolve: (pick: Pick | null) => void}[]} */
  #picks = [];
  #isPickAsked = false;
  #timer = 0;
  #viewer;
  #link;

  /**
   * @param {Viewer} viewer
   * @param {Link} link
   */
  constructor(viewer, link) {
    this.#viewer = viewer;
    this.#link = link;
  }

  /**
   * @param {State} _
   * @param {boolean} isReply A reply's picture already shows the state that comes with it.
   */
  show(_, isReply) {
    if (isReply) return;
    this.isSettled = this.isIdle = false;
    this.#link.ask();
  }

  makeRequest() {
    clearTimeout(this.#timer);
    this.isIdle = false;
    this.#isPickAsked = this.#picks.length > 0;
    const frame = {
      ratio: devicePixelRatio,
      moving: this.#viewer.restsIn() > 0,
      playing: this.#viewer.isPlaying,
    };
    return { frame, hover: this.#picks[0]?.at };
  }

  /**
   * @param {Packet} packet
   * @param {State} drawn
   */
  async receive({ frame, items, pick, error }, drawn) {
    if (this.#isPickAsked) this.#picks.shift()?.resolve(pick ?? null);
    this.#isPickAsked = false;
    this.report = frame ?? this.report;
    if (frame && items.length) {
      const image = await createImageBitmap(new Blob([items[0].data]));
      this.#viewer.paint(drawn, frame, (context) => {
        const [width, height] = drawn.settings.size;
        context.clearRect(0, 0, width, height);
        context.drawImage(image, 0, 0, width, height);
        return [image.width, image.height];
      });
      image.close();
    }
    // A reply without a frame or an error answers a request from before this renderer took over.
    const hasMore = frame ? frame.has_more : !error;
    this.isSettled = Boolean(frame?.is_settled) && !this.#link.unsent.length;
    this.isIdle = !hasMore;
    if (this.#picks.length) this.#link.ask();
    else if (hasMore && !(this.#viewer.isPlaying && this.isSettled)) {
      this.#timer = setTimeout(() => this.#link.ask(), this.#viewer.restsIn());
    }
  }

  /** @type {(at: number[]) => Promise<Pick | null>} */
  pick(at) {
    return new Promise((resolve) => {
      this.#picks.push({ at, resolve });
      this.#link.ask();
    });
  }

  close() {
    clearTimeout(this.#timer);
  }
}
