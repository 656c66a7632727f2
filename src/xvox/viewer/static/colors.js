// Turns colour maps, opacity curves and palettes into the shaders' tables. The Python twins are in
// render/scene.py, scene/overlay_layer.py and scene/palette.py.

/** @import { Colors, Curve, OverlayLayer, Palette, Settings } from "./types.js" */
import { range } from "./vectors.js";

export const ENTRIES = 4096;
const HUES = 251;
const MAX_OPACITY = 1 - 1e-12;
const MAX_REMEMBERED = 64;

/**
 * A transfer function. `words` has two for each entry: packed RGBA, and the extinction.
 * @typedef {{key: string, words: Uint32Array, bytes: Uint8Array, floats: Float32Array}} Transfer
 */

/** @type {Map<string, Transfer>} */
const remembered = new Map();

/** @type {(hex: string) => number[]} */
export const parseHex = (hex) => (hex.match(/[\da-f]{2}/gi) ?? []).map((pair) => Number.parseInt(pair, 16));

/** @type {(rgb: number[]) => string} */
export const formatColor = (rgb) =>
  `#${rgb.map((part) => Math.round(part).toString(16).padStart(2, "0")).join("")}`;

/** @type {(from: string, to: string) => string} A colour map of two samples. */
export const makeRamp = (from, to) => from.slice(1) + to.slice(1);

/** @type {(curve: Curve, at: number) => number} */
function interpolate(curve, at) {
  const next = curve.findIndex(([value]) => value > at);
  if (next <= 0) return curve[next ? curve.length - 1 : 0][1];
  const [[left, from], [right, to]] = [curve[next - 1], curve[next]];
  return from + ((to - from) * (at - left)) / (right - left);
}

/** @type {(look: Colors, overlay?: OverlayLayer) => (windowed: number) => number[]} */
export function makeColorMap({ colors, gamma, window: [low, high] }, overlay) {
  const samples = parseHex(colors);
  const last = samples.length / 3 - 1;
  const isSigned = overlay?.may_be_signed && low < 0;
  return (windowed) => {
    const value = low + windowed * (high - low);
    const end = value < 0 ? low : high;
    let position = windowed ** gamma;
    if (overlay?.is_diverging) {
      // 0 keeps the neutral colour in any window, so that a colour always tells the sign.
      position = 0.5 + 0.5 * Math.sign(value) * (Math.abs(value) / Math.max(-low, high)) ** gamma;
    } else if (isSigned && high > 0) position = (end * (value / end) ** gamma - low) / (high - low);
    const before = Math.max(Math.min(Math.floor(position * last), last - 1), 0);
    const share = position * last - before;
    return range(3).map((n) => samples[3 * before + n] * (1 - share) + samples[3 * before + 3 + n] * share);
  };
}

/** @type {(key: string, scale: number, prepare: () => (entry: number) => number[]) => Transfer} */
function makeTransfer(key, scale, prepare) {
  const known = remembered.get(key);
  if (known) return known;
  const words = new Uint32Array(2 * ENTRIES);
  const [bytes, floats] = [new Uint8Array(words.buffer), new Float32Array(words.buffer)];
  const getRgba = prepare();
  for (let n = 0; n < ENTRIES; n++) {
    const [red, green, blue, alpha] = getRgba(n);
    bytes.set([red + 0.5, green + 0.5, blue + 0.5, 255], 8 * n);
    floats[2 * n + 1] = -Math.log2(1 - Math.min(alpha, MAX_OPACITY)) * scale + 0;
  }
  const transfer = { key, words, bytes, floats };
  if (remembered.size >= MAX_REMEMBERED) remembered.clear();
  remembered.set(key, transfer);
  return transfer;
}

export const makeInvisible = () => makeTransfer("invisible", 1, () => () => [0, 0, 0, 0]);

/**
 * @param {Colors} look
 * @param {Curve} curve
 * @param {number} [scale] Multiplies the length of a path.
 * @param {OverlayLayer} [overlay]
 */
export function makeLookTransfer(look, curve, scale = 1, overlay = undefined) {
  const about = overlay && [overlay.opacity, overlay.is_diverging, overlay.may_be_signed, look.window];
  return makeTransfer(JSON.stringify([look.colors, look.gamma, curve, scale, about]), scale, () => {
    const getColor = makeColorMap(look, overlay);
    const fade = overlay?.opacity ?? 1;
    return (n) => [...getColor(n / (ENTRIES - 1)), fade * interpolate(curve, n / (ENTRIES - 1))];
  });
}

/** A palette with the user's colours and choice of labels. */
export class LabelColors {
  /**
   * @param {Palette} palette
   * @param {Settings} [settings]
   */
  constructor(palette, settings) {
    const given = settings?.label_colors ?? {};
    this.palette = palette;
    this.given = given;
    this.shown = settings?.show_labels ? new Set(settings.show_labels) : null;
    const stated = new Set([...palette.stated, ...Object.keys(given)]);
    this.stated = new Map([...stated].map((label, n) => [label, 1 + HUES + n]));
    /** Bricks that were uploaded with another key have other entries. */
    this.key = JSON.stringify([settings?.show_labels, [...stated].slice(palette.stated.length)]);
  }

  /** @param {string} label */
  findEntry(label) {
    if (label === "0" || (this.shown && !this.shown.has(label))) return 0;
    return this.#findOwnEntry(label);
  }

  /** @param {string} label */
  #findOwnEntry(label) {
    return this.stated.get(label) ?? 1 + ((Number(BigInt(label) % BigInt(HUES)) + HUES) % HUES);
  }

  /** @param {string} label */
  findColor(label) {
    const start = 8 * this.#findOwnEntry(label);
    return this.given[label]?.slice(0, 7) ?? `#${this.palette.colors.slice(start, start + 6)}`;
  }

  /**
   * @param {number} alpha
   * @param {number} scale
   */
  makeTransfer(alpha, scale) {
    return makeTransfer(
      JSON.stringify([this.palette.colors, this.given, this.key, alpha, scale]),
      scale,
      () => {
        const rgba = parseHex(this.palette.colors);
        for (const [label, color] of Object.entries(this.given)) {
          [...parseHex(color), 255].slice(0, 4).forEach((part, n) => {
            rgba[4 * this.#findOwnEntry(label) + n] = part;
          });
        }
        return (n) =>
          4 * n < rgba.length
            ? [...rgba.slice(4 * n, 4 * n + 3), (alpha * rgba[4 * n + 3]) / 255]
            : [0, 0, 0, 0];
      },
    );
  }
}

/** @type {(overlay: OverlayLayer, window: number[]) => number[]} The values between are not drawn. */
export function findHidden({ threshold, may_be_signed }, [low, high]) {
  if (threshold && !(may_be_signed && low < 0)) return [-1e30, threshold];
  return [-threshold, threshold && high <= 0 ? 1e30 : threshold];
}
