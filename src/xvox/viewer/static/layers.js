// The list of channels, overlays, labels and shapes, each with its visibility, colours and opacity.

/** @import { ImageChannel, OverlayLayer, Palette, Send, ShapeLayer, State } from "./types.js" */
import { findBrightest, findChannelColor } from "./annotations.js";
import { LabelColors } from "./colors.js";
import { element, fillMenu, menu, rangeFields, row, setSlider, slider } from "./elements.js";
import { getMainMode, isProjection } from "./scene.js";

const MAX_CHANNELS = 8;
const MAX_LISTED_LABELS = 300;
const MIN_PEAK = 1e-4; // A curve that was scaled to 0 could not be scaled back.

/**
 * One line of the list. Each control has its value, and the function that changes it.
 * @typedef {object} Entry
 * @property {string} name
 * @property {boolean} [isLabel]
 * @property {[boolean, (isVisible: boolean) => void]} visible
 * @property {[string, (color: string) => void]} [color]
 * @property {[string | null, (name: string) => void]} [cmap]
 * @property {[number[], (low: number, high: number) => void]} [window]
 * @property {[number, (opacity: number) => void]} [opacity]
 * @property {[boolean, (isOutlined: boolean) => void]} [outlines]
 */

/** @type {(state: State, channel: ImageChannel, send: Send) => Entry} */
function describeChannel(state, channel, send) {
  const { settings, image, world } = state;
  const { number, looks } = channel;
  /** @type {(name: string, value: unknown, isMoving?: boolean) => void} */
  const change = (name, value, isMoving) => send({ kind: "look", channel: number, name, value }, isMoving);
  const others = settings.channels.filter((other) => other !== number);
  /** @param {boolean} isVisible The last channel stays selected, and the image is hidden instead. */
  const setVisible = (isVisible) => {
    const kept = settings.show_image ? others : [];
    const value = isVisible ? [...kept.slice(1 - MAX_CHANNELS), number].sort((a, b) => a - b) : kept;
    if (value.length && image.channel_count > 1) send({ kind: "set", name: "channels", value });
    if (value.length > 0 !== settings.show_image)
      send({ kind: "set", name: "show_image", value: value.length > 0 });
  };
  const isVisible = settings.show_image && settings.channels.includes(number);
  /** @type {Entry} */
  const entry = { name: channel.name || world.title || "image", visible: [isVisible, setVisible] };
  if (channel.palette && !state.labels) {
    entry.opacity = [
      settings.label_opacity,
      (value) => send({ kind: "set", name: "label_opacity", value }, true),
    ];
  }
  if (!looks) return entry;
  const isFlat = isProjection(getMainMode(state));
  const look = isFlat ? looks.flat : looks.solid;
  const peak = Math.max(...look.opacity.map(([, alpha]) => alpha));
  /** @param {number} value */
  const scaleCurve = (value) =>
    look.opacity.map(([at, alpha]) => [at, (peak ? alpha / peak : at) * Math.max(value, MIN_PEAK)]);
  return {
    ...entry,
    color: [findChannelColor(channel), (color) => change("cmap", ["#000000", color], true)],
    cmap: [look.cmap, (name) => change("cmap", name)],
    window: [look.window, (low, high) => change("window", [(low + high) / 2, high - low])],
    opacity:
      isFlat || state.settings.mode === "iso"
        ? undefined
        : [peak, (value) => change("opacity", scaleCurve(value), true)],
  };
}

/** @type {(layer: OverlayLayer | ShapeLayer, send: Send) => Entry} */
function describeOverlay(layer, send) {
  /** @type {(value: Record<string, unknown>, isMoving?: boolean) => void} */
  const change = (value, isMoving) => send({ kind: "style", layer: layer.name, value }, isMoving);
  /** @type {Entry} */
  const entry = {
    name: layer.name,
    visible: [layer.visible, (visible) => change({ visible })],
    opacity: [layer.opacity, (opacity) => change({ opacity }, true)],
  };
  if ("parts" in layer) {
    return {
      ...entry,
      color: [(layer.color ?? layer.own_color).toLowerCase(), (color) => change({ color }, true)],
    };
  }
  if (!layer.look) return entry;
  entry.color = [findBrightest(layer.look.colors), (color) => change({ cmap: [color, color] }, true)];
  if (layer.is_nearest && layer.threshold === 0.5) return entry; // A mask has no range.
  entry.cmap = [layer.look.cmap, (cmap) => change({ cmap })];
  return { ...entry, window: [layer.look.window, (vmin, vmax) => change({ vmin, vmax })] };
}

/** @type {(state: State, palette: Palette, listed: Set<string>, send: Send) => Entry[]} */
function describeLabels({ settings, labels }, palette, listed, send) {
  /** @type {(name: string, value: unknown, isMoving?: boolean) => void} */
  const set = (name, value, isMoving) => send({ kind: "set", name, value }, isMoving);
  const colors = new LabelColors(palette, settings);
  const own = new Set([...Object.keys(palette.names), ...palette.stated]);
  for (const label of settings.show_labels ?? []) listed.add(label);
  const known = [...new Set([...own, ...listed])];
  const shown = settings.show_labels ?? known;
  /** @type {Entry} */
  const whole = {
    name: "labels",
    visible: [settings.show_labels?.length !== 0, (isVisible) => set("show_labels", isVisible ? null : [])],
    opacity: [settings.label_opacity, (value) => set("label_opacity", value, true)],
    outlines: [settings.label_outlines, (value) => set("label_outlines", value)],
  };
  /** @type {(label: string) => Entry} */
  const describe = (label) => ({
    name: palette.names[label] ?? `label ${label}`,
    isLabel: true,
    visible: [
      shown.includes(label),
      (isVisible) => {
        const value = isVisible ? [...shown, label] : shown.filter((other) => other !== label);
        const isAll = value.length === known.length && known.length === own.size;
        set("show_labels", isAll ? null : value);
      },
    ],
    color: [
      colors.findColor(label),
      (color) => set("label_colors", { ...settings.label_colors, [label]: color }, true),
    ],
  });
  return [...(labels ? [whole] : []), ...known.slice(0, MAX_LISTED_LABELS).map(describe)];
}

/** @param {Entry} first Makes the controls that this entry has, and returns how to update them. */
function makeLine(first) {
  let entry = first;
  const { name } = first;
  const visible = element("input", {
    type: "checkbox",
    label: `Show ${name}`,
    onchange: () => entry.visible[1](visible.checked),
  });
  const color = element("input", {
    type: "color",
    label: `Colour of ${name}`,
    oninput: () => entry.color?.[1](color.value),
  });
  const cmap = menu(`Colour map of ${name}`, (value) => value && entry.cmap?.[1](value));
  const window = rangeFields(name, (low, high) => entry.window?.[1](low, high));
  // The scale is a square root, because the opacities that matter are small.
  const opacity = slider(`Opacity of ${name}`, (value) => entry.opacity?.[1](value ** 2), 0.01);
  const outlines = element("input", {
    type: "checkbox",
    label: "Outlines",
    onchange: () => entry.outlines?.[1](outlines.checked),
  });
  const outlined = element("label", {}, outlines, "outlines");
  const title = element("label", { className: "xvox-name", title: name }, visible, element("span", {}, name));
  const root = row(title, outlined, color, cmap, window.root, opacity);
  root.classList.toggle("xvox-label", Boolean(first.isLabel));

  /** @type {(latest: Entry, state: State) => void} */
  function show(latest, state) {
    entry = latest;
    [color.hidden, cmap.hidden, window.root.hidden] = [!entry.color, !entry.cmap, !entry.window];
    [opacity.hidden, outlined.hidden] = [!entry.opacity, !entry.outlines];
    [visible.checked, outlines.checked] = [entry.visible[0], Boolean(entry.outlines?.[0])];
    if (entry.color) visible.style.accentColor = color.value = entry.color[0];
    if (entry.cmap) fillMenu(cmap, Object.keys(state.color_maps), entry.cmap[0], "map…");
    if (entry.window) window.show(entry.window[0]);
    if (entry.opacity) setSlider(opacity, Math.sqrt(entry.opacity[0]));
  }
  return { root, show };
}

/** @param {Send} send */
export function makeLayerList(send) {
  const root = element("div", { className: "xvox-drawer xvox-layers" });
  /** @type {ReturnType<typeof makeLine>[]} */
  let lines = [];
  /** @type {Set<string>} Labels that were chosen by number stay listed when they are hidden. */
  const listed = new Set();

  /** @param {State} state */
  function show(state) {
    const palette = state.labels?.palette ?? state.image.channels[0].palette;
    const entries = [
      ...state.image.channels.map((channel) => describeChannel(state, channel, send)),
      ...[...state.overlays, ...state.shapes].map((layer) => describeOverlay(layer, send)),
      ...(palette ? describeLabels(state, palette, listed, send) : []),
    ];
    const key = JSON.stringify(entries.map(({ name }) => name));
    if (root.dataset.key !== key) {
      root.dataset.key = key;
      lines = entries.map(makeLine);
      root.replaceChildren(...lines.map((line) => line.root));
    }
    for (const [n, line] of lines.entries()) line.show(entries[n], state);
  }
  return { root, show };
}
