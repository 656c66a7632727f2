// Applies an event to the browser's copy of the view, so that nothing waits for Python.
// viewer/events.py applies it to the real one, whose description then replaces this copy.

/** @import { Colors, ImageChannel, Look, State, ViewEvent } from "./types.js" */
import { makeRamp } from "./colors.js";

/** @type {(state: State, event: ViewEvent, first: State) => State} A null restores `first`'s look. */
export function applyEvent(state, event, first) {
  if (event.kind === "style") return restyle(state, event.layer, event.value);
  const { name, value } = event;
  if (event.kind === "look") {
    const isShared = state.image.is_rgb && name !== "cmap";
    return mapChannels(state, (channel) => {
      if (!channel.looks || !(isShared || channel.number === event.channel)) return channel;
      const before =
        first.image.channels.find(({ number }) => number === channel.number)?.looks ?? channel.looks;
      const flat = changeLook(state, channel.looks.flat, before.flat, name, value);
      const solid = changeLook(state, channel.looks.solid, before.solid, name, value);
      return { ...channel, looks: { flat, solid } };
    });
  }
  if (name === "camera" && typeof value !== "string") {
    return { ...state, camera: value, settings: { ...state.settings, camera: "given" } };
  }
  const changed = { ...state, settings: { ...state.settings, [name]: value } };
  const looks = name === "preset" && state.image.presets[value];
  return looks ? mapChannels(changed, (channel) => ({ ...channel, looks })) : changed;
}

/** @type {(state: State, change: (channel: ImageChannel) => ImageChannel) => State} */
const mapChannels = (state, change) => ({
  ...state,
  image: { ...state.image, channels: state.image.channels.map(change) },
});

/** @type {(state: State, look: Look, first: Look, name: string, value: any) => Look} */
function changeLook(state, look, first, name, value) {
  if (name === "cmap") {
    return { ...look, ...(value ? findColors(state, value) : { cmap: first.cmap, colors: first.colors }) };
  }
  if (name === "window" && value) {
    // By default, the isosurface is at the window's centre.
    const [[low, high], [center, width]] = [look.window, value];
    const isDefault = Math.abs(look.threshold - (low + high) / 2) < 1e-9 * (high - low);
    const threshold = isDefault ? center : look.threshold;
    return { ...look, threshold, window: [center - width / 2, center + width / 2] };
  }
  return { ...look, [name]: value ?? first[/** @type {keyof Look} */ (name)] };
}

/** @type {(state: State, cmap: string | string[]) => Pick<Colors, "cmap" | "colors">} */
function findColors(state, cmap) {
  if (typeof cmap === "string") return { cmap, colors: state.color_maps[cmap] };
  return { cmap: null, colors: makeRamp(cmap[0], cmap[1]) };
}

/** @type {(state: State, name: string, changes: Record<string, any>) => State} */
function restyle(state, name, { cmap, vmin, vmax, ...plain }) {
  const overlays = state.overlays.map((layer) => {
    if (layer.name !== name) return layer;
    const window = vmin === undefined ? {} : { window: [vmin, vmax] };
    const look = layer.look && { ...layer.look, ...window, ...(cmap && findColors(state, cmap)) };
    return { ...layer, ...plain, look, is_diverging: layer.is_diverging && !cmap };
  });
  const shapes = state.shapes.map((layer) => (layer.name === name ? { ...layer, ...plain } : layer));
  return { ...state, overlays, shapes };
}
