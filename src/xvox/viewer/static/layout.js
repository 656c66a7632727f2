// Lays the picture out as panels. The Python twin is scene/panels.py.

/** @import { Projection } from "./camera.js" */
/** @import { Box, Camera, ClipPart, State, Vector } from "./types.js" */
import { aimCamera, fitCamera, project, toView } from "./camera.js";
import { add, dot, multiply, normalize, range, subtract } from "./vectors.js";

/**
 * @typedef {object} Panel
 * @property {number | null} slice Its position among the slices, or null for the 3-D view.
 * @property {Camera} camera
 * @property {Projection} view
 * @property {Box} box
 * @property {number} pixel The width of a pixel in the world, at the depth of the camera's target.
 */

export const AXES = ["z", "y", "x"];

/** @type {(state: State) => Panel[]} The 3-D panel, if there is one, comes last. */
export function layOut(state) {
  const { settings, world } = state;
  const hasVolume = settings.mode !== "slices";
  const sides = settings.slices || !hasVolume ? world.slices : [];
  const height = Math.max(settings.size[1] - state.legend.box[3], 2);
  const boxes = arrangeBoxes(settings.size[0], height, sides.length + Number(hasVolume));
  const cameras = aimSlices(state, sides, boxes);
  if (hasVolume) {
    const [, , width, tall] = boxes[sides.length];
    const named = world.cameras[settings.camera ?? ""];
    cameras.push(named ? aimCamera(world, named, width / tall, settings.perspective) : state.camera);
  }
  return cameras.map((camera, n) => {
    const view = project(camera, boxes[n].slice(2), world.handedness);
    const pixel = view.pixel + view.growth * toView(view, camera.target)[2];
    return { slice: n < sides.length ? n : null, camera, view, box: boxes[n], pixel };
  });
}

/** @type {(width: number, height: number, count: number) => Box[]} */
function arrangeBoxes(width, height, count) {
  /** @type {(shape: number[]) => number} */
  const measure = ([across, down]) => Math.floor(Math.min(width / across, height / down));
  const shapes = [[count, 1], [1, count], ...(count > 2 ? [[2, 2]] : [])];
  const [columns, rows] = shapes.reduce((best, shape) => (measure(shape) > measure(best) ? shape : best));
  return range(count).map((n) => {
    const [left, right] = [0, 1].map((end) => Math.floor((width * ((n % columns) + end)) / columns));
    const [top, bottom] = [0, 1].map((end) => Math.floor((height * (Math.floor(n / columns) + end)) / rows));
    return [left, top, right - left, bottom - top];
  });
}

/** @type {(state: State, sides: Vector[][], boxes: Box[]) => Camera[]} They share one scale. */
function aimSlices({ settings: { position, zoom }, world }, sides, boxes) {
  const fitted = sides.map((side, n) => fitCamera(world.corners, side, boxes[n][2] / boxes[n][3]));
  const pixel = Math.max(...fitted.map((camera, n) => camera.height / boxes[n][3])) / zoom;
  return sides.map(([towardsEye, up], n) => {
    const middle = zoom > 1 ? position : fitted[0].target;
    const eye = add(middle, towardsEye, dot(subtract(position, middle), towardsEye));
    const height = pixel * boxes[n][3];
    return { position: eye, target: add(eye, towardsEye, -height), up, height, fov: null };
  });
}

/** @type {(panels: Panel[], at: number[]) => Panel | undefined} */
export const findPanel = (panels, at) =>
  panels.find(({ box }) => at.every((part, n) => part - box[n] >= -0.5 && part - box[n] < box[n + 2] - 0.5));

/** @type {(box: Box, factor: number) => Box} */
export function scaleBox([left, top, width, height], factor) {
  const [x, y, right, bottom] = [left, top, left + width, top + height].map((end) =>
    Math.round(end * factor),
  );
  return [x, y, Math.max(right - x, 1), Math.max(bottom - y, 1)];
}

/** @type {(clip: ClipPart[]) => Vector[]} A point is kept if `dot(point, plane) + plane[3] >= 0`. */
export function listPlanes(clip) {
  return clip.flatMap((part) => {
    if (Array.isArray(part)) {
      const normal = normalize(part[1]);
      return [[...normal, -dot(normal, part[0])]];
    }
    return Object.entries(part).flatMap(([axis, ends]) => {
      const normal = AXES.map((name) => Number(name === axis));
      const [low, high] = ends.includes(null) ? ends : ends.toSorted((a, b) => Number(a) - Number(b));
      return [
        ...(low === null ? [] : [[...normal, -low]]),
        ...(high === null ? [] : [[...multiply(normal, -1), high]]),
      ];
    });
  });
}
