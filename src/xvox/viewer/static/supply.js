// Decides which bricks to load next, keeps those that have arrived, and uploads them.

/** @import { Atlas } from "./atlas.js" */
/** @import { Node, Tree } from "./pages.js" */
/** @import { Channel } from "./scene.js" */
/** @import { Item, ShapeLayer } from "./types.js" */
import { inflate, suitsChannel, suitsWindow } from "./bricks.js";
import { isProjection } from "./scene.js";

// Near bricks may turn out to hide the others, so load a few and then cast rays again.
const [SOLID_BATCH, PROJECTED_BATCH] = [48, 192];
const MAX_HELD_BYTES = 2 ** 28;

/** @typedef {{name: string, channel: Channel}} Need */

export class Supply {
  /** @type {Map<string, Item>} The items that have arrived, the oldest first. They stay compressed. */
  #held = new Map();
  #heldBytes = 0;
  /** @type {Map<string, Uint32Array>} The texels of each shape, by the name of its first part. */
  #shapes = new Map();
  /** @type {Map<string, string>} Why each item could not be read. */
  failures = new Map();
  /** @type {Need[]} The bricks to upload next, the most urgent first. */
  needs = [];
  /** @type {Need[]} The bricks of the next time, during playback. */
  prefetches = [];
  /** @type {string[]} */
  missingParts = [];
  isLimited = false;

  /** @param {boolean} isLive False in a saved page, which has all that it will ever get. */
  constructor(isLive) {
    this.isLive = isLive;
  }

  /** @param {Item[]} items */
  add(items) {
    for (const item of items) {
      this.#drop(item.name);
      this.#held.set(item.name, item);
      this.#heldBytes += item.bytes;
    }
    for (const name of this.#held.keys()) {
      if (!this.isLive || this.#heldBytes <= MAX_HELD_BYTES) break;
      if (!this.missingParts.length) this.#drop(name);
    }
  }

  /** @param {string} name */
  #drop(name) {
    this.#heldBytes -= this.#held.get(name)?.bytes ?? 0;
    this.#held.delete(name);
  }

  /** @type {(need: Need, atlas: Atlas | null) => Item | undefined} Returns it if it is here. */
  #find({ name, channel }, atlas) {
    const found = [this.#held.get(name), atlas?.residents.get(name)?.item];
    return found.find((item) => item && (!this.isLive || suitsWindow(item, channel)));
  }

  /** @param {Atlas | null} atlas Returns a name and a window for each item that Python must send. */
  listWanted(atlas) {
    const bricks = [...this.needs, ...this.prefetches].filter((need) => !this.#find(need, atlas));
    const parts = this.missingParts.filter((name) => !this.#held.has(name));
    const wanted = [
      ...bricks.map(({ name, channel }) => [name, ...channel.window]),
      ...parts.map((name) => [name, 0, 1]),
    ];
    return wanted.filter(([name]) => !this.failures.has(String(name)));
  }

  /** @type {(need: Need, atlas: Atlas) => boolean} */
  #isNeeded(need, atlas) {
    const [resident, item] = [atlas.residents.get(need.name), this.#find(need, atlas)];
    if (resident && item && suitsChannel(resident.encoding, resident.item, need.channel)) {
      return item !== resident.item && !suitsWindow(resident.item, need.channel);
    }
    return item !== undefined || (this.isLive && !this.failures.has(need.name));
  }

  /**
   * Chooses among the bricks that rays entered, the coarsest-looking first and then the nearest.
   * A picture never evicts a brick that it uses, so loading ends even if the atlas is too small.
   * @param {[Tree, Node[]][]} entered For each panel.
   * @param {Atlas} atlas
   * @param {number} picture
   */
  plan(entered, atlas, picture) {
    for (const node of entered.flatMap(([, nodes]) => nodes)) {
      for (let own = /** @type {Node | null} */ (node); own; own = own.parent) {
        for (const name of own.names) atlas.touch(name, picture);
      }
    }
    /** @type {Map<string, Need>} */
    const chosen = new Map();
    let room = atlas.countRoom(picture);
    this.isLimited = false;
    for (const [tree, nodes] of entered) {
      /** @type {(node: Node) => Need[]} */
      const listNeeds = ({ layer, names }) =>
        names
          .map((name, n) => ({ name, channel: tree.scene.layers[layer].channels[n] }))
          .filter((need) => !chosen.has(need.name) && this.#isNeeded(need, atlas));
      let missing = nodes.filter((node) => listNeeds(node).length);
      if (!missing.length) continue;
      const { fits, isDeep } = tree.measureFit(atlas.limit);
      // Once a deep volume fills half the atlas, the rest goes to the nearest bricks.
      const isNearestFirst = isDeep && 2 * room <= atlas.limit;
      /** @type {(node: Node) => number} */
      const rank = (node) => (node.parent ? (isNearestFirst ? 0 : node.coarseness) : 1e3);
      missing.sort((a, b) => rank(b) - rank(a) || a.depth - b.depth || a.level - b.level);
      if (!fits) missing = missing.filter((node) => rank(node) === rank(missing[0]));
      for (const node of missing.slice(
        0,
        isProjection(tree.scene.mode) && !isDeep ? PROJECTED_BATCH : SOLID_BATCH,
      )) {
        const needs = listNeeds(node);
        const cost = needs.filter(({ name }) => !atlas.residents.has(name)).length;
        this.isLimited ||= cost > room;
        if (cost > room) continue;
        room -= cost;
        for (const need of needs) chosen.set(need.name, need);
        if (isDeep && !isNearestFirst && node.parent && 2 * room <= atlas.limit) break;
      }
    }
    this.needs = [...chosen.values()];
  }

  /**
   * Uploads the needed bricks that are here, for about this long. Returns whether there were any.
   * @type {(atlas: Atlas, picture: number, milliseconds: number) => Promise<boolean>}
   */
  async upload(atlas, picture, milliseconds) {
    const [deadline, before] = [performance.now() + milliseconds, this.needs.length];
    for (const need of this.needs) {
      const item = this.#find(need, atlas);
      if (item) await atlas.upload(item, need.channel, picture);
      if (item || this.failures.has(need.name)) this.needs = this.needs.filter((other) => other !== need);
      if (performance.now() > deadline) break;
    }
    return this.needs.length < before;
  }

  /** @param {ShapeLayer[]} layers Unpacks those whose parts have all arrived. Returns whether any did. */
  async assembleShapes(layers) {
    const firsts = layers.map(({ parts }) => parts[0]);
    for (const name of this.#shapes.keys()) if (!firsts.includes(name)) this.#shapes.delete(name);
    const waiting = layers.filter(({ parts }) => !this.#shapes.has(parts[0]));
    const ready = waiting.filter(({ parts }) => parts.every((name) => this.#held.has(name)));
    for (const { parts } of ready) {
      const buffers = await Promise.all(parts.flatMap((name) => this.#held.get(name) ?? []).map(inflate));
      this.#shapes.set(parts[0], new Uint32Array(await new Blob(buffers).arrayBuffer()));
      for (const name of parts) this.#drop(name);
    }
    this.missingParts = waiting.filter((layer) => !ready.includes(layer)).flatMap(({ parts }) => parts);
    return ready.length > 0;
  }

  /** @param {ShapeLayer} layer */
  getTexels(layer) {
    return this.#shapes.get(layer.parts[0]);
  }
}
