// The viewer: it keeps the view's state in step with Python, and chooses who draws.

/** @import { Link } from "./link.js" */
/** @import { Assets, Packet, Report, Send, State } from "./types.js" */
import { listAnnotations } from "./annotations.js";
import { makeBar } from "./bar.js";
import { BrowserRenderer } from "./browser-renderer.js";
import { openGpu } from "./device.js";
import { element } from "./elements.js";
import { listenToGestures } from "./gestures.js";
import { KernelRenderer } from "./kernel-renderer.js";
import { layOut } from "./layout.js";
import { describePick } from "./picking.js";
import { Picture } from "./picture.js";
import { applyEvent } from "./state.js";
import { Supply } from "./supply.js";

const AT_REST_MS = 150;
const PLAYBACK_MS = 100;
const SYNC_MS = 100; // While the browser draws, Python hears of changes this often.
const PROBE_MS = 1500; // A browser without a GPU waits this long to hear whether the kernel can draw.
const MAX_LOSSES = 2;

export class Viewer {
  /** @type {State | null} Python's description, with the events that it has yet to answer. */
  state = null;
  picture = new Picture();
  isPlaying = false;
  onPaint = () => {};
  onRest = () => {};
  /** @type {State | null} */
  #described = null;
  /** @type {State | null} */
  #first = null;
  /** @type {BrowserRenderer | KernelRenderer | null} */
  #renderer = null;
  /** @type {Packet["kernel"] | "asked"} */
  #kernel;
  /** @type {number[] | null} */
  #pointer = null;
  #readout = element("span", { className: "xvox-readout" });
  #status = element("span", { className: "xvox-status" });
  #problem = element("div", { className: "xvox-problem", hidden: true });
  #notes = { network: "", error: "", gpu: "", leftOut: "" };
  #timers = { sync: 0, playback: 0, probe: 0 };
  #movedAt = -Infinity;
  #preferred = "";
  #choices = 0;
  #losses = 0;
  #hover = { isAsked: false, isStale: false };
  #hasNewPicture = false;
  #closing = new AbortController();
  #assets;
  #supply;
  #bar;

  /**
   * @param {Assets} assets
   * @param {Link | null} link A saved page has none.
   * @param {Packet | null} packet
   */
  constructor(assets, link, packet) {
    this.#assets = assets;
    this.link = link;
    this.#supply = new Supply(link !== null);
    this.#bar = makeBar(this);
    const footer = element("div", { className: "xvox-footer" }, this.#readout, this.#status);
    this.root = element(
      "div",
      { className: "xvox" },
      this.picture.root,
      this.#bar.root,
      footer,
      this.#problem,
    );
    // JupyterLab would take the keys for its own shortcuts.
    this.root.dataset.lmSuppressShortcuts = "true";
    this.root.addEventListener("keydown", (event) => event.stopPropagation());
    listenToGestures(this);
    this.#watchPixelRatio();
    if (link) {
      link.makeRequest = () => ({ ...this.#renderer?.makeRequest(), probe: this.#kernel === "asked" });
      link.onReply = (reply) => this.#receive(reply);
      link.onChange = () => this.showStatus();
    }
    this.#notes.leftOut = packet?.left_out ? `leaves out ${packet.left_out}` : "";
    if (packet) this.#receive(packet);
    this.showStatus();
  }

  /** @type {Send} */
  send = (event, isMoving = false) => {
    if (!this.state || !this.#first) return;
    const main = layOut(this.state).at(-1);
    // The default camera follows what is visible, so it would jump about under a slider.
    const pins = this.state.settings.camera === null && main?.slice === null;
    const events = pins
      ? [{ kind: /** @type {const} */ ("set"), name: "camera", value: main.camera }, event]
      : [event];
    if (isMoving) this.#movedAt = performance.now();
    for (const each of events) {
      this.state = applyEvent(this.state, each, this.#first);
      this.link?.queue(each);
    }
    this.#timers.sync ||= setTimeout(
      () => {
        this.#timers.sync = 0;
        if (this.link?.unsent.length) this.link.ask();
      },
      isMoving ? SYNC_MS : 0,
    );
    this.#show(this.state, false);
  };

  /** @param {Packet} packet Takes Python's description, and applies the events that it lacks. */
  follow(packet) {
    const described = /** @type {State} */ ({ ...this.#described, ...packet.description });
    const first = this.#first ?? described;
    const events = [...(this.link?.sent ?? []), ...(this.link?.unsent ?? [])];
    [this.#described, this.#first] = [described, first];
    this.state = events.reduce((state, event) => applyEvent(state, event, first), described);
    this.#show(this.state, true);
  }

  /** Returns the milliseconds until the view counts as at rest, or 0 if it does. */
  restsIn() {
    return Math.max(this.#movedAt + AT_REST_MS - performance.now(), 0);
  }

  /** @param {boolean} isPlaying */
  setPlaying(isPlaying) {
    this.isPlaying = isPlaying;
    if (this.state) this.#show(this.state, false);
  }

  /** @param {number[] | null} at */
  hover(at) {
    [this.#pointer, this.#hover.isStale] = [at, true];
    this.#updateReadout();
  }

  /** @param {number[]} at */
  async pick(at) {
    return (await this.#renderer?.pick(at)) ?? null;
  }

  /**
   * @param {State} state
   * @param {Report} report
   * @param {(context: CanvasRenderingContext2D) => number[] | void} drawPanels Returns their resolution.
   */
  paint(state, report, drawPanels) {
    this.root.classList.add("xvox-drawn");
    this.picture.paint(
      state,
      drawPanels,
      listAnnotations(state, report, this.picture.measureShrinkage(state)),
    );
    this.#hasNewPicture = this.#hover.isStale = true;
    this.onPaint();
  }

  showStatus() {
    const [renderer, { network, error, gpu, leftOut }] = [this.#renderer, this.#notes];
    const { levels = [], loading = 0, is_limited = false, errors = [], notice = "" } = renderer?.report ?? {};
    const span = levels.length > 1 ? `levels ${levels[0]} to ${levels.at(-1)}` : `level ${levels[0]}`;
    const parts = [
      renderer ? `drawn by ${renderer.name}` : !gpu && "starting",
      this.link?.isLate
        ? "waiting for Python"
        : loading && !renderer?.isSettled && `loading ${loading} bricks`,
      levels.length && span + (is_limited ? " (memory is full)" : ""),
      network,
      leftOut,
      notice,
    ];
    this.#status.textContent = this.#status.title = parts.filter(Boolean).join("  ·  ");
    // Why the browser does not draw is a problem only if the kernel cannot either.
    const isStuck = !renderer || (renderer instanceof KernelRenderer && error);
    this.#problem.textContent = [isStuck && gpu, error || errors[0]].filter(Boolean).join(" ");
    this.#problem.hidden = !this.#problem.textContent;
    const isIdle = (renderer ? renderer.isIdle : gpu) && !this.link?.isBusy && !this.#hover.isAsked;
    this.root.dataset.state = isIdle ? "idle" : this.restsIn() ? "moving" : "working";
    this.root.dataset.renderer = renderer ? (renderer instanceof KernelRenderer ? "kernel" : "browser") : "";
    if (renderer?.isSettled && this.isPlaying)
      this.#timers.playback ||= setTimeout(() => this.#play(), PLAYBACK_MS);
    if (renderer?.isSettled || (renderer instanceof BrowserRenderer && !this.restsIn()))
      this.#updateReadout();
    if (renderer?.isIdle && this.#hasNewPicture) {
      this.#hasNewPicture = false;
      this.onRest();
    }
  }

  close() {
    this.#closing.abort();
    this.#choices++;
    for (const timer of Object.values(this.#timers)) clearTimeout(timer);
    this.#renderer?.close();
    this.link?.close();
  }

  #play() {
    this.#timers.playback = 0;
    if (!this.state || !this.isPlaying || !this.#renderer?.isSettled) return;
    this.send({
      kind: "set",
      name: "time",
      value: (this.state.settings.time + 1) % this.state.times.stamps.length,
    });
  }

  async #updateReadout() {
    const [at, hover] = [this.#pointer, this.#hover];
    if (!at) this.#readout.textContent = this.state?.world.title ?? "";
    if (!at || hover.isAsked || !hover.isStale) return;
    [hover.isAsked, hover.isStale] = [true, false];
    const pick = await this.pick(at);
    if (hover !== this.#hover) return;
    hover.isAsked = false;
    if (this.state && this.#pointer)
      this.#readout.textContent = pick ? describePick(this.state, pick) : this.state.world.title;
    if (this.#pointer !== at) this.#updateReadout();
    this.showStatus();
  }

  /**
   * @param {State} state
   * @param {boolean} isReply
   */
  #show(state, isReply) {
    this.root.style.width = `${state.settings.size[0]}px`;
    this.picture.canvas.style.aspectRatio = state.settings.size.join(" / ");
    this.isPlaying &&= state.times.stamps.length > 1;
    this.#bar.show(state);
    this.#renderer?.show(state, isReply);
    this.showStatus();
  }

  /** @param {Packet} packet */
  async #receive(packet) {
    Object.assign(this.#notes, { network: packet.network ?? "", error: packet.error ?? "" });
    if (!packet.frame) this.#supply.add(packet.items);
    for (const [name, message] of Object.entries(packet.failed ?? {}))
      this.#supply.failures.set(name, message);
    // Even if nothing has changed in Python, the browser may have guessed an event's effect wrongly.
    if (packet.has_changed || Object.keys(packet.description ?? {}).length) this.follow(packet);
    if (!this.#described) return;
    await this.#renderer?.receive(packet, this.#described);
    this.#kernel = packet.kernel ?? this.#kernel;
    if (packet.kernel || this.#described.settings.renderer !== this.#preferred) this.#chooseRenderer();
  }

  /** @param {boolean} [mayWait] False if the kernel has not said in time whether it can draw. */
  async #chooseRenderer(mayWait = true) {
    const [choice, link] = [++this.#choices, this.link];
    this.#preferred = this.#described?.settings.renderer ?? "";
    const preferred = link ? this.#preferred : "browser";
    const kernel = this.#kernel === "asked" ? undefined : this.#kernel;
    clearTimeout(this.#timers.probe);
    let gpu = null;
    if (preferred !== "kernel" && this.#losses <= MAX_LOSSES) {
      gpu = await openGpu(this.#assets).catch((error) => this.#noteFailure(error));
      if (choice !== this.#choices) return;
    }
    // A browser's software adapter is slower than any adapter of the kernel's.
    const isDoubtful = preferred === "auto" && (gpu?.isSoftware || this.#losses > 0);
    if (link && gpu && isDoubtful && !kernel && mayWait) {
      this.#kernel = "asked";
      this.#timers.probe = setTimeout(() => this.#chooseRenderer(false), PROBE_MS);
      link.ask();
    } else if (link && preferred !== "browser" && (!gpu || (isDoubtful && kernel?.can_draw))) {
      if (!(this.#renderer instanceof KernelRenderer)) this.#use(new KernelRenderer(this, link));
    } else if (!gpu) {
      this.#notes.gpu += link
        ? " Or pass renderer='auto' to let the kernel draw."
        : " This is a still picture.";
      this.#use(null);
    } else if (!(this.#renderer instanceof BrowserRenderer)) {
      const renderer = new BrowserRenderer(this, gpu, this.#supply);
      this.#use(renderer);
      renderer.run().catch((error) => {
        if (renderer !== this.#renderer) return;
        this.#losses++;
        this.#noteFailure(error);
        this.#use(null);
        this.#chooseRenderer();
      });
    }
  }

  /** @param {Error} error */
  #noteFailure(error) {
    this.#notes.gpu = error.message;
    return null;
  }

  /** @param {BrowserRenderer | KernelRenderer | null} renderer */
  #use(renderer) {
    this.#renderer?.close();
    this.#renderer = renderer;
    this.#hover = { isAsked: false, isStale: true };
    if (this.state) this.#show(this.state, false);
  }

  /** The pixel ratio changes when, for example, the window moves to another screen. */
  #watchPixelRatio() {
    const listener = () => {
      if (this.state) this.#show(this.state, false);
      this.#watchPixelRatio();
    };
    const options = { once: true, signal: this.#closing.signal };
    matchMedia(`(resolution: ${devicePixelRatio}dppx)`).addEventListener("change", listener, options);
  }
}
