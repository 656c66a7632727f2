// Works out what one panel shows, in the terms of the shaders. The Python twin is
// `PanelLayout._build_scene`, with render/scene.py.

/** @import { Projection } from "./camera.js" */
/** @import { Transfer } from "./colors.js" */
/** @import { Panel } from "./layout.js" */
/** @import { ImageChannel, OverlayLayer, ShapeLayer, Source, State, Vector } from "./types.js" */
import { ENTRIES, findHidden, LabelColors, makeInvisible, makeLookTransfer } from "./colors.js";
import { listPlanes } from "./layout.js";
import { range, transformPoint } from "./vectors.js";

export const NO_MIRROR = -1e9;
const PALETTE_WINDOW = [0, ENTRIES - 1];
const THRESHOLD_TOLERANCE = 5e-5;

/**
 * One volume. `threshold`, `hidden` and `mirror` are windowed values.
 * @typedef {object} Channel
 * @property {string} volume The start of its bricks' names.
 * @property {string} title
 * @property {number[]} window
 * @property {Transfer} transfer
 * @property {number} threshold
 * @property {number[]} hidden
 * @property {number} mirror
 * @property {LabelColors} [labels]
 */

/** @typedef {{source: Source, channels: Channel[], isNearest: boolean}} Layer */

/**
 * @typedef {object} Scene
 * @property {string} mode
 * @property {Projection} view
 * @property {Layer[]} layers The image, the overlays, and then the labels.
 * @property {boolean} hasLabels
 * @property {ShapeLayer[]} shapes
 * @property {Vector[]} planes
 * @property {boolean} shading
 * @property {boolean} fillsSkipped
 * @property {State} state
 */

/** @type {(mode: string) => boolean} */
export const isProjection = (mode) => ["mip", "minip", "mean", "plane"].includes(mode);

/** @type {(state: State) => ImageChannel[]} */
export const listShownChannels = ({ image, settings }) =>
  image.channels.filter(
    ({ number, looks, palette }) => settings.channels.includes(number) && (looks || palette),
  );

/** @type {(state: State) => string} The mode of the 3-D panel, or of the slices without one. */
export function getMainMode({ settings: { mode }, image }) {
  if (mode === "slices") return "plane";
  return mode === "dvr" && image.projects_dvr ? "mip" : mode;
}

/** @type {(state: State, panel: Panel, time?: number) => Scene | null} Null if Python must first describe it. */
export function buildScene(state, panel, time = state.settings.time) {
  const { settings, image, labels, world } = state;
  const isSlice = panel.slice !== null;
  const asked = isSlice ? "plane" : getMainMode(state);
  const shown = listShownChannels(state);
  /** @type {(sources: Source[]) => Source} */
  const choose = (sources) => sources[panel.slice ?? 0] ?? sources[0];
  /** @type {(source: Source) => boolean} A computed array has a source for each slice's plane. */
  const isElsewhere = ({ is_plane, to_voxel }) =>
    is_plane && !(isSlice && Math.abs(transformPoint(to_voxel, panel.view.eye)[0] - 0.5) < 1e-3);
  const volumes = [image, ...state.overlays, ...(labels ? [labels] : [])];
  if (!shown.length || volumes.some(({ sources }) => isElsewhere(choose(sources)))) return null;
  // Labels have no maximum, mean or isosurface, so those modes show the nearest, opaque.
  const mode = shown[0].palette && !["plane", "lod"].includes(asked) ? "dvr" : asked;
  const [source, own] = [choose(image.sources), time % image.time_count];
  const channels = shown.map((channel) => makeImageChannel(state, channel, `${source.name}/${own}`, asked));
  const layers = [{ source, channels, isNearest: image.is_labels }];
  state.overlays.forEach((overlay, n) => {
    const found = state.times.overlays[n][time];
    if (found === null || !overlay.visible) return;
    const its = choose(overlay.sources);
    const channel = makeOverlayChannel(overlay, `${its.name}/${found}/0`, mode, world.finest);
    const isNearest = overlay.is_nearest || (isSlice && overlay.threshold > 0);
    layers.push({ source: its, channels: [channel], isNearest });
  });
  if (labels) {
    const [its, colors] = [choose(labels.sources), new LabelColors(labels.palette, settings)];
    const alpha = isSlice && settings.label_outlines ? 1 : settings.label_opacity;
    const transfer = colors.makeTransfer(alpha, isSlice ? 1 : world.finest / labels.finest);
    const channel = makeChannel(`${its.name}/${own % labels.time_count}/0`, "", PALETTE_WINDOW, transfer);
    layers.push({ source: its, channels: [{ ...channel, labels: colors }], isNearest: true });
  }
  return {
    mode,
    view: panel.view,
    layers,
    hasLabels: labels !== null,
    shapes: isSlice ? [] : state.shapes.filter(({ visible, opacity }) => visible && opacity),
    planes: isSlice ? [] : listPlanes(settings.clip),
    shading: settings.shading && !(shown[0].palette && isProjection(asked)),
    fillsSkipped: ["mip", "minip"].includes(mode) && source.is_integer,
    state,
  };
}

/** @type {(volume: string, title: string, window: number[], transfer: Transfer) => Channel} */
function makeChannel(volume, title, window, transfer) {
  return { volume, title, window, transfer, threshold: 0.5, hidden: [0, 0], mirror: NO_MIRROR };
}

/** @type {(state: State, channel: ImageChannel, prefix: string, mode: string) => Channel} */
function makeImageChannel({ settings, labels }, { number, name, looks, palette, alpha }, prefix, mode) {
  let channel = makeChannel(`${prefix}/${number}`, name || "value", PALETTE_WINDOW, makeInvisible());
  if (palette) {
    const colors = new LabelColors(palette, labels ? undefined : settings);
    const opacity = ["dvr", "lod"].includes(mode) ? (alpha ?? settings.label_opacity) : 1;
    channel = { ...channel, labels: colors, transfer: colors.makeTransfer(opacity, 1) };
  } else if (looks) {
    const look = isProjection(mode) ? looks.flat : looks.solid;
    const threshold = (look.threshold - look.window[0]) / (look.window[1] - look.window[0]);
    channel = { ...channel, window: look.window, threshold, transfer: makeLookTransfer(look, look.opacity) };
  }
  return settings.show_image ? channel : { ...channel, transfer: makeInvisible(), threshold: 1e9 };
}

/** @type {(overlay: OverlayLayer, volume: string, mode: string, finest: number) => Channel} */
function makeOverlayChannel(overlay, volume, mode, finest) {
  const { look, name, palette } = overlay;
  const curve = overlay.alphas[isProjection(mode) ? 0 : 1];
  const scale = isProjection(mode) ? 1 : finest / overlay.finest;
  const labels = palette && new LabelColors(palette);
  const window = look?.window ?? PALETTE_WINDOW;
  const transfer = look
    ? makeLookTransfer(look, curve, scale, overlay)
    : (labels?.makeTransfer(curve[0][1] * overlay.opacity, scale) ?? makeInvisible());
  const [low, high, zero] = [...findHidden(overlay, window), 0].map(
    (at) => (at - window[0]) / (window[1] - window[0]),
  );
  return {
    ...makeChannel(volume, name, window, transfer),
    hidden: [Math.max(low + THRESHOLD_TOLERANCE, -1e30), Math.min(high - THRESHOLD_TOLERANCE, 1e30)],
    mirror: overlay.may_be_signed && window[0] < 0 ? 2 * zero : NO_MIRROR,
    labels,
  };
}

/** @type {(scene: Scene, layer: number, channel: Channel) => (entry: number) => boolean} */
export function findVisibleEntries(scene, layer, { transfer, threshold }) {
  const { mode } = scene;
  const isLabels = scene.hasLabels && layer === scene.layers.length - 1;
  if (layer === 0 && mode === "iso")
    return (n) => n >= Math.min(Math.trunc(threshold * (ENTRIES - 1)), ENTRIES - 1);
  if (isLabels || !isProjection(mode)) return (n) => transfer.floats[2 * n + 1] > 0;
  const end = mode === "mip" ? 0 : ENTRIES - 1;
  // Where a ray skips everything, it gets the background, unless the voxels are integers.
  const floor = range(3).map((part) =>
    scene.layers[0].channels.reduce((sum, each) => sum + each.transfer.bytes[8 * end + part] / 255, 0),
  );
  const { background } = scene.state.settings;
  const isLikeBackground = [...floor, 1].every(
    (part, n) => Math.abs(Math.min(part, 1) - background[n]) < 1e-3,
  );
  const skipsEnd = layer === 0 && mode !== "mean" && (scene.fillsSkipped || isLikeBackground);
  return (n) => !(skipsEnd && n === end);
}

/** @type {(value: unknown) => string} Python's copy of a number may differ in the last digits. */
export const toKey = (value) =>
  JSON.stringify(value, (_, part) => (typeof part === "number" ? Number(part.toPrecision(12)) : part));

/** @type {(scene: Scene) => string} This changes with everything that the rays see, but the camera. */
export function describeContent({ mode, layers, shapes, planes, shading, state: { settings } }) {
  const looks = layers.map(({ channels, isNearest }) =>
    channels.map((each) => ({ ...each, transfer: each.transfer.key, labels: each.labels?.key, isNearest })),
  );
  return toKey([
    mode,
    looks,
    shapes,
    planes,
    shading,
    settings.level,
    settings.background,
    settings.label_outlines,
  ]);
}
