// The control bar and its drawers.

/** @import { State } from "./types.js" */
/** @import { Viewer } from "./viewer.js" */
import { togglePerspective } from "./camera.js";
import { makeClipEditor } from "./clip.js";
import { button, element, fillMenu, menu, row, setPressed, setSlider, slider } from "./elements.js";
import { makeLayerList } from "./layers.js";
import { layOut } from "./layout.js";
import { makeLevelsEditor } from "./levels.js";

const MODE_NAMES = {
  dvr: "Volume",
  mip: "Maximum",
  minip: "Minimum",
  mean: "Mean",
  iso: "Surface",
  slices: "Slices",
  lod: "Levels",
};

/** @param {State} state */
function hasPerspective(state) {
  const main = layOut(state).at(-1);
  return main?.slice === null ? main.camera.height === null : state.settings.perspective;
}

/** @param {Viewer} viewer */
export function makeBar(viewer) {
  /** @type {State} */
  let state;
  /** @type {(name: string, value: unknown, isMoving?: boolean) => void} */
  const set = (name, value, isMoving) => viewer.send({ kind: "set", name, value }, isMoving);

  function switchPerspective() {
    const [wanted, main] = [!hasPerspective(state), layOut(state).at(-1)];
    const isNamed = (state.settings.camera ?? "") in state.world.cameras;
    if (main?.slice === null && !isNamed) set("camera", togglePerspective(main.camera, state.world.corners));
    set("perspective", wanted);
  }

  function resetView() {
    for (const [name, value] of Object.entries(state.home)) set(name, value);
  }

  async function savePicture() {
    const href = URL.createObjectURL(await viewer.picture.toBlob());
    element("a", { href, download: `${state.world.title || "xvox"}.png` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  /** @param {number} by */
  function stepTime(by) {
    const count = state.times.stamps.length;
    set("time", (state.settings.time + by + count) % count);
  }

  const mode = menu("Mode", (value) => set("mode", value));
  const camera = menu("View", (value) => (value ? set("camera", value) : resetView()));
  const preset = menu("CT preset", (value) => set("preset", value));
  const perspective = button("Perspective", "Perspective", switchPerspective);
  const shading = button("Light", "Light", () => set("shading", !state.settings.shading));
  const slices = button("Slices", "Slices", () => set("slices", !state.settings.slices));
  const reset = button("Reset", "Reset the view", resetView);
  const save = button("Save", "Save a picture", savePicture);
  const editors = Object.entries({
    Layers: makeLayerList(viewer.send),
    Window: makeLevelsEditor(viewer.send),
    Clip: makeClipEditor(viewer.send),
  });
  let opened = "";
  const openers = editors.map(([name]) =>
    button(`${name} ▾`, name, () => {
      opened = opened === name ? "" : name;
      show(state);
    }),
  );
  const play = button("▶", "Play", () => viewer.setPlaying(!viewer.isPlaying));
  const time = slider("Time", (value) => set("time", value, true), 1);
  time.className = "xvox-gap";
  const stamp = element("span", { className: "xvox-figure" });
  const steps = [
    button("‹", "Previous time", () => stepTime(-1)),
    button("›", "Next time", () => stepTime(1)),
  ];
  const timeline = row(play, ...steps, time, stamp);

  /** @param {State} latest */
  function show(latest) {
    state = latest;
    const { settings, world, image, times } = state;
    fillMenu(mode, Object.keys(MODE_NAMES), settings.mode, "", MODE_NAMES);
    fillMenu(
      camera,
      Object.keys(world.cameras),
      settings.camera === "given" ? null : settings.camera,
      "View…",
    );
    fillMenu(preset, Object.keys(image.presets), settings.preset, "CT…");
    preset.hidden = !Object.keys(image.presets).length;
    setPressed(perspective, hasPerspective(state));
    setPressed(shading, settings.shading);
    setPressed(slices, settings.slices);
    editors.forEach(([name, editor], n) => {
      editor.root.hidden = name !== opened;
      setPressed(openers[n], name === opened);
      if (name === opened) editor.show(state);
    });
    openers[1].hidden = !image.channels.some(({ looks }) => looks);
    timeline.hidden = times.stamps.length < 2;
    time.max = String(times.stamps.length - 1);
    setSlider(time, settings.time);
    stamp.textContent = `${times.stamps[settings.time]}  (${settings.time + 1}/${times.stamps.length})`;
    setPressed(play, viewer.isPlaying);
    play.textContent = viewer.isPlaying ? "❚❚" : "▶";
  }

  const last = element("span", { className: "xvox-row xvox-last" }, ...openers);
  const main = row(mode, camera, preset, perspective, shading, slices, reset, save, last);
  const drawers = editors.map(([, editor]) => editor.root);
  return { root: element("div", { className: "xvox-bar" }, main, timeline, ...drawers), show };
}
