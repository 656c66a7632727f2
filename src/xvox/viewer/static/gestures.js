// Turns the pointer, the wheel and fingers on the picture into changes of the view.

/** @import { Panel } from "./layout.js" */
/** @import { Camera, State, Vector } from "./types.js" */
/** @import { Viewer } from "./viewer.js" */
import { toWorld, translate } from "./camera.js";
import { locatePointer, onDrag } from "./elements.js";
import { findPanel, layOut } from "./layout.js";
import {
  add,
  clamp,
  distance,
  findBounds,
  multiply,
  norm,
  normalize,
  subtract,
  transformVector,
} from "./vectors.js";

const CLICK_PIXELS = 3;
const RADIANS_PER_PANEL = 1.1 * Math.PI;
const ZOOM_PER_NOTCH = 1.15;
const MIN_WHOLE_NOTCH = 0.4; // A mouse wheel's step is at least this. A trackpad's are smaller.

/** @type {(panel: Panel, at: number[]) => Vector} The way from the panel's middle, in the world. */
const findOffset = ({ view, box, pixel }, at) =>
  multiply(
    toWorld(
      view,
      at.map((part, n) => part - box[n] - (box[n + 2] - 1) / 2),
    ),
    pixel,
  );

/** @type {(panel: Panel, by: number[]) => Camera} The near side follows the pointer. */
function orbit({ camera, view, box }, by) {
  const [yaw, pitch] = multiply(by, RADIANS_PER_PANEL / Math.min(box[2], box[3]));
  const level = add(multiply(view.forward, -Math.cos(yaw)), view.right, -Math.sin(yaw));
  const up = add(multiply(view.up, Math.cos(pitch)), level, -Math.sin(pitch));
  const back = add(multiply(level, Math.cos(pitch)), view.up, Math.sin(pitch));
  return { ...camera, position: add(camera.target, back, distance(camera.position, camera.target)), up };
}

/** @type {(panel: Panel, at: number[], asked: number, voxel: number) => Camera} The point at `at` stays. */
function zoomCamera(panel, at, asked, voxel) {
  const extent = panel.camera.height ?? distance(panel.camera.position, panel.camera.target);
  const factor = clamp(asked, voxel / extent, (1e9 * voxel) / extent);
  const camera = translate(panel.camera, multiply(findOffset(panel, at), 1 - factor));
  if (camera.height !== null) return { ...camera, height: camera.height * factor };
  return { ...camera, position: add(camera.target, subtract(camera.position, camera.target), factor) };
}

/** @param {Viewer} viewer */
export function listenToGestures(viewer) {
  const { canvas, grip } = viewer.picture;
  /** @type {Map<number, number[]>} Where each finger or pressed pointer is. */
  const pointers = new Map();
  let start = [0, 0];
  let [isDragged, notchesLeft] = [false, 0];

  /** @type {(name: string, value: unknown, isMoving?: boolean) => void} */
  const set = (name, value, isMoving = true) => viewer.send({ kind: "set", name, value }, isMoving);

  /** @param {MouseEvent} event Returns the view's pixel, whose centre has whole numbers. */
  function locate(event) {
    const shown = [canvas.clientWidth, canvas.clientHeight];
    return locatePointer(canvas, event).map(
      (at, n) => (at * (viewer.state?.settings.size[n] ?? 0)) / shown[n] - 0.5,
    );
  }

  /** @type {(at: number[], act: (state: State, panel: Panel) => void) => void} */
  function inPanel(at, act) {
    const panel = viewer.state && findPanel(layOut(viewer.state), at);
    if (viewer.state && panel) act(viewer.state, panel);
  }

  /** @type {(state: State, point: Vector, isMoving?: boolean) => void} */
  function moveSlices({ world }, point, isMoving) {
    const [[low, high], margin] = [findBounds(world.corners), world.finest / 2];
    set(
      "position",
      point.map((at, n) => clamp(at, low[n] + margin, high[n] - margin)),
      isMoving,
    );
  }

  /** @type {(state: State, panel: Panel, by: number[]) => void} */
  function pan(state, panel, by) {
    const shift = multiply(toWorld(panel.view, by), -panel.pixel);
    if (panel.slice === null) set("camera", translate(panel.camera, shift));
    else if (state.settings.zoom > 1) moveSlices(state, add(state.settings.position, shift));
  }

  /** @type {(state: State, panel: Panel, at: number[], factor: number) => void} */
  function zoom({ settings, world }, panel, at, factor) {
    if (panel.slice === null) set("camera", zoomCamera(panel, at, factor, world.finest));
    else set("zoom", clamp(settings.zoom / factor, 1, world.longest));
  }

  /** @type {(state: State, panel: Panel, notches: number) => void} */
  function stepSlices(state, { view }, notches) {
    const isWhole = Math.abs(notches) >= MIN_WHOLE_NOTCH;
    const total = isWhole
      ? Math.sign(notches) * Math.max(Math.round(Math.abs(notches)), 1)
      : notchesLeft + notches;
    const count = Math.trunc(total * (1 + 1e-9));
    notchesLeft = total - count;
    const voxel = 1 / norm(transformVector(state.world.to_voxel, view.forward));
    // Step by at least a pixel, or it would take too long to scroll through a huge volume.
    const step = voxel * Math.max(Math.round(view.pixel / voxel), 1);
    if (count) moveSlices(state, add(state.settings.position, view.forward, step * count));
  }

  /** @type {(state: State, panel: Panel, by: number[]) => boolean} Moves the latest cut plane, if any. */
  function pushCut({ settings: { clip } }, panel, by) {
    const cut = clip.findLast((part) => Array.isArray(part));
    const moved = cut && [add(cut[0], normalize(cut[1]), -by[1] * panel.pixel), cut[1]];
    if (moved)
      set(
        "clip",
        clip.map((part) => (part === cut ? moved : part)),
      );
    return Boolean(moved);
  }

  canvas.addEventListener("pointerdown", (event) => {
    // Without this, JupyterLab would select a range of cells.
    if (event.shiftKey) event.preventDefault();
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, locate(event));
    isDragged = pointers.size > 1;
    if (!isDragged) start = locate(event);
  });

  canvas.addEventListener("pointermove", (event) => {
    const [at, last] = [locate(event), pointers.get(event.pointerId)];
    if (!last) return viewer.hover(at);
    isDragged ||= distance(at, start) > CLICK_PIXELS;
    if (!isDragged) return;
    const by = subtract(at, last);
    const [, other] = [...pointers].find(([id]) => id !== event.pointerId) ?? [];
    pointers.set(event.pointerId, at);
    // The whole drag acts on the panel in which it started.
    inPanel(start, (state, panel) => {
      if (other) {
        pan(state, panel, multiply(by, 0.5));
        const [middle, factor] = [
          multiply(add(at, other), 0.5),
          (distance(last, other) || 1) / (distance(at, other) || 1),
        ];
        inPanel(start, (panned, own) => zoom(panned, own, middle, factor));
      } else if (panel.slice !== null && state.settings.zoom <= 1) {
        moveSlices(state, add(panel.view.eye, findOffset(panel, at)));
      } else if (panel.slice !== null || event.shiftKey || event.buttons > 1) pan(state, panel, by);
      else if (!(event.altKey && pushCut(state, panel, by))) set("camera", orbit(panel, by));
    });
    if (event.pointerType === "mouse") viewer.hover(null);
  });

  canvas.addEventListener("lostpointercapture", (event) => {
    pointers.delete(event.pointerId);
    if (isDragged) return;
    inPanel(start, (state, panel) => {
      if (panel.slice !== null) moveSlices(state, add(panel.view.eye, findOffset(panel, start)), false);
    });
    // A finger cannot hover, so a tap shows the readout.
    viewer.hover(start);
  });

  canvas.addEventListener("pointerleave", (event) => event.pointerType === "touch" || viewer.hover(null));
  canvas.addEventListener("contextmenu", (event) => {
    event.preventDefault();
    event.stopPropagation();
  });

  canvas.addEventListener("dblclick", async (event) => {
    const at = locate(event);
    const pick = await viewer.pick(at);
    inPanel(at, ({ settings }, { slice, camera }) => {
      if (!pick || slice !== null) return;
      set("position", pick.position, false);
      if (!settings.slices) set("camera", translate(camera, subtract(pick.position, camera.target)), false);
    });
  });

  /** @param {WheelEvent} event */
  function turnWheel(event) {
    event.preventDefault();
    const [at, notches] = [locate(event), clamp(event.deltaY / (event.deltaMode ? 3 : 100), -20, 20)];
    inPanel(at, (state, panel) => {
      if (panel.slice === null || event.ctrlKey || event.metaKey)
        zoom(state, panel, at, ZOOM_PER_NOTCH ** notches);
      else stepSlices(state, panel, notches);
    });
  }
  canvas.addEventListener("wheel", turnWheel, { passive: false });

  onDrag(grip, (_, down) => {
    const before = [canvas.clientWidth, canvas.clientHeight];
    return (_, event) => {
      const moved = [event.clientX - down.clientX, event.clientY - down.clientY];
      set(
        "size",
        add(before, moved).map((side) => Math.round(clamp(side, 160, 4096))),
      );
    };
  });
}
