// The GPU atlas: 3-D textures that are cut into slots, each of which stores one brick.

/** @import { Encoding } from "./bricks.js" */
/** @import { Channel } from "./scene.js" */
/** @import { Item } from "./types.js" */
import { CELLS, encodeBrick, PADDED } from "./bricks.js";

const SLOT_BYTES = 2 * PADDED ** 3 + 2 * CELLS ** 3;

/**
 * @typedef {object} Resident
 * @property {number} slot
 * @property {Item} item
 * @property {Encoding} encoding
 * @property {number} usedIn The number of the latest picture whose rays entered it.
 * @property {unknown[]} mappedFor The inputs of its cell map.
 */

export class Atlas {
  /** @type {Map<string, Resident>} From the least to the most recently used. */
  residents = new Map();
  /** @type {GPUTexture[]} The voxels, and the cell maps. */
  textures = [];
  #depth = 0;
  #side;
  #deepest;

  /**
   * @param {GPUDevice} device
   * @param {number} memory The limit in bytes. The atlas grows towards it as bricks arrive.
   */
  constructor(device, memory) {
    const longest = Math.min(Math.floor(device.limits.maxTextureDimension3D / PADDED), 31);
    this.device = device;
    this.memory = memory;
    this.limit = Math.min(Math.floor(memory / SLOT_BYTES), longest ** 3);
    this.#side = Math.ceil(Math.sqrt(this.limit / longest));
    this.#deepest = Math.ceil(this.limit / this.#side ** 2);
  }

  /** @param {number} slot Returns its position (x, y, z), counted in slots. */
  locate(slot) {
    return [
      slot % this.#side,
      Math.floor(slot / this.#side) % this.#side,
      Math.floor(slot / this.#side ** 2),
    ];
  }

  /**
   * @param {string} name
   * @param {number} picture
   */
  touch(name, picture) {
    const resident = this.residents.get(name);
    if (!resident || resident.usedIn === picture) return;
    resident.usedIn = picture;
    this.residents.delete(name);
    this.residents.set(name, resident);
  }

  /** @param {number} picture Returns how many slots this picture does not use. */
  countRoom(picture) {
    return this.limit - [...this.residents.values()].filter(({ usedIn }) => usedIn === picture).length;
  }

  /**
   * If the atlas is full, this evicts the least recently used brick.
   * @param {Item} item
   * @param {Channel} channel
   * @param {number} picture
   */
  async upload(item, channel, picture) {
    const [texels, encoding] = await encodeBrick(item, channel);
    const [oldest] = this.residents.values();
    const replaced = this.residents.get(item.name) ?? (this.residents.size < this.limit ? undefined : oldest);
    const slot = replaced?.slot ?? this.residents.size;
    if (slot >= this.#depth * this.#side ** 2) this.#grow();
    if (replaced) this.residents.delete(replaced.item.name);
    this.residents.set(item.name, { slot, item, encoding, usedIn: picture, mappedFor: [] });
    this.write(0, slot, texels);
  }

  /**
   * @param {number} number The texture's position in `textures`.
   * @param {number} slot
   * @param {ArrayBufferView<ArrayBuffer>} cube
   */
  write(number, slot, cube) {
    const edge = number ? CELLS : PADDED;
    const place = { texture: this.textures[number], origin: this.locate(slot).map((n) => n * edge) };
    this.device.queue.writeTexture(place, cube, { bytesPerRow: 2 * edge, rowsPerImage: edge }, [
      edge,
      edge,
      edge,
    ]);
  }

  #grow() {
    const old = this.textures;
    const usage = GPUTextureUsage.TEXTURE_BINDING | GPUTextureUsage.COPY_SRC | GPUTextureUsage.COPY_DST;
    this.#depth = Math.min(Math.max(2 * this.#depth, 1), this.#deepest);
    this.textures = [PADDED, CELLS].map((edge, n) => {
      const size = [this.#side, this.#side, this.#depth].map((count) => count * edge);
      return this.device.createTexture({ size, dimension: "3d", format: n ? "rg8uint" : "r16float", usage });
    });
    const encoder = this.device.createCommandEncoder();
    old.forEach((texture, n) => {
      const size = [texture.width, texture.height, texture.depthOrArrayLayers];
      encoder.copyTextureToTexture({ texture }, { texture: this.textures[n] }, size);
    });
    this.device.queue.submit([encoder.finish()]);
    for (const texture of old) texture.destroy();
  }

  /** Free the textures. The next upload makes new ones. */
  clear() {
    for (const texture of this.textures) texture.destroy();
    [this.textures, this.#depth] = [[], 0];
    this.residents.clear();
  }
}
