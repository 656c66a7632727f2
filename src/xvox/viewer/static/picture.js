// The canvas that shows the picture with its annotations.

/** @import { Shape, State } from "./types.js" */
import { element, prepareCanvas } from "./elements.js";

/** @type {Record<string, CanvasTextAlign>} */
const ALIGNMENTS = { l: "left", m: "center", r: "right" };

/** @type {(pixels: Uint8Array<ArrayBuffer>, size: number[]) => OffscreenCanvas} They are premultiplied. */
export function toImage(pixels, [width, height]) {
  const straight = new Uint8ClampedArray(pixels);
  for (let n = 0; n < straight.length; n += 4) {
    if (straight[n + 3] === 255) continue;
    for (let part = n; part < n + 3; part++) straight[part] = (pixels[part] * 255) / pixels[n + 3];
  }
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d")?.putImageData(new ImageData(straight, width), 0, 0);
  return canvas;
}

/** @type {(context: CanvasRenderingContext2D, shape: Shape) => void} */
function drawShape(context, { color, halo, line, width = 1, ramp, box, text, at, anchor = "l", size }) {
  Object.assign(context, {
    strokeStyle: halo ? `${halo}b0` : "transparent",
    lineJoin: "round",
    textBaseline: "middle",
  });
  if (line) {
    const path = new Path2D(`M${line.slice(0, 2)}L${line.slice(2)}`);
    context.lineWidth = width + 2;
    context.stroke(path);
    Object.assign(context, { strokeStyle: color, lineWidth: width });
    context.stroke(path);
  } else if (ramp && box) {
    const [left, top, across, down] = box;
    const gradient = context.createLinearGradient(left, 0, left + across, 0);
    for (const [n, stop] of ramp.entries()) gradient.addColorStop((n + 0.5) / ramp.length, stop);
    Object.assign(context, { fillStyle: gradient, strokeStyle: color, lineWidth: 2 });
    context.strokeRect(left, top, across, down);
    context.fillRect(left, top, across, down);
  } else if (text && at) {
    Object.assign(context, { fillStyle: color, lineWidth: 3, textAlign: ALIGNMENTS[anchor] });
    context.font = `${size}px system-ui, sans-serif`;
    context.strokeText(text, at[0], at[1]);
    context.fillText(text, at[0], at[1]);
  }
}

export class Picture {
  canvas = element("canvas", { className: "xvox-picture", tabIndex: 0, ariaLabel: "Volume" });
  grip = element("div", { className: "xvox-grip", label: "Resize" });
  root = element("div", { className: "xvox-stage" }, this.canvas, this.grip);

  /** @param {State} state Returns how much smaller than its size a narrow page shows the view. */
  measureShrinkage({ settings }) {
    return Math.min(this.canvas.clientWidth / settings.size[0] || 1, 1);
  }

  /**
   * @param {State} state
   * @param {(context: CanvasRenderingContext2D) => number[] | void} drawPanels
   * @param {Shape[]} shapes
   */
  paint({ settings }, drawPanels, shapes) {
    const [[width, height], [red, green, blue, alpha]] = [settings.size, settings.background];
    const context = prepareCanvas(this.canvas, width, height);
    context.fillStyle = `color(srgb ${red} ${green} ${blue} / ${alpha})`;
    context.fillRect(0, 0, width, height);
    this.canvas.dataset.pixels = (drawPanels(context) ?? []).join("x");
    // The ink on a transparent picture is meant for paper.
    this.root.style.background = alpha < 1 ? "white" : "";
    for (const shape of shapes) drawShape(context, shape);
  }

  /** @param {number[]} [size] By default the screen's resolution. */
  toBlob([width, height] = [this.canvas.width, this.canvas.height]) {
    const copy = new OffscreenCanvas(width, height);
    const context = copy.getContext("2d");
    if (context) context.imageSmoothingQuality = "high";
    context?.drawImage(this.canvas, 0, 0, width, height);
    return copy.convertToBlob();
  }
}
