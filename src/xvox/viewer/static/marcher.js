// Runs the shaders on a scene, and reads the pixels back. The Python twin is render/raycast.py.
// A 2-D canvas shows the pixels, so both renderers share the picture, and no swap chain is needed.

/** @import { Atlas } from "./atlas.js" */
/** @import { Projection } from "./camera.js" */
/** @import { Gpu } from "./device.js" */
/** @import { Node, PageTable } from "./pages.js" */
/** @import { Scene } from "./scene.js" */
/** @import { Struct, Vector } from "./types.js" */
import { toView } from "./camera.js";
import { ENTRIES, makeInvisible, parseHex } from "./colors.js";
import { PAGES_IN_ROW } from "./pages.js";
import { describeContent, isProjection } from "./scene.js";
import { add, clamp, dot, multiply, range, subtract, transformPoint, transformVector } from "./vectors.js";

const MODES = ["dvr", "mip", "minip", "mean", "iso", "plane"];
const HEADER_WORDS = 6;
const MAX_LAYERS = 10;
const TILE = 8;
const TEXELS_IN_ROW = 8192;
// A driver is reset if a submission takes seconds, so tiles go in batches that are sized by time.
const [BATCH_MS, FIRST_TILES, MAX_TILES, MAX_GROWTH] = [100, 128, 2 ** 15, 16];

/** @typedef {{layer: number, point: Vector, shape: number | null, primitive: number, label: Vector | null}} Hit */
/** @typedef {{pixels: Uint8Array<ArrayBuffer>, entered: Node[], hit: Hit | null, milliseconds: number}} Trace */
/** @typedef {{jitter?: number, isPicking?: boolean, isStale?: () => boolean}} TraceOptions */

export class Marcher {
  /** @type {Map<string, GPUBuffer>} */
  #buffers = new Map();
  /** @type {Map<string, {texture: GPUTexture, key: string}>} */
  #tables = new Map();
  #batch = { content: "", tiles: FIRST_TILES };
  #gpu;

  /** @param {Gpu} gpu */
  constructor(gpu) {
    this.#gpu = gpu;
  }

  /**
   * Casts a ray for each pixel of `view`. Returns null if `isStale` stops it.
   * @param {Scene} scene
   * @param {Projection} view
   * @param {{table: PageTable, atlas: Atlas, shapes: Uint32Array[]}} inputs
   * @param {TraceOptions} options
   * @returns {Promise<Trace | null>}
   */
  async trace(scene, view, { table, atlas, shapes }, { jitter = -1, isPicking = false, isStale }) {
    const { device, layout, sampler, uniforms } = this.#gpu;
    const pipeline = await this.#gpu.getPipeline(listOverrides(scene, table.hasNan, isPicking));
    const start = performance.now();
    const eye = moveEye(scene, view);
    const frame = new Uint32Array(uniforms.size);
    packStruct(frame, 0, uniforms, describeFrame(scene, { ...view, eye }, table, shapes, jitter));
    const first = HEADER_WORDS + table.rows.length;
    const bytes = 4 * (first + view.size[0] * view.size[1]);
    const { UNIFORM, STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
    const results = this.#getBuffer("results", bytes, STORAGE | COPY_SRC | COPY_DST);
    const readable = this.#getBuffer("readable", bytes, MAP_READ | COPY_DST);
    const batch = this.#getBuffer("batch", 4 + 4 * MAX_TILES, STORAGE | COPY_DST);
    const buffer = this.#getBuffer("frame", frame.byteLength, UNIFORM | COPY_DST);
    device.queue.writeBuffer(buffer, 0, frame);
    const pagesAcross = (PAGES_IN_ROW * table.words.length) / table.rows.length / 4;
    const resources = [
      { buffer },
      { buffer: results },
      sampler,
      this.#upload("pages", "", pagesAcross, () => [table.words]),
      ...atlas.textures.map((texture) => texture.createView()),
      this.#uploadTransfers(scene),
      { buffer: batch },
      // A slice has no shapes, so it gets a texture of its own and leaves the other alone.
      this.#upload(
        shapes.length ? "shapes" : "none",
        `${scene.shapes.map(({ parts }) => parts[0])} `,
        TEXELS_IN_ROW,
        () => shapes,
      ),
    ];
    const group = device.createBindGroup({
      layout,
      entries: resources.map((resource, binding) => ({ binding, resource })),
    });
    const tiles = listTiles(view.size);
    const isCheap = isPicking || scene.mode === "plane";
    const content = describeContent(scene);
    if (!isCheap && content !== this.#batch.content) this.#batch = { content, tiles: FIRST_TILES };
    for (let done = 0; done < tiles.length; ) {
      if (isStale?.()) return null;
      const part = tiles.subarray(done, done + (isCheap ? MAX_TILES : this.#batch.tiles));
      const [encoder, began] = [device.createCommandEncoder(), performance.now()];
      device.queue.writeBuffer(batch, 4, part);
      if (!done) encoder.clearBuffer(results, 0, 4 * first);
      const pass = encoder.beginComputePass();
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(part.length);
      pass.end();
      done += part.length;
      if (done === tiles.length) encoder.copyBufferToBuffer(results, 0, readable, 0, bytes);
      device.queue.submit([encoder.finish()]);
      await (done < tiles.length
        ? device.queue.onSubmittedWorkDone()
        : readable.mapAsync(GPUMapMode.READ, 0, bytes));
      const fitting = (part.length * BATCH_MS) / (performance.now() - began);
      const most = Math.min(Math.max(MAX_GROWTH * part.length, this.#batch.tiles), MAX_TILES);
      if (!isCheap) this.#batch.tiles = Math.round(clamp(fitting, 16, most));
    }
    const words = new Uint32Array(readable.getMappedRange(0, bytes).slice(0));
    readable.unmap();
    if (words[0]) throw new Error("The graphics driver gave up on rays this long.");
    // The shader stores each pixel's XOR with the background.
    const [background] = new Uint32Array(Uint8Array.from(getBackground(scene)).buffer);
    for (let n = first; n < words.length; n++) words[n] ^= background;
    return {
      pixels: new Uint8Array(words.buffer, 4 * first),
      entered: table.rows.flatMap((node, row) => (node && words[HEADER_WORDS + row] ? [node] : [])),
      hit: readHit(words, eye, multiply(view.forward, scene.state.world.finest)),
      milliseconds: performance.now() - start,
    };
  }

  /** @type {(name: string, size: number, usage: number) => GPUBuffer} */
  #getBuffer(name, size, usage) {
    const known = this.#buffers.get(name);
    if (known && known.size >= size) return known;
    known?.destroy();
    const buffer = this.#gpu.device.createBuffer({ size, usage });
    this.#buffers.set(name, buffer);
    return buffer;
  }

  /** @param {Scene} scene */
  #uploadTransfers({ layers, hasLabels, state }) {
    const [image, ...others] = layers.map(({ channels }) => channels.map(({ transfer }) => transfer));
    const labels = (hasLabels && others.pop()) || [makeInvisible()];
    const transfers = [...image, ...labels, ...others.flat()];
    return this.#upload("transfers", transfers.map(({ key }) => key).join(), 64, () => {
      const tables = transfers.map(({ words }) => words.slice());
      // The last entries of the labels' table are the colours of the levels.
      const { level_colors } = state.world;
      for (const level of range(64)) {
        const color = parseHex(level_colors[level % level_colors.length]);
        new Uint8Array(tables[image.length].buffer).set(color, 8 * (ENTRIES - 1 - level));
      }
      return tables;
    });
  }

  /**
   * Returns a texture of the parts, one after another. It is kept while `key` is the same and not empty.
   * @type {(name: string, key: string, width: number, listParts: () => Uint32Array[]) => GPUTextureView}
   */
  #upload(name, key, width, listParts) {
    const known = this.#tables.get(name);
    if (key && known?.key === key) return known.texture.createView();
    const [parts, wordsInRow] = [listParts(), width * (name === "transfers" ? 2 : 4)];
    const height = Math.max(Math.ceil(parts.reduce((sum, part) => sum + part.length, 0) / wordsInRow), 1);
    const words = new Uint32Array(wordsInRow * height);
    let start = 0;
    for (const part of parts) {
      words.set(part, start);
      start += part.length;
    }
    let texture = known?.texture;
    if (texture?.width !== width || texture.height !== height) {
      texture?.destroy();
      const usage = GPUTextureUsage.TEXTURE_BINDING | GPUTextureUsage.COPY_DST;
      const format = name === "transfers" ? "rg32uint" : "rgba32uint";
      texture = this.#gpu.device.createTexture({ size: [width, height], format, usage });
    }
    this.#gpu.device.queue.writeTexture({ texture }, words, { bytesPerRow: 4 * wordsInRow }, [width, height]);
    this.#tables.set(name, { texture, key });
    return texture.createView();
  }

  clear() {
    for (const buffer of this.#buffers.values()) buffer.destroy();
    for (const { texture } of this.#tables.values()) texture.destroy();
    this.#buffers.clear();
    this.#tables.clear();
  }
}

/** @type {(scene: Scene, hasNan: boolean, isPicking: boolean) => Record<string, number | boolean>} */
function listOverrides({ mode, layers, hasLabels, shapes, shading, state }, hasNan, isPicking) {
  const volumes = hasLabels ? layers.slice(0, -1) : layers;
  const nearest = volumes.reduce((bits, { isNearest }, n) => bits | (Number(isNearest) << n), 0);
  return {
    MODE: MODES.indexOf(mode.replace("lod", "dvr")),
    BY_LEVEL: mode === "lod",
    CHANNELS: layers[0].channels.length,
    RGB: state.image.is_rgb,
    NEAREST: nearest,
    OVERLAYS: volumes.length - 1,
    MIXED: volumes.length > 1 && !isProjection(mode),
    SHAPES: shapes.length > 0,
    LABELS: volumes.length,
    LABELLED: hasLabels,
    SHADING: shading && !isProjection(mode),
    ANY_NAN: hasNan,
    PICKING: isPicking,
    CONVERGED: false,
  };
}

/** @param {Scene} scene Returns premultiplied RGBA from 0 to 255. */
function getBackground({ state }) {
  const [red, green, blue, alpha] = state.settings.background;
  return [red, green, blue, 1].map((part) => Math.round(part * alpha * 255));
}

/** @type {(scene: Scene, view: Projection) => Vector} Parallel rays start near the volume, for precision. */
function moveEye({ mode, layers, state: { world } }, view) {
  if (view.growth || mode === "plane") return view.eye;
  const own = layers.flatMap(({ source: { to_world, levels } }) =>
    range(8).map((bits) =>
      transformPoint(
        to_world,
        levels[0].shape.map((size, n) => size * ((bits >> n) & 1)),
      ),
    ),
  );
  const nearest = Math.min(...[...world.corners, ...own].map((corner) => toView(view, corner)[2]));
  return add(view.eye, view.forward, Math.max(nearest - world.finest, 0));
}

/** @type {(scene: Scene, view: Projection, table: PageTable, shapes: Uint32Array[], jitter: number) => object} */
function describeFrame(scene, view, table, shapes, jitter) {
  const { world, settings } = scene.state;
  const unit = world.finest;
  const axes = [view.right, view.up, view.forward];
  /** @type {(vector: Vector) => Vector} The shaders' voxel vectors are (i, j, k), with a fourth word. */
  const toShader = (vector) => [...vector.toReversed(), 0];
  const starts = shapes.map((_, n) => shapes.slice(0, n).reduce((sum, words) => sum + words.length / 4, 0));
  return {
    background: multiply(getBackground(scene), 1 / 255),
    size: view.size,
    pixel: view.pixel / unit,
    pixel_growth: view.growth,
    jitter,
    page_mask: table.rows.length - 1,
    plane_count: scene.planes.length,
    fills_skipped: scene.fillsSkipped,
    shape_count: shapes.length,
    lights_shapes: scene.shading,
    outline: settings.label_outlines
      ? (view.pixel / unit) * (1 + Math.floor(Math.min(...view.size) / 400))
      : 0,
    visible: [-1e9, 1e9].flatMap((end) => [end, end, end, 0]),
    thresholds: scene.layers[0].channels.flatMap(({ threshold }) => [threshold, 0, 0, 0]),
    planes: scene.planes.flatMap((plane) => [
      ...axes.map((axis) => dot(axis, plane)),
      clamp((dot(view.eye, plane) + plane[3]) / unit, -1e15, 1e15),
    ]),
    shapes: scene.shapes.map((shape, n) => ({
      view_to_shape: axes.flatMap((axis) => [...multiply(axis, unit / shape.scale), 0]),
      eye: multiply(subtract(view.eye, shape.center), 1 / shape.scale),
      is_spheres: shape.is_points,
      nodes: starts[n],
      primitives: starts[n] + 4 * shape.leaves,
      leaves: shape.leaves,
      leaf_size: shape.leaf_size,
      color: shape.color ? multiply(parseHex(shape.color), 1 / 255) : [-1, -1, -1],
      opacity: shape.opacity,
    })),
    layers: scene.layers.map(({ source: { to_voxel, levels }, channels: [{ hidden, mirror }] }, n) => ({
      view_to_voxel: axes.flatMap((axis) => toShader(transformVector(to_voxel, multiply(axis, unit)))),
      eye: transformPoint(to_voxel, view.eye).toReversed(),
      base_level: table.baseLevels[n],
      shape: levels[0].shape.toReversed(),
      coarsest_level: levels.length - 1,
      hidden,
      mirror,
      levels: levels.map(({ scale, shift, counts }) => ({
        scale: toShader(scale),
        shift: toShader(shift),
        last_brick: toShader(counts.map((count) => count - 1)),
      })),
    })),
  };
}

/** @type {(words: Uint32Array, start: number, struct: Struct, values: object) => void} */
function packStruct(words, start, struct, values) {
  for (const [name, value] of Object.entries(values)) {
    const field = struct.fields[name];
    const target = field.is_float ? new Float32Array(words.buffer) : words;
    [value].flat().forEach((part, n) => {
      if (field.fields) packStruct(words, start + field.offset + n * field.size, field, part);
      else target[start + field.offset + n] = part;
    });
  }
}

/** @param {number[]} size The rows are shuffled, so that each batch predicts the next one's time. */
function listTiles(size) {
  const [across, down] = size.map((side) => Math.ceil(side / TILE));
  const rows = range(down).sort((a, b) => ((a * 0.618034 + 0.5) % 1) - ((b * 0.618034 + 0.5) % 1));
  return Uint32Array.from(
    { length: across * down },
    (_, n) => (rows[Math.floor(n / across)] << 16) | (n % across),
  );
}

/** @type {(words: Uint32Array, eye: Vector, step: Vector) => Hit | null} */
function readHit(words, eye, step) {
  const [, , primitive, layer, , labelLevel] = words;
  if (!layer) return null;
  const [, length, , , labelLength] = new Float32Array(words.buffer, 0, HEADER_WORDS);
  const shape = layer > MAX_LAYERS ? layer - 1 - MAX_LAYERS : null;
  const label = labelLevel ? add(eye, step, labelLength) : null;
  return { layer: shape === null ? layer - 1 : 0, point: add(eye, step, length), shape, primitive, label };
}
