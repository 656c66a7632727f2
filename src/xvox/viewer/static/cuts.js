// Cuts points and meshes with a slice. The Python twin is scene/shapes.py.

/** @import { Projection } from "./camera.js" */
/** @import { Panel } from "./layout.js" */
/** @import { ShapeLayer, Vector } from "./types.js" */
import { toView } from "./camera.js";
import { add } from "./vectors.js";

const MIN_DISC_PIXELS = 0.75;
const LINE_PIXELS = 1.5;
const WORDS = 16; // of a primitive

/**
 * `ends` is a disc's centre and radius, or the two ends of a line, in pixels from the slice's middle.
 * @typedef {{ends: number[], color: string, number: number}} Part
 */

/** @type {(layer: ShapeLayer, texels: Uint32Array, view: Projection) => Part[]} */
export function cutShape(layer, texels, view) {
  const floats = new Float32Array(texels.buffer);
  const origin = toView(view, layer.center);
  const axes = [view.right, view.up, view.forward];
  /** @type {(start: number, axis: number) => number} A vertex's coordinate in the view, in pixels. */
  const locate = (start, axis) => {
    const along = axes[axis];
    const offset = floats[start] * along[0] + floats[start + 1] * along[1] + floats[start + 2] * along[2];
    return ((origin[axis] + layer.scale * offset) / view.pixel) * (axis === 1 ? -1 : 1);
  };
  /** @type {Part[]} */
  const parts = [];
  /** @type {(start: number, ends: number[]) => void} */
  const keep = (start, ends) => {
    const [red, green, blue, alpha] = new Uint8Array(texels.buffer, 4 * (start + 12), 4);
    parts.push({
      ends,
      color: layer.color ?? `rgb(${red} ${green} ${blue} / ${alpha / 255})`,
      number: texels[start + 15],
    });
  };
  for (let start = WORDS * layer.leaves; start < texels.length; start += WORDS) {
    const first = locate(start, 2);
    if (layer.is_points) {
      const squared = ((floats[start + 3] * layer.scale) / view.pixel) ** 2 - first ** 2;
      if (squared > 0)
        keep(start, [locate(start, 0), locate(start, 1), Math.max(Math.sqrt(squared), MIN_DISC_PIXELS)]);
      continue;
    }
    const [second, third] = [locate(start + 4, 2), locate(start + 8, 2)];
    if (first > 0 === second > 0 && first > 0 === third > 0) continue;
    const heights = [first, second, third];
    // A face that the plane cuts has exactly two edges that cross it.
    const ends = [0, 1, 2].flatMap((from) => {
      const to = (from + 1) % 3;
      if (heights[from] > 0 === heights[to] > 0) return [];
      const share = heights[from] / (heights[from] - heights[to]);
      return [0, 1].map(
        (axis) => locate(start + 4 * from, axis) * (1 - share) + locate(start + 4 * to, axis) * share,
      );
    });
    keep(start, ends);
  }
  // The tree lists some primitives twice.
  return parts.sort((a, b) => a.number - b.number).filter((part, n) => part.number !== parts[n - 1]?.number);
}

/** @type {(context: CanvasRenderingContext2D, panel: Panel, parts: Part[]) => void} */
export function drawCut(context, { box: [left, top, width, height] }, parts) {
  context.save();
  context.beginPath();
  context.rect(left, top, width, height);
  context.clip();
  context.translate(left + width / 2, top + height / 2);
  context.lineWidth = LINE_PIXELS;
  for (const { ends, color } of parts) {
    context.fillStyle = context.strokeStyle = color;
    context.beginPath();
    if (ends.length === 3) {
      context.arc(ends[0], ends[1], ends[2], 0, 2 * Math.PI);
      context.fill();
    } else {
      context.moveTo(ends[0], ends[1]);
      context.lineTo(ends[2], ends[3]);
      context.stroke();
    }
  }
  context.restore();
}

/** @type {(layer: ShapeLayer, texels: Uint32Array, number: number) => Vector} */
export function findCentre(layer, texels, number) {
  let start = WORDS * layer.leaves;
  while (start < texels.length - WORDS && texels[start + 15] !== number) start += WORDS;
  return add(layer.center, [...new Float32Array(texels.buffer, 4 * start, 3)], layer.scale);
}
