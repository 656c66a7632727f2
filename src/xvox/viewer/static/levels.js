// The window editor: one channel's window over its histogram, and the opacity curve inside it.

const LEVELS_HEIGHT = 92;
const STRIP_HEIGHT = 12;
const MARGIN = 8;
const GRAB_RADIUS = 8;

function levelsEditor(send) {
  const canvas = element("canvas", { className: "xvox-histogram", label: "Window and opacity" });
  canvas.title =
    "Drag the edges or the colour strip to set the window. Drag a point to set the opacity; " +
    "double-click to add or remove one.";
  const numbers = ["Window low", "Window high", "Threshold"].map((label) =>
    element("input", { type: "number", step: "any", label }),
  );
  const cmap = menu("Colour map", (value) => change("cmap", value));
  const reset = button("Reset", "Reset window and opacity", () => {
    for (const name of ["window", "opacity", "threshold"]) change(name, null);
  });
  const iso = element("label", {}, "surface at", numbers[2]);
  const fields = element("div", { className: "xvox-row" });
  fields.append(numbers[0], "to", numbers[1], iso, element("span", { className: "xvox-gap" }), cmap, reset);
  let channel, mode, range, dragging = false;

  function change(name, value, moving = false) {
    send({ kind: "look", channel: channel.number, name, value }, moving);
  }

  function setWindow(low, high, moving) {
    if (!(low < high)) return;
    channel.window = [low, high];
    change("window", [(low + high) / 2, high - low], moving);
  }

  const width = () => canvas.clientWidth || 1;
  const toX = (value) => MARGIN + ((value - range[0]) / (range[1] - range[0])) * (width() - 2 * MARGIN);
  const valueAt = (x) => range[0] + ((x - MARGIN) / (width() - 2 * MARGIN)) * (range[1] - range[0]);
  const floor = LEVELS_HEIGHT - STRIP_HEIGHT - 5;
  // The scale is a square root, because the opacities that matter are small.
  const toY = (alpha) => floor - Math.sqrt(alpha) * (floor - 6);
  const alphaAt = (y) => clamp((floor - y) / (floor - 6), 0, 1) ** 2;
  const hasCurve = () => mode === "dvr" || mode === "lod";

  function toPixel([part, alpha]) {
    const [low, high] = channel.window;
    return [toX(low + part * (high - low)), toY(alpha)];
  }

  function partAt(x) {
    const [low, high] = channel.window;
    return clamp((valueAt(x) - low) / (high - low), 0, 1);
  }

  function findPoint([x, y]) {
    const near = (point) => Math.hypot(toPixel(point)[0] - x, toPixel(point)[1] - y) < GRAB_RADIUS;
    return hasCurve() ? channel.opacity.findIndex(near) : -1;
  }

  function drawHistogram(context) {
    const { low, high, counts } = channel.histogram;
    const tallest = Math.log1p(Math.max(...counts)) || 1;
    const step = (toX(high) - toX(low)) / counts.length;
    context.fillStyle = "#4b5566";
    counts.forEach((count, n) => {
      const height = (Math.log1p(count) / tallest) * (floor - 6);
      context.fillRect(toX(low) + n * step, floor - height, step + 0.5, height);
    });
  }

  function drawWindow(context) {
    const [left, right] = channel.window.map(toX);
    const colors = context.createLinearGradient(left, 0, Math.max(right, left + 1), 0);
    channel.colors.forEach((rgb, n) => colors.addColorStop(n / (channel.colors.length - 1), `rgb(${rgb})`));
    context.fillStyle = colors;
    context.fillRect(0, LEVELS_HEIGHT - STRIP_HEIGHT, width(), STRIP_HEIGHT);
    context.fillStyle = "#ffffff12";
    context.fillRect(left, 0, right - left, LEVELS_HEIGHT - STRIP_HEIGHT);
    context.fillStyle = "#6cb6ff";
    for (const x of [left, right]) {
      context.fillRect(x - 1, 0, 2, LEVELS_HEIGHT);
      context.fillRect(x - 3, floor / 2 - 9, 6, 18);
    }
  }

  function drawCurve(context) {
    const points = channel.opacity.map(toPixel);
    context.beginPath();
    context.moveTo(0, points[0][1]);
    channel.opacity.slice(1).forEach(([part, alpha], n) => {
      const [before, from] = channel.opacity[n];
      for (let t = 0; t <= 1; t += 1 / 16) {
        context.lineTo(...toPixel([before + t * (part - before), from + t * (alpha - from)]));
      }
    });
    context.lineTo(width(), points.at(-1)[1]);
    context.stroke();
    for (const [x, y] of points) {
      context.beginPath();
      context.arc(x, y, 4, 0, 2 * Math.PI);
      context.fill();
    }
  }

  function draw() {
    if (!channel || !canvas.clientWidth) return;
    const context = prepareCanvas(canvas, width(), LEVELS_HEIGHT);
    drawHistogram(context);
    drawWindow(context);
    Object.assign(context, { fillStyle: "#ffd666", strokeStyle: "#ffd666", lineWidth: 1.5 });
    if (hasCurve()) drawCurve(context);
    if (mode === "iso") context.fillRect(toX(channel.threshold) - 1, 0, 2, floor);
    const span = channel.window[1] - channel.window[0];
    [...channel.window, channel.threshold].forEach((value, n) => {
      if (document.activeElement !== numbers[n]) numbers[n].value = formatNumber(value, span);
    });
  }

  function beginDrag([x, y]) {
    const [low, high] = channel.window;
    const n = findPoint([x, y]);
    if (n >= 0) {
      return ([newX, newY]) => {
        const limits = [channel.opacity[n - 1]?.[0] ?? 0, channel.opacity[n + 1]?.[0] ?? 1];
        channel.opacity[n] = [clamp(partAt(newX), ...limits), alphaAt(newY)];
        change("opacity", channel.opacity, true);
      };
    }
    if (mode === "iso" && Math.abs(toX(channel.threshold) - x) < GRAB_RADIUS) {
      return ([to]) => change("threshold", (channel.threshold = valueAt(to)), true);
    }
    if (Math.abs(toX(low) - x) < GRAB_RADIUS) return ([to]) => setWindow(valueAt(to), high, true);
    if (Math.abs(toX(high) - x) < GRAB_RADIUS) return ([to]) => setWindow(low, valueAt(to), true);
    return ([to]) => setWindow(low + valueAt(to) - valueAt(x), high + valueAt(to) - valueAt(x), true);
  }

  onDrag(
    canvas,
    (place) => {
      const move = beginDrag(place);
      dragging = true;
      return (to) => (move(to), draw());
    },
    () => (dragging = false),
  );

  canvas.addEventListener("dblclick", (event) => {
    if (!hasCurve()) return;
    const place = locatePointer(canvas, event);
    const n = findPoint(place);
    if (n < 0) channel.opacity.push([partAt(place[0]), alphaAt(place[1])]);
    else if (channel.opacity.length > 2) channel.opacity.splice(n, 1);
    change("opacity", channel.opacity.sort((a, b) => a[0] - b[0]));
    draw();
  });

  numbers[0].onchange = () => setWindow(numbers[0].valueAsNumber, channel.window[1]);
  numbers[1].onchange = () => setWindow(channel.window[0], numbers[1].valueAsNumber);
  numbers[2].onchange = () => numbers[2].value && change("threshold", numbers[2].valueAsNumber);
  new ResizeObserver(draw).observe(canvas);

  function show(controls, chosen) {
    if (dragging) return;
    [channel, mode] = [structuredClone(chosen), controls.mode];
    const { low, high } = channel.histogram;
    range = [Math.min(low, channel.window[0]), Math.max(high, channel.window[1])];
    iso.hidden = mode !== "iso";
    fillMenu(cmap, controls.choices.cmap, channel.cmap, "default colours");
    draw();
  }

  return { root: element("div", { className: "xvox-drawer" }, canvas, fields), show };
}
