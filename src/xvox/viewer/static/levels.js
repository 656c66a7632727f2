// The window editor: one channel's window over its histogram, and the opacity curve inside it.

/** @import { Move } from "./elements.js" */
/** @import { Look, Send, State } from "./types.js" */
import { formatColor, makeColorMap } from "./colors.js";
import {
  button,
  element,
  fillMenu,
  locatePointer,
  menu,
  numberField,
  onDrag,
  prepareCanvas,
  rangeFields,
  row,
} from "./elements.js";
import { getMainMode, isProjection, listShownChannels } from "./scene.js";
import { clamp, distance, range } from "./vectors.js";

const HEIGHT = 92;
const STRIP_HEIGHT = 12;
const FLOOR = HEIGHT - STRIP_HEIGHT - 5;
const MARGIN = 8;
const GRAB_RADIUS = 8;

/** @param {Send} send */
export function makeLevelsEditor(send) {
  /** @type {State} */
  let state;
  /** @type {Look} */
  let look;
  let histogram = { low: 0, high: 1, counts: [0] };
  let [edited, ends, isDragging] = [0, [0, 1], false];

  /** @type {(name: string, value: unknown, isMoving?: boolean) => void} */
  const change = (name, value, isMoving) => send({ kind: "look", channel: edited, name, value }, isMoving);
  /** @type {(low: number, high: number, isMoving?: boolean) => void} */
  const setWindow = (low, high, isMoving) => {
    if (low < high) change("window", [(low + high) / 2, high - low], isMoving);
  };

  const canvas = element("canvas", { className: "xvox-histogram", label: "Window and opacity" });
  canvas.title =
    "Drag the edges or the colour strip to set the window. Drag a point to set the opacity; " +
    "double-click to add or remove one.";
  const channels = menu("Channel", (value) => {
    edited = Number(value);
    show(state);
  });
  const fields = rangeFields("Window", setWindow);
  const threshold = numberField("Threshold", (value) => change("threshold", value));
  const iso = element("label", {}, "surface at", threshold.root);
  const cmap = menu("Colour map", (value) => change("cmap", value));
  const reset = button("Reset", "Reset window and opacity", () => {
    for (const name of ["window", "opacity", "threshold"]) change(name, null);
  });

  const getWidth = () => canvas.clientWidth || 1;
  const hasCurve = () => ["dvr", "lod"].includes(getMainMode(state));
  /** @param {number} value */
  const toX = (value) => MARGIN + ((value - ends[0]) / (ends[1] - ends[0])) * (getWidth() - 2 * MARGIN);
  /** @param {number} x */
  const toValue = (x) => ends[0] + ((x - MARGIN) / (getWidth() - 2 * MARGIN)) * (ends[1] - ends[0]);

  /** @param {number[]} point The scale is a square root, because the opacities that matter are small. */
  function toPixel([windowed, alpha]) {
    const [low, high] = look.window;
    return [toX(low + windowed * (high - low)), FLOOR - Math.sqrt(alpha) * (FLOOR - 6)];
  }

  /** @param {number[]} pixel */
  function toPoint([x, y]) {
    const [low, high] = look.window;
    return [clamp((toValue(x) - low) / (high - low), 0, 1), clamp((FLOOR - y) / (FLOOR - 6), 0, 1) ** 2];
  }

  /** @param {number[]} pixel */
  const findPoint = (pixel) =>
    hasCurve() ? look.opacity.findIndex((point) => distance(toPixel(point), pixel) < GRAB_RADIUS) : -1;

  /** @param {CanvasRenderingContext2D} context */
  function drawHistogram(context) {
    const { low, high, counts } = histogram;
    const tallest = Math.log1p(Math.max(...counts)) || 1;
    const step = (toX(high) - toX(low)) / counts.length;
    context.fillStyle = "#4b5566";
    counts.forEach((count, n) => {
      const height = (Math.log1p(count) / tallest) * (FLOOR - 6);
      context.fillRect(toX(low) + n * step, FLOOR - height, step + 0.5, height);
    });
  }

  /** @param {CanvasRenderingContext2D} context */
  function drawWindow(context) {
    const [[left, right], getColor] = [look.window.map(toX), makeColorMap(look)];
    const colors = context.createLinearGradient(left, 0, Math.max(right, left + 1), 0);
    for (const n of range(17)) colors.addColorStop(n / 16, formatColor(getColor(n / 16)));
    context.fillStyle = colors;
    context.fillRect(0, HEIGHT - STRIP_HEIGHT, getWidth(), STRIP_HEIGHT);
    context.fillStyle = "#ffffff12";
    context.fillRect(left, 0, right - left, HEIGHT - STRIP_HEIGHT);
    context.fillStyle = "#6cb6ff";
    for (const x of [left, right]) {
      context.fillRect(x - 1, 0, 2, HEIGHT);
      context.fillRect(x - 3, FLOOR / 2 - 9, 6, 18);
    }
  }

  /** @param {CanvasRenderingContext2D} context */
  function drawCurve(context) {
    const points = look.opacity.map(toPixel);
    context.beginPath();
    context.moveTo(0, points[0][1]);
    look.opacity.slice(1).forEach(([windowed, alpha], n) => {
      const [before, from] = look.opacity[n];
      for (let t = 0; t <= 1; t += 1 / 16) {
        const [x, y] = toPixel([before + t * (windowed - before), from + t * (alpha - from)]);
        context.lineTo(x, y);
      }
    });
    context.lineTo(getWidth(), points[points.length - 1][1]);
    context.stroke();
    for (const [x, y] of points) {
      context.beginPath();
      context.arc(x, y, 4, 0, 2 * Math.PI);
      context.fill();
    }
  }

  function draw() {
    if (!look || !canvas.clientWidth) return;
    const context = prepareCanvas(canvas, getWidth(), HEIGHT);
    drawHistogram(context);
    drawWindow(context);
    Object.assign(context, { fillStyle: "#ffd666", strokeStyle: "#ffd666", lineWidth: 1.5 });
    if (hasCurve()) drawCurve(context);
    if (!iso.hidden) context.fillRect(toX(look.threshold) - 1, 0, 2, FLOOR);
  }

  /** @type {(pixel: number[]) => Move} */
  function beginDrag([x, y]) {
    const [[low, high], curve, n] = [look.window, look.opacity, findPoint([x, y])];
    isDragging = true;
    if (n >= 0) {
      return (to) => {
        const [windowed, alpha] = toPoint(to);
        change(
          "opacity",
          curve.with(n, [clamp(windowed, curve[n - 1]?.[0] ?? 0, curve[n + 1]?.[0] ?? 1), alpha]),
          true,
        );
      };
    }
    if (!iso.hidden && Math.abs(toX(look.threshold) - x) < GRAB_RADIUS)
      return ([to]) => change("threshold", toValue(to), true);
    if (Math.abs(toX(low) - x) < GRAB_RADIUS) return ([to]) => setWindow(toValue(to), high, true);
    if (Math.abs(toX(high) - x) < GRAB_RADIUS) return ([to]) => setWindow(low, toValue(to), true);
    return ([to]) => setWindow(low + toValue(to) - toValue(x), high + toValue(to) - toValue(x), true);
  }

  onDrag(canvas, beginDrag, () => {
    isDragging = false;
  });
  canvas.addEventListener("dblclick", (event) => {
    const place = locatePointer(canvas, event);
    const n = findPoint(place);
    if (!hasCurve() || (n >= 0 && look.opacity.length <= 2)) return;
    const curve = n < 0 ? [...look.opacity, toPoint(place)] : look.opacity.toSpliced(n, 1);
    change(
      "opacity",
      curve.sort((a, b) => a[0] - b[0]),
    );
  });
  new ResizeObserver(draw).observe(canvas);

  /** @param {State} latest */
  function show(latest) {
    state = latest;
    const shown = listShownChannels(state);
    const channel = shown.find(({ number }) => number === edited) ?? shown[0];
    if (!channel?.looks || !channel.histogram) return;
    [edited, histogram] = [channel.number, channel.histogram];
    look = channel.looks[isProjection(getMainMode(state)) ? "flat" : "solid"];
    // The axis must not move under the pointer.
    if (!isDragging)
      ends = [Math.min(histogram.low, look.window[0]), Math.max(histogram.high, look.window[1])];
    const names = Object.fromEntries(shown.map(({ number, name }) => [number, name]));
    fillMenu(channels, Object.keys(names), String(edited), "", names);
    fillMenu(cmap, Object.keys(state.color_maps), look.cmap, "default colours");
    [channels.hidden, iso.hidden] = [shown.length < 2, state.settings.mode !== "iso"];
    fields.show(look.window);
    threshold.show(look.threshold, look.window[1] - look.window[0]);
    draw();
  }

  const controls = row(channels, fields.root, iso, element("span", { className: "xvox-gap" }), cmap, reset);
  return { root: element("div", { className: "xvox-drawer" }, canvas, controls), show };
}
