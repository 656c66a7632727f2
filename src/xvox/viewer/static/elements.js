// DOM helpers. Text is only inserted as text nodes, because names come from untrusted files.

import { clamp } from "./vectors.js";

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]> & {label?: string}} properties
 * @param {(Node | string)[]} children
 */
export function element(tag, { label, ...properties } = {}, ...children) {
  const node = document.createElement(tag);
  Object.assign(node, properties, label && { ariaLabel: label, title: label });
  node.append(...children);
  return node;
}

/** @type {(...children: (Node | string)[]) => HTMLDivElement} */
export const row = (...children) => element("div", { className: "xvox-row" }, ...children);

/** @type {(text: string, label: string, onclick: () => void) => HTMLButtonElement} */
export const button = (text, label, onclick) => element("button", { type: "button", label, onclick }, text);

/** @type {(target: HTMLElement, isPressed: boolean) => void} */
export const setPressed = (target, isPressed) => target.setAttribute("aria-pressed", String(isPressed));

/** @type {(label: string, choose: (value: string | null) => void) => HTMLSelectElement} */
export function menu(label, choose) {
  const target = element("select", { label, onchange: () => choose(target.value || null) });
  return target;
}

/**
 * @param {HTMLSelectElement} target
 * @param {string[]} values
 * @param {string | null} chosen
 * @param {string} [blank] The text of the entry for "none of these", if there is one.
 * @param {Record<string, string>} [names]
 */
export function fillMenu(target, values, chosen, blank = "", names = {}) {
  const listed = chosen && !values.includes(chosen) ? [...values, chosen] : values;
  const key = JSON.stringify([listed, blank]);
  if (target.dataset.key !== key) {
    target.dataset.key = key;
    const options = listed.map((value) => new Option(names[value] ?? value.replace(/.*:/, ""), value));
    for (const option of options) option.disabled = !values.includes(option.value);
    target.replaceChildren(...(blank ? [new Option(blank, "")] : []), ...options);
  }
  target.value = chosen ?? "";
}

/** @type {(label: string, slide: (value: number) => void, step?: number) => HTMLInputElement} From 0 to 1. */
export function slider(label, slide, step = 0.001) {
  const target = element("input", { type: "range", min: "0", max: "1", step: String(step), label });
  target.oninput = () => slide(target.valueAsNumber);
  return target;
}

/** @type {(target: HTMLInputElement, value: number) => void} The user's drag is left alone. */
export function setSlider(target, value) {
  if (!target.matches(":active")) target.value = String(value);
}

/** @type {(value: number, span: number) => string} Shows enough digits to resolve a thousandth of `span`. */
export function formatNumber(value, span) {
  const digits = Math.ceil(Math.log10(Math.max(Math.abs(value), span) / span)) + 3;
  return String(Number(value.toPrecision(clamp(digits, 4, 15))));
}

/**
 * A field that always ends up showing the value in use, even if the user types something else.
 * @param {string} label
 * @param {(value: number) => void} enter
 */
export function numberField(label, enter) {
  const root = element("input", { type: "number", step: "any", label });
  let [shown, isEdited] = ["", false];
  root.oninput = () => {
    isEdited = true;
  };
  root.onchange = root.onblur = () => {
    const typed = isEdited ? root.valueAsNumber : Number.NaN;
    isEdited = false;
    if (Number.isFinite(typed)) enter(typed);
    root.value = shown;
  };
  /** @type {(value: number, span: number) => void} */
  const show = (value, span) => {
    shown = formatNumber(value, span);
    if (!isEdited) root.value = shown;
  };
  return { root, show };
}

/**
 * Two fields for the ends of a window. An end that passes the other pushes it along.
 * @param {string} label
 * @param {(low: number, high: number) => void} enter
 */
export function rangeFields(label, enter) {
  let [low, high] = [0, 1];
  const fields = [
    numberField(`${label} low`, (value) => enter(value, value < high ? high : value + high - low)),
    numberField(`${label} high`, (value) => enter(value > low ? low : value - high + low, value)),
  ];
  /** @param {number[]} window */
  const show = (window) => {
    [low, high] = window;
    for (const [n, field] of fields.entries()) field.show(window[n], high - low);
  };
  return { root: element("span", { className: "xvox-range" }, fields[0].root, "to", fields[1].root), show };
}

/**
 * Sizes a canvas to the screen's resolution, and returns a context that draws in CSS pixels.
 * @type {(canvas: HTMLCanvasElement, width: number, height: number) => CanvasRenderingContext2D}
 */
export function prepareCanvas(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

/** @type {(target: HTMLElement, event: MouseEvent) => number[]} */
export function locatePointer(target, event) {
  const box = target.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

/** @typedef {(place: number[], event: PointerEvent) => void} Move */

/**
 * `begin` returns the function that is then called for each move of that drag.
 * @type {(target: HTMLElement, begin: (place: number[], event: PointerEvent) => Move, end?: () => void) => void}
 */
export function onDrag(target, begin, end) {
  target.addEventListener("pointerdown", (down) => {
    const move = begin(locatePointer(target, down), down);
    target.setPointerCapture(down.pointerId);
    target.onpointermove = (event) => move(locatePointer(target, event), event);
    target.onlostpointercapture = () => {
      target.onpointermove = null;
      end?.();
    };
  });
}
