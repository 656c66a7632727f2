// DOM helpers. Text is only inserted as text nodes, because names come from untrusted files.

function element(tag, properties = {}, ...children) {
  const { label, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  if (label) {
    node.setAttribute("aria-label", label);
    node.title = label;
  }
  node.append(...children);
  return node;
}

function button(text, label, onclick) {
  return element("button", { type: "button", label, onclick }, text);
}

function setPressed(target, pressed) {
  target.setAttribute("aria-pressed", Boolean(pressed));
}

function menu(label, choose) {
  return element("select", { label, onchange: ({ target }) => choose(target.value || null) });
}

// `blank` is the text of the entry for "none of these", if there is one.
function fillMenu(target, values, chosen, blank, names = {}) {
  const listed = chosen && !values.includes(chosen) ? [...values, chosen] : values;
  const key = JSON.stringify([listed, blank]);
  if (target.dataset.key !== key) {
    target.dataset.key = key;
    const options = listed.map((value) => new Option(names[value] ?? value, value));
    target.replaceChildren(...(blank ? [new Option(blank, "")] : []), ...options);
  }
  target.value = chosen ?? "";
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Show enough digits to resolve a thousandth of `span`.
function formatNumber(value, span) {
  const digits = Math.ceil(Math.log10(Math.max(Math.abs(value), span) / span)) + 3;
  return String(Number(value.toPrecision(clamp(digits, 3, 15))));
}

// Size a canvas to the screen's resolution, and return a context that draws in CSS pixels.
function prepareCanvas(canvas, width, height) {
  const ratio = window.devicePixelRatio || 1;
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  const context = canvas.getContext("2d");
  context.scale(canvas.width / width, canvas.height / height);
  return context;
}

function locatePointer(target, event) {
  const box = target.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

// `begin(place, event)` may return a function, which is then called for each move of that drag.
function onDrag(target, begin, end = () => {}) {
  target.addEventListener("pointerdown", (down) => {
    const move = begin(locatePointer(target, down), down);
    if (!move) return;
    const dragging = new AbortController();
    const options = { signal: dragging.signal };
    target.setPointerCapture(down.pointerId);
    target.addEventListener("pointermove", (event) => move(locatePointer(target, event), event), options);
    target.addEventListener("lostpointercapture", () => (dragging.abort(), end()), options);
  });
}
