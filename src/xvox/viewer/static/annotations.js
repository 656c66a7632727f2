// Letters, scale bars, cross hairs, notes and the legend, which must follow the camera and the
// window without Python. The Python twins are scene/annotations.py and scene/legend.py.

/** @import { Panel } from "./layout.js" */
/** @import { Report, Shape, State, World } from "./types.js" */
import { toView } from "./camera.js";
import { findHidden, formatColor, LabelColors, makeColorMap, parseHex } from "./colors.js";
import { layOut } from "./layout.js";
import { getMainMode, isProjection, listShownChannels } from "./scene.js";
import { add, clamp, dot, norm, range } from "./vectors.js";

const CROSS_COLOR = "#4fc3f7";
const MIN_SIDEWAYS = 0.35; // A side that is closer to the line of sight than this gets no letter.
const RAMP_STEPS = 256;

/** @type {(state: State, report: Report, shrinkage?: number) => Shape[]} */
export function listAnnotations(state, report, shrinkage = 1) {
  const { settings, world } = state;
  const legend = listLegend(state);
  if (!settings.annotations) return legend;
  const panels = layOut(state);
  const shortest = Math.min(...panels.flatMap(({ box }) => box.slice(2))) * shrinkage;
  const letterSize = Math.max(9, Math.round(shortest ** 0.5 * 0.9)) / shrinkage;
  const noteSize = Math.round(Math.max(8 / shrinkage, letterSize * 0.62));
  const shapes = panels.flatMap((panel, n) => [
    ...(panel.slice !== null && panels.length > 1 ? listCrossHairs(panel, state) : []),
    ...(n === 0 || panel.slice === null ? listScaleBar(panel, world, Math.round(letterSize * 0.8)) : []),
  ]);
  listNotes(state, report).forEach(([text, color], row) => {
    shapes.push({
      text,
      color,
      at: [noteSize / 2, noteSize * (1 + 1.25 * row)],
      anchor: "l",
      size: noteSize,
    });
  });
  for (const panel of panels) shapes.push(...placeLetters(panel, world, letterSize, shapes));
  return [...shapes.map((shape) => ({ ...shape, halo: world.ink.halo })), ...legend];
}

/** @type {(state: State, report: Report) => string[][]} */
function listNotes(state, { errors, is_preview, levels }) {
  const { settings, world, image } = state;
  const notes = [...state.times.notes[settings.time]];
  if (is_preview) notes.unshift([world.preview_note, world.ink.text]);
  if (errors.length) notes.unshift([`${errors.length} bricks failed to load`, world.ink.alarm]);
  if (image.channel_count > 1 && !image.is_rgb) {
    const shown = listShownChannels(state);
    notes.push(
      ...shown.map((channel) => [channel.name.slice(0, 80), makeLegible(findChannelColor(channel), world)]),
    );
    if (shown.length < image.channel_count)
      notes.push([`${shown.length} of ${image.channel_count} channels`, world.ink.text]);
  }
  if (settings.mode === "lod")
    notes.push(...levels.map((level) => [`level ${level}`, world.level_colors[level % 7]]));
  return notes;
}

/** @type {(colors: string) => string} */
export function findBrightest(colors) {
  const samples = (colors.match(/.{6}/g) ?? []).map(parseHex);
  return formatColor(
    samples.reduce((best, rgb) => (dot(rgb, [1, 1, 1]) > dot(best, [1, 1, 1]) ? rgb : best)),
  );
}

/** @param {State["image"]["channels"][number]} channel */
export const findChannelColor = ({ looks, color }) =>
  looks ? findBrightest(looks.flat.colors) : color.toLowerCase();

/** @type {(color: string, world: World) => string} */
function makeLegible(color, { ink }) {
  const rgb = parseHex(color);
  if (ink.halo === "#ffffff") return formatColor(rgb.map((part) => part >> 1));
  return dot(rgb, [0.3, 0.6, 0.1]) < 100
    ? formatColor(rgb.map((part) => 85 + Math.floor((2 * part) / 3)))
    : color;
}

/** @type {(panel: Panel, state: State) => Shape[]} */
function listCrossHairs({ view, box }, { settings }) {
  const [right, up] = toView(view, settings.position);
  const [corner, size] = [box.slice(0, 2), box.slice(2)];
  const at = [size[0] / 2 + right / view.pixel, size[1] / 2 - up / view.pixel];
  const arms = [
    [1, 0],
    [0, 1],
    [-1, 0],
    [0, -1],
  ];
  return arms.flatMap((arm) => {
    const [start, end] = [0.02, 0.07].map((share) => add(at, arm, share * Math.min(...size)));
    if (!end.every((part, n) => part > 0 && part < size[n])) return [];
    return { line: [...add(corner, start), ...add(corner, end)], width: 1, color: CROSS_COLOR };
  });
}

/** @type {(panel: Panel, world: World, size: number) => Shape[]} */
function listScaleBar({ box: [left, top, width, height], pixel, view }, { bar_units, ink }, size) {
  const limit = ((pixel * width) / 4) * (1 + 1e-9);
  const power = 10 ** Math.floor(Math.log10(limit));
  const length = power * ([5, 2].find((step) => step * power <= limit) ?? 1);
  const [unit, unitSize] =
    bar_units.find(([, own]) => own <= length * (1 + 1e-9)) ?? bar_units[bar_units.length - 1];
  const text = `${Number((length / unitSize).toPrecision(6))} ${unit}${view.growth ? " at centre" : ""}`;
  const [x, y] = [left + width - size, top + height - size * 0.8];
  return [
    { line: [x - length / pixel, y, x, y], width: Math.max(2, size >> 2), color: ink.text },
    { text, at: [x, y - size * 0.9], anchor: "r", size, color: ink.text },
  ];
}

/** @param {Shape} shape Returns left, top, right and bottom, with room for any font. */
function estimateBounds({ line, width = 0, text = "", at = [0, 0], size = 0, anchor = "l" }) {
  if (line) {
    const margin = width / 2 + 2;
    return [0, 1, 2, 3].map((n) =>
      n < 2 ? Math.min(line[n], line[n + 2]) - margin : Math.max(line[n - 2], line[n]) + margin,
    );
  }
  const length = 0.65 * size * text.length;
  const left = at[0] - (length * "lmr".indexOf(anchor)) / 2;
  return [left - 2, at[1] - size / 2 - 2, left + length + 2, at[1] + size / 2 + 2];
}

/**
 * Puts each letter as far out as no shape covers it. An L with a covered foot reads as an I.
 * @type {(panel: Panel, world: World, size: number, others: Shape[]) => Shape[]}
 */
function placeLetters({ view, box }, world, size, others) {
  const taken = others.map(estimateBounds);
  const half = [box[2] / 2, box[3] / 2];
  const sides = world.sides.map(([text, axis]) => ({
    text,
    towards: [dot(axis, view.right), -dot(axis, view.up)],
  }));
  const marked = sides.filter(({ towards }) => norm(towards) >= MIN_SIDEWAYS);
  return marked
    .sort((a, b) => Math.round(1e9 * norm(b.towards)) - Math.round(1e9 * norm(a.towards)))
    .map(({ text, towards }) => {
      const height = text.length === 1 ? size : Math.max(8, Math.round(size * 0.75));
      const room = [half[0] - 0.28 * height * text.length - size / 3, half[1] - height / 2 - size / 3];
      const reach = Math.min(...room.map((part, n) => part / Math.max(Math.abs(towards[n]), 1e-9)));
      const options = range(11).map((step) => {
        const at = add(add(half, box), towards, reach * (1 - step / 20));
        return { text, at, anchor: "m", size: height, color: world.ink.letter };
      });
      /** @type {(own: number[]) => boolean} */
      const isFree = (own) =>
        !taken.some((other) => [0, 1].every((n) => own[n] < other[n + 2] && other[n] < own[n + 2]));
      const letter = options.find((option) => isFree(estimateBounds(option))) ?? options[0];
      taken.push(estimateBounds(letter));
      return letter;
    });
}

/** @param {State} state Python lays the legend out. Its colours and numbers are renewed here. */
function listLegend(state) {
  const [{ shapes, box }, { size }] = [state.legend, state.settings];
  const by = [(size[0] - box[2]) / 2, size[1] - box[3] - box[1]];
  return shapes.flatMap((shape) => {
    if (shape.is_tick) return [];
    const moved = {
      ...shape,
      at: shape.at && add(shape.at, by),
      box: shape.box && add(shape.box, [...by, 0, 0]),
    };
    return shape.owner ? renewColors(state, moved, shape.owner) : moved;
  });
}

/** @type {(state: State, shape: Shape, owner: string[]) => Shape[]} */
function renewColors(state, shape, [kind, name]) {
  const overlay = kind === "overlay" ? state.overlays.find((each) => each.name === name) : undefined;
  const looks = state.image.channels.find(
    ({ number }) => kind === "channel" && number === Number(name),
  )?.looks;
  const look = overlay?.look ?? looks?.[isProjection(getMainMode(state)) ? "flat" : "solid"];
  const palette = state.labels?.palette ?? state.image.channels[0].palette;
  if (kind === "label" && palette)
    return [{ ...shape, ramp: [new LabelColors(palette, state.settings).findColor(name)] }];
  const color = state.shapes.find((each) => kind === "shape" && each.name === name)?.color;
  if (!look) return [color ? { ...shape, ramp: [color] } : shape];
  const getColor = makeColorMap(look, overlay);
  if (!shape.size || !shape.box) return [{ ...shape, ramp: [formatColor(getColor(1))] }];
  const [[low, high], hidden] = [look.window, overlay ? findHidden(overlay, look.window) : [0, 0]];
  const ramp = range(RAMP_STEPS).map((n) => {
    const value = low + ((n + 0.5) / RAMP_STEPS) * (high - low);
    return hidden[0] < value && value < hidden[1] ? "#808080" : formatColor(getColor((n + 0.5) / RAMP_STEPS));
  });
  const [[left, top, length], size] = [shape.box, shape.size];
  /** @type {(Shape & {at: number[], half: number})[]} */
  const ticks = [];
  for (const value of [
    low,
    high,
    ...[hidden[1], hidden[0], 0].filter((inner) => low < inner && inner < high),
  ]) {
    const decimals = clamp(2 - Math.floor(Math.log10(high - low)), 0, 20);
    const text = String(Number(value.toFixed(decimals)) + 0);
    const half = 0.28 * size * text.length;
    const x = clamp(
      left + ((value - low) / (high - low)) * length,
      left + half - 1.2 * size,
      left + length - half + 1.2 * size,
    );
    if (ticks.some((other) => Math.abs(x - other.at[0]) <= half + other.half + size / 3)) continue;
    ticks.push({ text, at: [x, top + 1.65 * size], anchor: "m", size, color: shape.color, half });
  }
  return [{ ...shape, ramp }, ...ticks];
}
