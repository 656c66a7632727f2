// Finds the bricks that a scene needs, and builds the table in which the shaders look them up.
// The Python twins are render/refinement.py and render/page_table.py.

/** @import { Atlas } from "./atlas.js" */
/** @import { Scene } from "./scene.js" */
/** @import { Source, Vector } from "./types.js" */
import { BRICK, countVisible, findGainAndBias, mapCells } from "./bricks.js";
import { toView } from "./camera.js";
import { findVisibleEntries, toKey } from "./scene.js";
import { clamp, dot, multiply, range, transformPoint } from "./vectors.js";

export const PAGES_IN_ROW = 64;
const [IN_USE, LOADED, REFINED, HAS_NAN, ROUNDED] = [1, 2, 4, 8, 16];
const HASH_FACTORS = [1, 19349663, 83492791, 2654435761];
const MAX_CHILDREN = 2 ** 15;
const EPSILON = 1e-6; // A brick that only touches a parent is not its child.

/**
 * A brick of a layer that is in view, in all of its channels.
 * @typedef {object} Node
 * @property {number} layer
 * @property {number} level
 * @property {Vector} index
 * @property {string[]} names One for each channel.
 * @property {number} depth Of its nearest corner.
 * @property {number} coarseness The larger its parent's voxels look, the higher this is.
 * @property {boolean} isTooCoarse
 * @property {Node | null} parent
 * @property {Node[]} [children] They are found when they are first needed.
 */

/** @typedef {Map<Node, boolean>} Pages Whether each brick's children are listed too. */

/** @type {(source: Source, level: number, index: Vector) => Vector[]} Its ends, in level 0. */
function findBox({ levels }, level, index) {
  const { scale, shift, counts } = levels[level];
  // A coarse level may stop short of the volume's faces, so outer bricks extend to them.
  return [0, 1].map((end) =>
    index.map((at, n) => {
      const size = levels[0].shape[n];
      if (at + end >= counts[n]) return size;
      return at + end ? clamp(((at + end) * BRICK - shift[n]) / scale[n], 0, size) : 0;
    }),
  );
}

/** The bricks of a scene that are in view, down to the level that its pixels resolve. */
export class Tree {
  /** @type {Map<string, Node | null>} */
  #nodes = new Map();
  #planes;

  /** @param {Scene} scene */
  constructor(scene) {
    const { forward, eye } = scene.view;
    this.scene = scene;
    this.#planes = scene.mode === "plane" ? [[...multiply(forward, -1), dot(forward, eye)]] : scene.planes;
    this.roots = scene.layers.map(({ source }, layer) =>
      this.#project(layer, source.levels.length - 1, [0, 0, 0], null),
    );
  }

  /**
   * Yields the bricks of one layer, level by level from the coarsest.
   * @param {number} layer
   * @param {(node: Node) => boolean} mayRefine
   * @returns {Generator<Pages>}
   */
  *#walk(layer, mayRefine) {
    let nodes = [this.roots[layer]].filter((root) => root !== null);
    while (nodes.length) {
      const families = nodes.map((node) =>
        node.isTooCoarse && mayRefine(node) ? this.#listChildren(node) : [],
      );
      yield new Map(nodes.map((node, n) => [node, families[n].length > 0]));
      nodes = [...new Set(families.flat())];
    }
  }

  /** @type {(isLoaded: (node: Node) => boolean) => Pages} */
  listPages(isLoaded) {
    return new Map(
      this.roots.flatMap((_, layer) => [...this.#walk(layer, isLoaded)].flatMap((level) => [...level])),
    );
  }

  /**
   * A volume is deep if refining all bricks in view evenly would never reach level 0.
   * @param {number} slots
   */
  measureFit(slots) {
    let room = slots;
    for (const layer of this.roots.keys()) {
      for (const level of this.#walk(layer, () => true)) {
        room -= level.size * this.scene.layers[layer].channels.length;
        if (room < 0) return { fits: false, isDeep: [...level.keys()].every((node) => node.isTooCoarse) };
      }
    }
    return { fits: true, isDeep: false };
  }

  /** @param {Node} parent */
  #listChildren(parent) {
    if (parent.children) return parent.children;
    const { source } = this.scene.layers[parent.layer];
    const { scale, shift, counts } = source.levels[parent.level - 1];
    const [first, last] = findBox(source, parent.level, parent.index).map((ends, end) =>
      ends.map((at, n) =>
        clamp(Math.floor((at * scale[n] + shift[n]) / BRICK + (end ? -EPSILON : EPSILON)), 0, counts[n] - 1),
      ),
    );
    const [ks, js, is] = first.map((start, n) =>
      range(Math.max(last[n] - start, 0) + 1).map((step) => start + step),
    );
    const isTooMany = ks.length * js.length * is.length > MAX_CHILDREN;
    const indices = isTooMany ? [] : ks.flatMap((k) => js.flatMap((j) => is.map((i) => [k, j, i])));
    const children = indices.map((index) => this.#project(parent.layer, parent.level - 1, index, parent));
    parent.children = children.filter((child) => child !== null);
    return parent.children;
  }

  /** @type {(layer: number, level: number, index: Vector, parent: Node | null) => Node | null} */
  #project(layer, level, index, parent) {
    const key = `${level}/${index.join("/")}`;
    const known = this.#nodes.get(`${layer}/${key}`);
    if (known !== undefined) return known;
    const { view, layers, state } = this.scene;
    const { source, channels } = layers[layer];
    const box = findBox(source, level, index);
    const corners = range(8).map((bits) =>
      transformPoint(
        source.to_world,
        range(3).map((n) => box[(bits >> n) & 1][n]),
      ),
    );
    const seen = corners.map((corner) => toView(view, corner));
    const tolerance = 1e-3 * Math.min(...source.levels[0].spacing);
    /** @type {(axis: number, sign: number) => boolean} */
    const isBeside = (axis, sign) =>
      seen.every((at) => sign * at[axis] > ((view.pixel + at[2] * view.growth) * view.size[axis]) / 2);
    const isHidden =
      [0, 1].some((axis) => isBeside(axis, 1) || isBeside(axis, -1)) ||
      seen.every((at) => at[2] < -tolerance) ||
      this.#planes.some((plane) => corners.every((corner) => dot(corner, plane) + plane[3] < -tolerance));
    const depth = Math.min(...seen.map((at) => at[2]));
    const [pixels, parentPixels] = [level, level + 1].map((number) => {
      const { refinable, spacing } = source.levels[Math.min(number, source.levels.length - 1)];
      return refinable / (view.pixel + Math.max(depth, ...spacing) * view.growth);
    });
    const fixed = layer ? null : state.settings.level;
    const isTooCoarse = !isHidden && (fixed === null ? pixels > 1 : level > fixed);
    const coarseness = Math.round(Math.log2(Math.max(parentPixels, 1e-9)));
    const names = channels.map(({ volume }) => `${volume}/${key}`);
    // A lookup ends at the root, so that is always listed.
    const node =
      isHidden && parent ? null : { layer, level, index, names, depth, coarseness, isTooCoarse, parent };
    this.#nodes.set(`${layer}/${key}`, node);
    return node;
  }
}

/**
 * @typedef {object} PageTable
 * @property {Uint32Array<ArrayBuffer>} words For each row, a key and then an entry for each channel.
 * @property {(Node | undefined)[]} rows
 * @property {number[]} baseLevels For each layer, the level at which lookups start.
 * @property {boolean} hasNan
 */

/** @type {(scene: Scene, pages: Pages, atlas: Atlas) => PageTable} */
export function buildTable(scene, pages, atlas) {
  // The size is a power of two. The table is at most a quarter full, so few lookups collide.
  const size = Math.max(PAGES_IN_ROW, 2 ** Math.ceil(Math.log2(4 * pages.size)));
  const stride = 4 * (1 + scene.layers[0].channels.length);
  const words = new Uint32Array(size * stride);
  const floats = new Float32Array(words.buffer);
  /** @type {PageTable} */
  const table = { words, rows: Array(size), baseLevels: scene.layers.map(() => 0), hasNan: false };
  // A slice skips nothing, so it needs no cell maps.
  const mappers = scene.mode === "plane" ? [] : scene.layers.map((_, n) => makeCellMapper(scene, n, atlas));
  for (const [node, isRefined] of pages) {
    const key = [...node.index.toReversed(), node.level | (node.layer << 8)];
    let row = key.reduce((sum, part, n) => sum + Math.imul(part, HASH_FACTORS[n]), 0) & (size - 1);
    while (table.rows[row]) row = (row + 1) % size;
    table.rows[row] = node;
    words.set([...key, 0, IN_USE], row * stride);
    if (!isRefined) table.baseLevels[node.layer] = Math.max(table.baseLevels[node.layer], node.level);
    const residents = node.names.map((name) => atlas.residents.get(name));
    if (!residents.every((resident) => resident !== undefined)) continue;
    residents.forEach(({ slot, item, encoding }, n) => {
      const [x, y, z] = atlas.locate(slot);
      const own = (item.has_nan ? HAS_NAN : 0) | (encoding.centre === null ? 0 : ROUNDED);
      const flags = IN_USE | LOADED | (isRefined ? REFINED : 0) | own;
      words.set([x | (y << 8) | (z << 16), flags], row * stride + 4 * (1 + n));
      floats.set(
        findGainAndBias(encoding, scene.layers[node.layer].channels[n]),
        row * stride + 4 * (1 + n) + 2,
      );
      table.hasNan ||= Boolean(item.has_nan);
    });
    mappers[node.layer]?.(residents);
  }
  return table;
}

/**
 * Returns a function that updates a brick's cell map, which lies in the slot of its first channel.
 * @type {(scene: Scene, layer: number, atlas: Atlas) => (residents: import("./atlas.js").Resident[]) => void}
 */
function makeCellMapper(scene, layer, atlas) {
  const { channels } = scene.layers[layer];
  const counts = channels.map((channel) => countVisible(findVisibleEntries(scene, layer, channel)));
  const seeksMinimum = scene.mode === "minip" && layer === 0;
  // The entries at which visibility changes. Most changes of the opacity leave them alone.
  const edges = counts.map((own) =>
    range(own.length - 1).filter((n) => own[n + 1] - own[n] !== own[n] - (own[n - 1] ?? 0)),
  );
  const key = toKey([
    edges,
    seeksMinimum,
    channels.map(({ window, hidden, mirror }) => [window, hidden, mirror]),
  ]);
  return (residents) => {
    const inputs = [key, ...residents.map(({ encoding }) => encoding)];
    if (inputs.every((input, n) => input === residents[0].mappedFor[n])) return;
    const parts = residents.map(({ encoding }, n) => ({ encoding, channel: channels[n], counts: counts[n] }));
    atlas.write(1, residents[0].slot, mapCells(parts, seeksMinimum));
    residents[0].mappedFor = inputs;
  };
}
