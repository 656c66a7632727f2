// Arithmetic on short arrays of numbers.

/** @import { Matrix, Vector } from "./types.js" */

/** @type {(a: Vector, b: Vector, times?: number) => Vector} Returns `a + b * times`. */
export const add = (a, b, times = 1) => a.map((part, n) => part + b[n] * times);

/** @type {(a: Vector, b: Vector) => Vector} */
export const subtract = (a, b) => add(a, b, -1);

/** @type {(a: Vector, factor: number) => Vector} */
export const multiply = (a, factor) => a.map((part) => part * factor);

/** @type {(a: Vector, b: Vector) => number} If `b` is longer, its other parts are ignored. */
export const dot = (a, b) => a.reduce((sum, part, n) => sum + part * b[n], 0);

/** @type {(a: Vector, b: Vector) => Vector} */
export const cross = (a, b) => [
  a[1] * b[2] - a[2] * b[1],
  a[2] * b[0] - a[0] * b[2],
  a[0] * b[1] - a[1] * b[0],
];

/** @type {(a: Vector) => number} */
export const norm = (a) => Math.hypot(...a);

/** @type {(a: Vector, b: Vector) => number} */
export const distance = (a, b) => norm(subtract(a, b));

/** @type {(a: Vector) => Vector} */
export const normalize = (a) => multiply(a, 1 / norm(a));

/** @type {(matrix: Matrix, vector: Vector) => Vector} */
export const transformVector = (matrix, vector) => matrix.map((row) => dot(vector, row));

/** @type {(matrix: Matrix, point: Vector) => Vector} */
export const transformPoint = (matrix, point) => matrix.map((row) => dot(point, row) + row[3]);

/** @type {(value: number, low: number, high: number) => number} */
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** @type {(points: Vector[]) => Vector[]} Returns the lowest and the highest corner of their box. */
export const findBounds = (points) =>
  [Math.min, Math.max].map((pick) => points[0].map((_, n) => pick(...points.map((point) => point[n]))));

/** @type {(count: number) => number[]} */
export const range = (count) => [...Array(count).keys()];
