// Draws the view with WebGPU: quick previews while it moves or loads, then a full picture, and
// last a smoothed one. It waits for Python only to get finer bricks.

/** @import { Part } from "./cuts.js" */
/** @import { Gpu } from "./device.js" */
/** @import { Panel } from "./layout.js" */
/** @import { Hit, Trace, TraceOptions } from "./marcher.js" */
/** @import { Node } from "./pages.js" */
/** @import { Scene } from "./scene.js" */
/** @import { Supply } from "./supply.js" */
/** @import { Packet, Pick, Report, State } from "./types.js" */
/** @import { Viewer } from "./viewer.js" */
import { Atlas } from "./atlas.js";
import { resize, selectPixel } from "./camera.js";
import { cutShape, drawCut, findCentre } from "./cuts.js";
import { findPanel, layOut, scaleBox } from "./layout.js";
import { Marcher } from "./marcher.js";
import { buildTable, Tree } from "./pages.js";
import { readPick } from "./picking.js";
import { toImage } from "./picture.js";
import { buildScene, describeContent, toKey } from "./scene.js";
import { clamp, distance, subtract } from "./vectors.js";

const PREVIEW_MS = 50;
const MIN_SCALE = 0.1;
const PATIENCE_MS = 300; // A full picture waits this long for bricks that are on their way.
const PASSES = 8;
const MAX_ATLASES = 4;

/** @type {Set<BrowserRenderer>} Those with an atlas, from the least to the most recently used. */
const active = new Set();
let pictures = 0;

/** The work on one picture. Its `key` changes with everything that the rays see. */
class Job {
  number = ++pictures;
  /** @type {"none" | "preview" | "full" | "final"} How well the loaded bricks have been drawn. */
  stage = "none";
  /** @type {(Trace & {size: number[]})[]} The traces that are shown. */
  traces = [];
  hasShownFull = false;
  hasRested = false;
  /** @type {Map<string, Part[]>} */
  cuts = new Map();

  /**
   * @param {State} state
   * @param {number} ratio
   */
  constructor(state, ratio) {
    this.state = state;
    this.ratio = ratio;
    this.panels = layOut(state);
    this.trees = this.panels.flatMap((panel) => {
      const scene = buildScene(state, panel);
      return scene
        ? new Tree({ ...scene, view: resize(panel.view, scaleBox(panel.box, ratio).slice(2)) })
        : [];
    });
    const seen = this.trees.map(({ scene }) => [scene.view, describeContent(scene)]);
    this.key = toKey([seen, state.shapes, state.settings.memory]);
  }
}

export class BrowserRenderer {
  name = "the browser";
  /** @type {Report} */
  report = { levels: [], is_preview: false, is_limited: false, loading: 0, errors: [] };
  isSettled = false;
  isIdle = false;
  /** @type {Job | null} */
  #job = null;
  /** @type {Job | null} The latest job that had a picture. */
  #shown = null;
  /** @type {(() => Promise<void>)[]} These take turns with the drawing. */
  #picks = [];
  #wake = () => {};
  #isWoken = false;
  #isClosed = false;
  #isDrawing = false;
  #scale = 0.5;
  #lastArrival = 0;
  #viewer;
  #supply;
  #gpu;
  #marcher;
  #atlas;

  /**
   * @param {Viewer} viewer
   * @param {Gpu} gpu
   * @param {Supply} supply
   */
  constructor(viewer, gpu, supply) {
    this.#viewer = viewer;
    this.#gpu = gpu;
    this.#supply = supply;
    this.#marcher = new Marcher(gpu);
    this.#atlas = new Atlas(gpu.device, viewer.state?.settings.memory ?? 0);
    if (gpu.isSoftware) this.name = "the browser, without a GPU";
    gpu.lost.then(() => this.#notify());
  }

  /** Draws until it is closed, or until the device fails, which is an error. */
  async run() {
    try {
      while (!this.#isClosed) {
        if (this.#gpu.problem) throw new Error(this.#gpu.problem);
        [this.#isWoken, this.#isDrawing] = [false, true];
        await this.#picks.shift()?.();
        const pause = this.#job ? await this.#advance(this.#job) : Infinity;
        this.#isDrawing = false;
        this.#viewer.showStatus();
        if (pause && !this.#picks.length) await this.#sleep(pause);
      }
    } catch (error) {
      throw this.#gpu.problem ? new Error(this.#gpu.problem) : error;
    } finally {
      this.#free();
    }
  }

  /** @param {State} state */
  show(state) {
    const job = new Job(state, Math.min(devicePixelRatio, 4096 / Math.max(...state.settings.size)));
    if (job.key === this.#job?.key) {
      // Only the annotations may have changed.
      this.#job.state = state;
      this.#paint(this.#job);
    } else {
      [this.#job, this.isSettled, this.isIdle] = [job, false, false];
    }
    this.#notify();
  }

  makeRequest() {
    return { wanted: this.#supply.listWanted(this.#atlas) };
  }

  /** @param {Packet} packet */
  receive(packet) {
    const asked = this.makeRequest().wanted;
    // After an error, asking again at once would only repeat it.
    if (packet.error) for (const [name] of asked) this.#supply.failures.set(String(name), packet.error);
    else if (asked.length) this.#viewer.link?.ask();
    this.#notify();
  }

  close() {
    this.#isClosed = true;
    this.#notify();
  }

  #free() {
    active.delete(this);
    this.#atlas.clear();
    this.#marcher.clear();
  }

  #notify() {
    this.#isWoken = true;
    this.#wake();
  }

  /** @param {number} milliseconds Returns true if nothing happened in that time. */
  async #sleep(milliseconds) {
    let timer = 0;
    if (!this.#isWoken) {
      await new Promise((resolve) => {
        this.#wake = () => resolve(undefined);
        if (milliseconds < Infinity) timer = setTimeout(resolve, milliseconds);
      });
    }
    clearTimeout(timer);
    return !this.#isWoken;
  }

  /** @param {Job} job Makes room among the views of the page. */
  #claimAtlas({ state }) {
    if (state.settings.memory !== this.#atlas.memory) {
      this.#atlas.clear();
      this.#atlas = new Atlas(this.#gpu.device, state.settings.memory);
    }
    active.delete(this);
    active.add(this);
    for (const other of [...active].slice(0, -MAX_ATLASES))
      if (other.isIdle && !other.#isDrawing) other.#free();
  }

  /** @param {Job} job Does the next step, and returns how long to wait before the one after. */
  async #advance(job) {
    if (job.trees.length < job.panels.length || this.isIdle) return Infinity;
    const [supply, moving] = [this.#supply, this.#viewer.restsIn()];
    this.#claimAtlas(job);
    // Each picture tries once more the bricks that failed before.
    if (!moving && !job.hasRested && supply.failures.size) {
      supply.failures.clear();
      job.stage = "none";
    }
    job.hasRested ||= !moving;
    const hasShapes = await supply.assembleShapes(job.state.shapes);
    if ((await supply.upload(this.#atlas, job.number, moving ? 10 : 200)) || hasShapes) job.stage = "none";
    if (job.stage === "none") {
      this.#lastArrival = performance.now();
      await this.#draw(job, this.#scale);
      return 0;
    }
    const isLoading =
      supply.needs.length > 0 || supply.listWanted(this.#atlas).length > supply.prefetches.length;
    const patience = isLoading ? this.#lastArrival + PATIENCE_MS - performance.now() : 0;
    if (job.stage === "preview") {
      if (Math.max(moving, patience) > 0) return Math.max(moving, patience);
      await this.#draw(job, 1);
      return 0;
    }
    if (isLoading || moving) return moving || Infinity;
    this.isSettled = true;
    if (this.#viewer.isPlaying) return Infinity;
    await this.#smooth(job);
    this.isIdle = job === this.#job && job.stage === "final";
    return 0;
  }

  /** @param {Node} node */
  #isLoaded = (node) => node.names.every((name) => this.#atlas.residents.has(name));

  /** @type {(tree: Tree, view: Scene["view"], options: TraceOptions) => Promise<Trace | null>} */
  #trace(tree, view, options) {
    const shapes = tree.scene.shapes.filter((layer) => this.#supply.getTexels(layer));
    const scene = { ...tree.scene, shapes };
    const table = buildTable(scene, tree.listPages(this.#isLoaded), this.#atlas);
    const texels = shapes.flatMap((layer) => this.#supply.getTexels(layer) ?? []);
    return this.#marcher.trace(scene, view, { table, atlas: this.#atlas, shapes: texels }, options);
  }

  /** @param {Job} job */
  #canDraw = ({ trees, panels }) =>
    trees.length === panels.length &&
    trees.every(({ roots }) => roots.every((root) => root && this.#isLoaded(root)));

  /** @type {(job: Job, scale: number, isStale: () => boolean) => Promise<Job["traces"] | null>} */
  async #tracePanels(job, scale, isStale) {
    const traces = [];
    for (const tree of job.trees) {
      const { view, mode } = tree.scene;
      const isQuick = mode === "plane" && !this.#gpu.isSoftware;
      const size = view.size.map((side) => Math.ceil(side * (isQuick ? 1 : scale)));
      const trace = await this.#trace(tree, resize(view, size), { isStale });
      if (!trace) return null;
      traces.push({ ...trace, size });
    }
    return traces;
  }

  /**
   * Until Python sends another time or layer, the camera goes on turning the voxels that are here.
   * @type {(job: Job, scale: number, isStale: () => boolean) => Promise<void>}
   */
  async #drawStandIn({ state, ratio }, scale, isStale) {
    const shown = this.#shown;
    if (!shown) return;
    const { image, overlays, labels, times, settings } = shown.state;
    const kept = { ...state.settings, time: settings.time, channels: settings.channels };
    const job = new Job({ ...state, image, overlays, labels, times, settings: kept }, ratio);
    if (!this.#canDraw(job) || (job.key === shown.key && (shown.hasShownFull || scale < 1))) return;
    job.traces = (await this.#tracePanels(job, scale, isStale)) ?? [];
    job.hasShownFull = scale === 1;
    this.#paint(job);
  }

  /**
   * Casts rays at a fraction of the full size, and asks for the bricks that they lacked.
   * @param {Job} job
   * @param {number} scale
   */
  async #draw(job, scale) {
    // A preview is always finished, or else a steady drag would show nothing.
    const isStale = () => scale > this.#scale && job !== this.#job;
    const roots = job.trees.map((tree) => tree.roots.filter((root) => root !== null));
    const canDraw = this.#canDraw(job);
    const traces = canDraw ? await this.#tracePanels(job, scale, isStale) : [];
    if (!traces) return;
    const entered = job.trees.map(
      (tree, n) => /** @type {[Tree, Node[]]} */ ([tree, [...roots[n], ...(traces[n]?.entered ?? [])]]),
    );
    this.#supply.plan(
      entered.map(([tree, nodes]) => [tree, [...new Set(nodes)]]),
      this.#atlas,
      job.number,
    );
    this.#prefetch(job, entered);
    job.stage = scale === 1 ? "full" : "preview";
    this.#updateReport(job, entered, canDraw);
    if (this.makeRequest().wanted.length) this.#viewer.link?.ask();
    if (!canDraw) {
      // A saved page may lack this time. The previous picture must not stand in for it.
      if (!this.#supply.needs.length) this.#viewer.paint(job.state, this.report, () => {});
      else if (this.#supply.isLive) await this.#drawStandIn(job, scale, isStale);
      return;
    }
    if (scale === this.#scale) {
      // Cost grows with the square of the scale. Correcting only partly avoids oscillation.
      const better = scale * (PREVIEW_MS / traces.reduce((sum, trace) => sum + trace.milliseconds, 1)) ** 0.3;
      this.#scale = better > 0.9 ? 1 : clamp(better, MIN_SCALE, 1);
    }
    // Once a picture has been sharp, previews only scout for bricks.
    if (scale < 1 && job.hasShownFull) return;
    [job.traces, job.hasShownFull] = [traces, scale === 1];
    this.#paint(job);
  }

  /** @type {(job: Job, entered: [Tree, Node[]][]) => void} */
  #prefetch({ state, panels }, entered) {
    const next = (state.settings.time + 1) % state.times.stamps.length;
    this.#supply.prefetches = (this.#viewer.isPlaying ? entered : []).flatMap(([, nodes], n) => {
      const channels = buildScene(state, panels[n], next)?.layers[0].channels ?? [];
      const keys = nodes.filter(({ layer }) => !layer).map(({ level, index }) => [level, ...index].join("/"));
      return channels.flatMap((channel) =>
        keys.map((key) => ({ name: `${channel.volume}/${key}`, channel })),
      );
    });
  }

  /** @type {(job: Job, entered: [Tree, Node[]][], canDraw: boolean) => void} */
  #updateReport(job, entered, canDraw) {
    const { needs, failures, isLimited, isLive } = this.#supply;
    const drawn = entered.flatMap(([{ scene }, nodes]) =>
      nodes
        .filter(
          (node) => this.#isLoaded(node) && !(node.children?.length && node.children.every(this.#isLoaded)),
        )
        .filter((node) => node.parent || nodes.indexOf(node) !== nodes.lastIndexOf(node))
        .map((node) => ({
          ...node,
          isPreview: node.level > 0 && scene.layers[node.layer].source.is_preview,
        })),
    );
    const names = [
      ...entered.flatMap(([, nodes]) => nodes.flatMap((node) => node.names)),
      ...this.#supply.missingParts,
    ];
    this.report = {
      levels: [...new Set(drawn.filter(({ layer }) => !layer).map(({ level }) => level))].sort(
        (a, b) => a - b,
      ),
      is_preview: drawn.some(({ isPreview }) => isPreview),
      is_limited: isLimited,
      loading: needs.length,
      errors: [...new Set(names)].flatMap((name) => failures.get(name) ?? []),
      notice:
        canDraw || isLive || needs.length
          ? ""
          : `This page has no voxels for ${job.state.times.stamps[job.state.settings.time]}.`,
    };
  }

  /** @param {Job} job Averages jittered passes, which removes rings. */
  async #smooth(job) {
    const [tree, shown] = [job.trees.at(-1), job.traces.at(-1)];
    if (tree && shown && ["dvr", "lod"].includes(tree.scene.mode)) {
      const sums = new Uint16Array(shown.pixels.length);
      const isStale = () => job !== this.#job || this.#isClosed || this.#viewer.isPlaying;
      for (let pass = 0; pass < PASSES; pass++) {
        await this.#picks.shift()?.();
        const trace = await this.#trace(tree, tree.scene.view, { jitter: (pass + 0.5) / PASSES, isStale });
        if (!trace) return;
        for (let n = 0; n < sums.length; n++) sums[n] += trace.pixels[n];
      }
      for (let n = 0; n < sums.length; n++) shown.pixels[n] = sums[n] / PASSES + 0.5;
      this.#paint(job);
    }
    job.stage = "final";
  }

  /** @type {(job: Job, panel: Panel) => [State["shapes"][number], Part[]][]} */
  #listCuts(job, panel) {
    return job.state.shapes.flatMap((layer) => {
      const [texels, key] = [this.#supply.getTexels(layer), `${panel.slice} ${layer.name}`];
      if (panel.slice === null || !texels || !layer.visible || !layer.opacity) return [];
      const parts = job.cuts.get(key) ?? cutShape(layer, texels, panel.view);
      job.cuts.set(key, parts);
      return [[layer, parts]];
    });
  }

  /** @param {Job} job */
  #paint(job) {
    if (!job.traces.length || this.#isClosed) return;
    this.#shown = job;
    this.#viewer.paint(job.state, this.report, (context) => {
      job.panels.forEach((panel, n) => {
        const { pixels, size } = job.traces[n];
        const [left, top, width, height] = scaleBox(panel.box, job.ratio).map((part) => part / job.ratio);
        context.clearRect(left, top, width, height);
        context.drawImage(toImage(pixels, size), left, top, width, height);
        for (const [, parts] of this.#listCuts(job, panel)) drawCut(context, panel, parts);
        context.fillStyle = "#282828";
        if (left) context.fillRect(left, top, 1, height);
        if (top) context.fillRect(left, top, width, 1);
      });
      return job.traces.at(-1)?.size;
    });
  }

  /** @type {(at: number[]) => Promise<Pick | null>} */
  pick(at) {
    return new Promise((resolve) => {
      this.#picks.push(async () => resolve(this.#job && (await this.#pick(this.#job, at))));
      this.#notify();
    });
  }

  /** @type {(job: Job, at: number[]) => Promise<Pick | null>} */
  async #pick(job, at) {
    const panel = findPanel(job.panels, at);
    const tree = panel && job.trees[job.panels.indexOf(panel)];
    if (!panel || !tree) return null;
    if (!this.#canDraw(job)) {
      // The atlas was given to another view, so load it again.
      if (this.isIdle) [job.stage, this.isIdle] = ["none", false];
      return null;
    }
    const inPanel = subtract(at, panel.box.slice(0, 2));
    const ray = selectPixel(panel.view, inPanel);
    /** @type {Hit | null | undefined} */
    let hit = { layer: 0, point: ray.eye, shape: null, primitive: 0, label: null };
    let layer;
    if (panel.slice === null) {
      hit = (await this.#trace(tree, ray, { isPicking: true }))?.hit;
      layer = tree.scene.shapes.filter((each) => this.#supply.getTexels(each))[hit?.shape ?? -1];
    }
    const fromMiddle = inPanel.map((part, n) => part - (panel.box[n + 2] - 1) / 2);
    for (const [own, parts] of this.#listCuts(job, panel)) {
      const disc = parts.findLast(({ ends }) => own.is_points && distance(fromMiddle, ends) <= ends[2]);
      if (disc && hit) [layer, hit] = [own, { ...hit, shape: 0, primitive: disc.number }];
    }
    if (!hit) return null;
    const texels = layer && this.#supply.getTexels(layer);
    if (layer?.is_points && texels) hit.point = findCentre(layer, texels, hit.primitive);
    const pick = await readPick(
      this.#atlas,
      tree.scene,
      hit,
      layer || panel.slice !== null ? null : ray.forward,
    );
    if (!pick || !layer) return pick;
    const { shapes, point_names } = job.state;
    const point = layer.is_points ? hit.primitive : null;
    const names = point_names[shapes.findIndex(({ name }) => name === layer.name)];
    return { ...pick, layer: layer.name, point, point_name: names?.[hit.primitive] ?? null };
  }
}
