// Building blocks. Text only ever goes in as text nodes, since names come from files.

function element(tag, properties = {}, ...children) {
  const { label, ...rest } = properties;
  const made = Object.assign(document.createElement(tag), rest);
  if (label) {
    made.setAttribute("aria-label", label);
    made.title = label;
  }
  made.append(...children);
  return made;
}

function button(text, label, onclick) {
  return element("button", { type: "button", label, onclick }, text);
}

function press(target, pressed) {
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

// Enough digits to tell apart a thousandth of `span`.
function shown(value, span) {
  const digits = Math.ceil(Math.log10(Math.max(Math.abs(value), span) / span)) + 3;
  return String(Number(value.toPrecision(clamp(digits, 3, 15))));
}

// A canvas's context in CSS pixels, with as many real ones as the screen has.
function sharpContext(canvas, width, height) {
  const ratio = window.devicePixelRatio || 1;
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  const context = canvas.getContext("2d");
  context.scale(canvas.width / width, canvas.height / height);
  return context;
}

function placeIn(target, event) {
  const box = target.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

// `begin(place, event)` may return a function, which is then called for each move of that drag.
function onDrag(target, begin, end = () => {}) {
  target.addEventListener("pointerdown", (down) => {
    const move = begin(placeIn(target, down), down);
    if (!move) return;
    const dragging = new AbortController();
    const options = { signal: dragging.signal };
    target.setPointerCapture(down.pointerId);
    target.addEventListener("pointermove", (event) => move(placeIn(target, event), event), options);
    target.addEventListener("lostpointercapture", () => (dragging.abort(), end()), options);
  });
}
