// Unpacks a brick into what the atlas stores: half floats, and a map that lets rays skip empty
// space. viewer/packets.py packs it, and render/encode.py is the Python twin of the map.

/** @import { Channel } from "./scene.js" */
/** @import { Item } from "./types.js" */
import { ENTRIES } from "./colors.js";
import { clamp } from "./vectors.js";

export const BRICK = 64;
export const PADDED = BRICK + 2;
export const CELL = 4;
export const CELLS = BRICK / CELL;
const VOXELS = PADDED ** 3;
const EXACT_HALVES = 2048; // A half float represents every integer up to this.
const CODES_PER_UNIT = 32; // Other codes are divided by this, to stay within a half float's range.
// Half floats are finest near 0. This many window widths away, they are off by half a grey level.
const MAX_DRIFT = 4;
const MIN_CODES_IN_WINDOW = 128;
const ROUNDING = 0.25; // The GPU moves a sample out of its cell's range by fewer entries than this.

/**
 * A texel stands for `offset + texel * scale`.
 * @typedef {object} Encoding
 * @property {number} offset
 * @property {number} scale
 * @property {number | null} centre The code that became 0, unless all codes are exact.
 * @property {string | undefined} labelKey
 * @property {Float32Array} lows The least texel that a sample in each cell can blend.
 * @property {Float32Array} highs NaN where a cell has only NaN.
 */

/** @param {Item} item */
export async function inflate(item) {
  const stream = new Blob([item.data]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

/** @param {Item} item */
export async function unpackBrick(item) {
  const buffer = await inflate(item);
  const [bytes, codes] = [new Uint8Array(buffer), new Int32Array(VOXELS)];
  for (let plane = 0; plane < item.width; plane++) {
    for (let n = 0; n < VOXELS; n++) codes[n] |= bytes[plane * VOXELS + n] << (8 * plane);
  }
  const mask = 2 ** (8 * item.width) - 1;
  for (let n = 1; n < VOXELS; n++) codes[n] = (codes[n] + codes[n - 1]) & mask;
  return { codes, labels: new BigInt64Array(buffer.slice(item.width * VOXELS)) };
}

const [asFloat, asBits] = ((buffer) => [new Float32Array(buffer), new Uint32Array(buffer)])(
  new ArrayBuffer(4),
);

/** @param {number} value It must be 0, or in the range of normal half floats. */
function toHalf(value) {
  asFloat[0] = value;
  const [sign, magnitude] = [(asBits[0] >>> 16) & 0x8000, asBits[0] & 0x7fffffff];
  return value === 0 ? 0 : sign | ((magnitude + 0x1000 - (112 << 23)) >>> 13);
}

/** @type {(item: Item, channel: Channel) => number | null} */
function chooseCentre(item, { window: [low, high] }) {
  if (item.is_labels || (item.top <= EXACT_HALVES && !item.has_nan)) return null;
  return clamp(Math.round(((low + high) / 2 - item.offset) / (item.scale || 1)), 0, item.top);
}

/** @type {(item: Item, channel: Channel) => boolean} False if Python must round the values anew. */
export function suitsWindow({ is_labels, is_exact, clipped, scale }, { window: [low, high] }) {
  if (is_labels || is_exact) return true;
  return scale * MIN_CODES_IN_WINDOW <= high - low && (!clipped || (clipped[0] <= low && high <= clipped[1]));
}

/** @type {(encoding: Encoding, item: Item, channel: Channel) => boolean} */
export function suitsChannel({ centre, labelKey }, item, channel) {
  const drift = Math.abs((chooseCentre(item, channel) ?? 0) - (centre ?? 0)) * (item.scale ?? 0);
  return labelKey === channel.labels?.key && drift <= MAX_DRIFT * (channel.window[1] - channel.window[0]);
}

/** @type {(item: Item, channel: Channel) => Promise<[Uint16Array<ArrayBuffer>, Encoding]>} */
export async function encodeBrick(item, channel) {
  const { codes, labels } = await unpackBrick(item);
  if (item.is_labels) {
    const entries = Array.from(labels, (label) => channel.labels?.findEntry(String(label)) ?? 0);
    for (let n = 0; n < VOXELS; n++) codes[n] = entries[codes[n]];
  }
  const centre = chooseCentre(item, channel);
  const [zero, unit] = centre === null ? [0, 1] : [centre, CODES_PER_UNIT];
  const halves = Uint16Array.from({ length: centre === null ? EXACT_HALVES + 1 : item.top + 1 }, (_, code) =>
    toHalf((code - zero) / unit),
  );
  const texels = new Uint16Array(VOXELS);
  // The lowest bit marks NaN, in the codes and in the texels.
  const flag = Number(Boolean(item.has_nan));
  for (let n = 0; n < VOXELS; n++) texels[n] = (halves[codes[n]] & ~flag) | (codes[n] & flag);
  const [lows, highs] = reduceCells(codes).map((ends, side) =>
    Float32Array.from(ends, (code) => {
      const texel = (code - zero) / unit;
      return centre === null ? texel : texel + (Math.abs(texel) * (2 * side - 1)) / 256;
    }),
  );
  if (flag) {
    reduceCells(codes.map((code) => code & 1))[0].forEach((isAllNan, n) => {
      if (isAllNan) highs[n] = Number.NaN;
    });
  }
  const [offset, scale] = item.is_labels ? [0, 1] : [item.offset + zero * item.scale, item.scale * unit];
  return [texels, { offset, scale, centre, labelKey: channel.labels?.key, lows, highs }];
}

/** @param {Int32Array} codes Returns the least and greatest code in and around each cell. */
function reduceCells(codes) {
  let [lows, highs] = [codes, codes];
  // Each round reduces the fastest axis, and makes it the slowest.
  for (let round = 0; round < 3; round++) {
    const rows = lows.length / PADDED;
    const [newLows, newHighs] = [new Int32Array(rows * CELLS), new Int32Array(rows * CELLS)];
    for (let row = 0; row < rows; row++) {
      for (let cell = 0; cell < CELLS; cell++) {
        const start = row * PADDED + cell * CELL;
        let [low, high] = [lows[start], highs[start]];
        for (let n = start + 1; n < start + CELL + 2; n++) {
          low = Math.min(low, lows[n]);
          high = Math.max(high, highs[n]);
        }
        newLows[cell * rows + row] = low;
        newHighs[cell * rows + row] = high;
      }
    }
    [lows, highs] = [newLows, newHighs];
  }
  return [lows, highs];
}

/** @type {(encoding: Encoding, channel: Channel) => number[]} `texel * gain + bias` is windowed. */
export const findGainAndBias = ({ offset, scale }, { window: [low, high] }) => [
  scale / (high - low),
  (offset - low) / (high - low),
];

/** @param {(entry: number) => boolean} isVisible Returns how many entries before each are visible. */
export function countVisible(isVisible) {
  const counts = new Int32Array(ENTRIES + 1);
  for (let n = 0; n < ENTRIES; n++) counts[n + 1] = counts[n] + Number(isVisible(n));
  return counts;
}

/**
 * Returns two bytes for each cell: its distance to a visible cell, and a bound of its values.
 * @param {{encoding: Encoding, channel: Channel, counts: Int32Array}[]} channels
 * @param {boolean} seeksMinimum
 */
export function mapCells(channels, seeksMinimum) {
  const [distances, peaks] = [new Uint8Array(CELLS ** 3).fill(CELLS), new Float32Array(CELLS ** 3)];
  const last = ENTRIES - 1;
  for (const { encoding, channel, counts } of channels) {
    const [gain, bias] = findGainAndBias(encoding, channel);
    const [below, above] = channel.hidden;
    // The shaders let a rounded value miss the threshold by a little. `lows` and `highs` have the rest.
    const margin = ROUNDING / last + (encoding.centre === null ? 0 : (2 * gain) / CODES_PER_UNIT);
    for (let n = 0; n < distances.length; n++) {
      const low = encoding.lows[n] * gain + bias;
      const high = encoding.highs[n] * gain + bias;
      if (Number.isNaN(high)) continue;
      const first = Math.floor(clamp(low * last + 0.5 - ROUNDING, 0, last));
      const final = Math.floor(clamp(high * last + 0.5 + ROUNDING, 0, last));
      const isHidden = below < above && low > below + margin && high < above - margin;
      if (counts[final + 1] > counts[first] && !isHidden) distances[n] = 0;
      peaks[n] = Math.max(peaks[n], seeksMinimum ? 1 - low : high, channel.mirror - low);
    }
  }
  spreadDistances(distances);
  const cells = new Uint8Array(2 * distances.length);
  for (let n = 0; n < distances.length; n++) {
    cells[2 * n] = distances[n];
    cells[2 * n + 1] = Math.min(Math.ceil(peaks[n] * 255 + ROUNDING / 16), 255);
  }
  return cells;
}

/** @param {Uint8Array} distances From 0 in the visible cells to Chebyshev distances, axis by axis. */
function spreadDistances(distances) {
  for (const stride of [1, CELLS, CELLS ** 2]) {
    const before = distances.slice();
    for (let n = 0; n < distances.length; n++) {
      const at = Math.floor(n / stride) % CELLS;
      let best = before[n];
      for (let step = 1; step < best; step++) {
        if (at >= step) best = Math.min(best, Math.max(before[n - step * stride], step));
        if (at + step < CELLS) best = Math.min(best, Math.max(before[n + step * stride], step));
      }
      distances[n] = best;
    }
  }
}
