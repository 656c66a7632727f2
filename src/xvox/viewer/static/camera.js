// Cameras, and the rays that they cast. The Python twins are in geometry/camera.py and
// scene/cameras.py.

/** @import { Camera, Vector, World } from "./types.js" */
import { add, cross, distance, dot, findBounds, multiply, normalize, subtract } from "./vectors.js";

/**
 * At `depth` along `forward`, a pixel is `pixel + depth * growth` wide.
 * @typedef {Record<"eye" | "right" | "up" | "forward" | "size", Vector> & {pixel: number, growth: number}} Projection
 */

const DEFAULT_FOV = 30;
const FIT_MARGIN = 1.06;

/** @type {(fov?: number | null) => number} */
const tanHalf = (fov) => Math.tan(((fov ?? DEFAULT_FOV) * Math.PI) / 360);

/** @type {(camera: Camera, size: number[], handedness: number) => Projection} */
export function project(camera, size, handedness) {
  const forward = normalize(subtract(camera.target, camera.position));
  // Vectors are stored (z, y, x), which reverses the sign of a cross product.
  const right = normalize(cross(camera.up, forward));
  const pixel = (camera.height ?? 0) / size[1];
  const growth = pixel ? 0 : (2 * tanHalf(camera.fov)) / size[1];
  const up = cross(forward, right);
  return { eye: camera.position, right: multiply(right, handedness), up, forward, size, pixel, growth };
}

/** @type {(view: Projection, size: number[]) => Projection} */
export function resize(view, size) {
  const wider = Math.max(view.size[0] / size[0], view.size[1] / size[1]);
  return { ...view, size, pixel: view.pixel * wider, growth: view.growth * wider };
}

/** @type {(view: Projection, by: number[]) => Vector} Turns a step (right, down) into the world. */
export const toWorld = (view, by) => add(multiply(view.right, by[0]), view.up, -by[1]);

/** @type {(view: Projection, point: Vector) => Vector} Returns (right, up, depth) from the eye. */
export function toView(view, point) {
  const offset = subtract(point, view.eye);
  return [dot(offset, view.right), dot(offset, view.up), dot(offset, view.forward)];
}

/** @type {(view: Projection, at: number[]) => Projection} The one ray of a column and a row. */
export function selectPixel(view, at) {
  const aside = toWorld(view, [at[0] - (view.size[0] - 1) / 2, at[1] - (view.size[1] - 1) / 2]);
  const forward = normalize(add(view.forward, aside, view.growth));
  const right = normalize(add(view.right, forward, -dot(view.right, forward)));
  const up = normalize(add(add(view.up, forward, -dot(view.up, forward)), right, -dot(view.up, right)));
  return { ...view, eye: add(view.eye, aside, view.pixel), right, up, forward, size: [1, 1] };
}

/** @type {(points: Vector[], centre: Vector) => number} */
const findRadius = (points, centre) => Math.max(...points.map((point) => distance(point, centre)));

/** @type {(points: Vector[], side: Vector[], aspect: number) => Camera & {height: number}} */
export function fitCamera(points, [towardsEye, up], aspect) {
  const right = normalize(cross(towardsEye, up));
  const axes = [right, normalize(cross(right, towardsEye)), normalize(towardsEye)];
  const [low, high] = findBounds(
    points.map((point) => axes.map((axis) => dot(subtract(point, points[0]), axis))),
  );
  const target = axes.reduce((sum, axis, n) => add(sum, axis, (low[n] + high[n]) / 2), points[0]);
  const height = FIT_MARGIN * Math.max(high[1] - low[1], (high[0] - low[0]) / aspect);
  return { position: add(target, axes[2], 2 * findRadius(points, target)), target, up, height, fov: null };
}

/** @type {(camera: Camera, length: number, height?: number | null) => Camera} */
function withDistance({ position, target, up }, length, height = null) {
  return {
    position: add(target, normalize(subtract(position, target)), length),
    target,
    up,
    height,
    fov: null,
  };
}

/** @type {(world: World, side: Vector[], aspect: number, perspective: boolean) => Camera} */
export function aimCamera({ corners }, side, aspect, perspective) {
  const fitted = fitCamera(corners, side, aspect);
  const length = distance(fitted.position, fitted.target);
  if (!perspective) return withDistance(fitted, length, fitted.height);
  // Move back until the nearest corner fits too.
  const view = project(fitted, [1, 1], 1);
  const seen = corners.map((corner) => toView(view, corner));
  const extras = seen.map(([x, y, depth]) => Math.max(Math.abs(x) / aspect, Math.abs(y)) / tanHalf() - depth);
  return withDistance(fitted, 1.03 * (length + Math.max(...extras)));
}

/** @type {(camera: Camera, corners: Vector[]) => Camera} Objects at the target keep their size. */
export function togglePerspective(camera, corners) {
  if (camera.height !== null) return withDistance(camera, camera.height / 2 / tanHalf());
  const height = 2 * tanHalf(camera.fov) * distance(camera.position, camera.target);
  return withDistance(camera, 2 * findRadius(corners, camera.target), height);
}

/** @type {(camera: Camera, by: Vector) => Camera} */
export const translate = (camera, by) => ({
  ...camera,
  position: add(camera.position, by),
  target: add(camera.target, by),
});
