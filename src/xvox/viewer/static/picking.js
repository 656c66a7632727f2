// Reads the values at a picked point from the bricks in the browser, and puts a pick into words.
// The Python twin is scene/picking.py.

/** @import { Atlas } from "./atlas.js" */
/** @import { Hit } from "./marcher.js" */
/** @import { Channel, Scene } from "./scene.js" */
/** @import { Item, Pick, Source, State, Vector } from "./types.js" */
import { BRICK, PADDED, unpackBrick } from "./bricks.js";
import { ENTRIES } from "./colors.js";
import { AXES } from "./layout.js";
import { isProjection } from "./scene.js";
import { add, clamp, dot, norm, transformPoint, transformVector } from "./vectors.js";

// An interpolated sample may lie in the empty voxel before the one that gave it its value.
const RAY_STEPS = [0, 0.25, -0.25, 0.5, -0.5, 0.75, -0.75, 1, -1, 1.5, -1.5];
const MAX_UNPACKED = 24;

/** @typedef {{centre: Vector, text: string, value: number, scale: Vector}} Voxel */

/** @type {Map<Item, ReturnType<typeof unpackBrick>>} */
const unpacked = new Map();

/**
 * Reads the finest loaded level. A point up to `margin` voxels outside gets the nearest voxel.
 * @type {(atlas: Atlas, source: Source, channel: Channel, point: Vector, margin?: number) => Promise<Voxel | null>}
 */
async function readVoxel(atlas, source, channel, point, margin = 0) {
  const inFinest = transformPoint(source.to_voxel, point);
  if (inFinest.some((at, n) => at < -margin || at >= source.levels[0].shape[n] + margin)) return null;
  for (const [level, { scale, shift, shape }] of source.levels.entries()) {
    const index = inFinest.map((at, n) => clamp(Math.floor(at * scale[n] + shift[n]), 0, shape[n] - 1));
    const name = [channel.volume, level, ...index.map((at) => Math.floor(at / BRICK))].join("/");
    const item = atlas.residents.get(name)?.item;
    if (!item) continue;
    if (unpacked.size >= MAX_UNPACKED) unpacked.clear();
    const brick = unpacked.get(item) ?? unpackBrick(item);
    unpacked.set(item, brick);
    const { codes, labels } = await brick;
    const code = codes[index.reduce((sum, at) => sum * PADDED + (at % BRICK) + 1, 0)];
    const centre = transformPoint(
      source.to_world,
      index.map((at, n) => (at + 0.5 - shift[n]) / scale[n]),
    );
    if (item.is_labels) {
      const text = String(labels[code]);
      return { centre, scale, text, value: channel.labels?.findEntry(text) ?? 0 };
    }
    const value = item.has_nan && code & 1 ? Number.NaN : item.offset + code * item.scale;
    return { centre, scale, value, text: formatValue(value, item) };
  }
  return null;
}

/** @type {(value: number, item: Item) => string} It shows only the digits that 16 bits keep. */
function formatValue(value, { is_exact, scale, clipped }) {
  if (Number.isNaN(value)) return "nan";
  if (is_exact) return String(value);
  const grain = 10 ** Math.ceil(Math.log10(4 * scale));
  const text = String(Number((scale ? Math.round(value / grain) * grain : value).toPrecision(6)));
  if (clipped && value <= clipped[0] + 2 * scale) return `≤ ${text}`;
  return clipped && value >= clipped[1] - 2 * scale ? `≥ ${text}` : `≈ ${text}`;
}

/** @type {(mode: string, channel: Channel, voxel: Voxel | null) => number} How strongly it shows. */
function score(mode, { window: [low, high], hidden, threshold, transfer, mirror, labels }, voxel) {
  const windowed = ((voxel?.value ?? Number.NaN) - low) / (high - low);
  if (Number.isNaN(windowed) || (hidden[0] < windowed && windowed < hidden[1])) return -Infinity;
  if (mode === "iso") return Number(windowed >= threshold);
  if (labels || !isProjection(mode))
    return Number(transfer.floats[2 * Math.round(clamp(windowed, 0, 1) * (ENTRIES - 1)) + 1] > 0);
  return mode === "minip" ? -windowed : Math.max(windowed, mirror - windowed);
}

/** @type {(atlas: Atlas, scene: Scene, hit: Hit, direction: Vector) => Promise<Vector>} */
async function findMostVisible(atlas, scene, hit, direction) {
  const { source, channels } = scene.layers[hit.layer];
  const mode = hit.layer ? (isProjection(scene.mode) ? "mip" : "dvr") : scene.mode;
  const scale = (await readVoxel(atlas, source, channels[0], hit.point, 2))?.scale ?? [1, 1, 1];
  const density = norm(transformVector(source.to_voxel, direction).map((part, n) => part * scale[n]));
  let best = { point: hit.point, score: -Infinity };
  for (const point of RAY_STEPS.map((step) => add(hit.point, direction, step / density))) {
    if (scene.planes.some((plane) => dot(point, plane) + plane[3] < 0)) continue;
    for (const channel of channels) {
      const own = score(mode, channel, await readVoxel(atlas, source, channel, point));
      if (own > best.score) best = { point, score: own };
    }
  }
  return best.point;
}

/**
 * `direction` is the ray's in 3-D, and null in a slice or on a shape, where the hit is exact.
 * @type {(atlas: Atlas, scene: Scene, hit: Hit, direction: Vector | null) => Promise<Pick | null>}
 */
export async function readPick(atlas, scene, hit, direction) {
  const [image, ...others] = scene.layers;
  const labels = scene.hasLabels ? others.pop() : undefined;
  const isVolume = hit.layer <= others.length;
  const point = direction && isVolume ? await findMostVisible(atlas, scene, hit, direction) : hit.point;
  const picked = scene.layers[hit.layer];
  const voxel = await readVoxel(atlas, picked.source, picked.channels[0], point, direction ? 2 : 0);
  const position = hit.shape === null ? (voxel?.centre ?? point) : point;
  /** @type {(layers: Scene["layers"], at: Vector) => Promise<[Channel, Voxel][]>} */
  const readAll = async (layers, at) => {
    const reads = layers.flatMap(({ source, channels }) =>
      channels.map(async (channel) => ({ channel, found: await readVoxel(atlas, source, channel, at) })),
    );
    return (await Promise.all(reads)).flatMap(({ channel, found }) => (found ? [[channel, found]] : []));
  };
  const [values, overlays] = [await readAll([image], position), await readAll(others, point)];
  const onTop =
    labels &&
    (await readVoxel(atlas, labels.source, labels.channels[0], hit.label ?? point, hit.label ? 2 : 0));
  if (hit.shape === null && !values.length && !overlays.length && !onTop) return null;
  /** @type {[Channel, Voxel][]} */
  const labelled = labels
    ? onTop
      ? [[labels.channels[0], onTop]]
      : []
    : [...overlays.toReversed(), ...values];
  const [owner, label] = labelled.find(([channel, { value }]) => channel.labels && value) ?? [];
  return {
    position,
    value: values.map(([{ title }, { text }]) => [title, text]),
    overlays: overlays.map(([{ title }, { text }]) => [title, text]),
    label: label?.text ?? "",
    label_name: (label && owner?.labels?.palette.names[label.text]) ?? null,
    layer: null,
    point: null,
    point_name: null,
  };
}

/** @type {(state: State, pick: Pick) => string} */
export function describePick({ world, image, labels, overlays, shapes }, pick) {
  const digits = clamp(1 - Math.floor(Math.log10(world.finest)), 0, 20);
  const place = AXES.map(
    (axis, n) => `${axis} ${(Number(pick.position[n].toFixed(digits)) + 0).toFixed(digits)}`,
  );
  const parts = [`${place.join("  ")} ${world.units}`.trim()];
  if (pick.point !== null) parts.unshift(pick.point_name ?? `${pick.layer}: point ${pick.point}`);
  else if (shapes.some(({ name }) => name === pick.layer)) parts.unshift(pick.layer ?? "");
  const isLabelTheValue =
    image.is_labels && !labels && pick.value.length === 1 && pick.value[0][1] === pick.label;
  if (!isLabelTheValue) parts.push(...pick.value.map((pair) => pair.join(" ")));
  for (const [name, value] of pick.overlays) {
    const palette = overlays.find((overlay) => overlay.name === name)?.palette;
    parts.push(`${name} ${value} ${palette?.names[value] ?? ""}`.trim());
  }
  if (pick.label && (labels || isLabelTheValue))
    parts.push(`label ${pick.label} ${pick.label_name ?? ""}`.trim());
  return parts.join("  ·  ");
}
