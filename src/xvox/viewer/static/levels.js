// One channel's window over its histogram, and the opacity curve within the window.

const LEVELS_HEIGHT = 92;
const STRIP = 12;
const MARGIN = 8;
const GRIP = 8;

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
  const xOf = (value) => MARGIN + ((value - range[0]) / (range[1] - range[0])) * (width() - 2 * MARGIN);
  const valueAt = (x) => range[0] + ((x - MARGIN) / (width() - 2 * MARGIN)) * (range[1] - range[0]);
  const floor = LEVELS_HEIGHT - STRIP - 5;
  // By the square root, since the opacities that matter are small.
  const yOf = (alpha) => floor - Math.sqrt(alpha) * (floor - 6);
  const alphaAt = (y) => clamp((floor - y) / (floor - 6), 0, 1) ** 2;
  const hasCurve = () => mode === "dvr" || mode === "lod";

  function pointOf([part, alpha]) {
    const [low, high] = channel.window;
    return [xOf(low + part * (high - low)), yOf(alpha)];
  }

  function partAt(x) {
    const [low, high] = channel.window;
    return clamp((valueAt(x) - low) / (high - low), 0, 1);
  }

  function pointNear([x, y]) {
    const near = (point) => Math.hypot(pointOf(point)[0] - x, pointOf(point)[1] - y) < GRIP;
    return hasCurve() ? channel.opacity.findIndex(near) : -1;
  }

  function drawHistogram(context) {
    const { low, high, counts } = channel.histogram;
    const tallest = Math.log1p(Math.max(...counts)) || 1;
    const step = (xOf(high) - xOf(low)) / counts.length;
    context.fillStyle = "#4b5566";
    counts.forEach((count, n) => {
      const height = (Math.log1p(count) / tallest) * (floor - 6);
      context.fillRect(xOf(low) + n * step, floor - height, step + 0.5, height);
    });
  }

  function drawWindow(context) {
    const [left, right] = channel.window.map(xOf);
    const colors = context.createLinearGradient(left, 0, Math.max(right, left + 1), 0);
    channel.colors.forEach((rgb, n) => colors.addColorStop(n / (channel.colors.length - 1), `rgb(${rgb})`));
    context.fillStyle = colors;
    context.fillRect(0, LEVELS_HEIGHT - STRIP, width(), STRIP);
    context.fillStyle = "#ffffff12";
    context.fillRect(left, 0, right - left, LEVELS_HEIGHT - STRIP);
    context.fillStyle = "#6cb6ff";
    for (const x of [left, right]) {
      context.fillRect(x - 1, 0, 2, LEVELS_HEIGHT);
      context.fillRect(x - 3, floor / 2 - 9, 6, 18);
    }
  }

  function drawCurve(context) {
    const points = channel.opacity.map(pointOf);
    context.beginPath();
    context.moveTo(0, points[0][1]);
    channel.opacity.slice(1).forEach(([part, alpha], n) => {
      const [before, from] = channel.opacity[n];
      for (let t = 0; t <= 1; t += 1 / 16) {
        context.lineTo(...pointOf([before + t * (part - before), from + t * (alpha - from)]));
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
    const context = sharpContext(canvas, width(), LEVELS_HEIGHT);
    drawHistogram(context);
    drawWindow(context);
    Object.assign(context, { fillStyle: "#ffd666", strokeStyle: "#ffd666", lineWidth: 1.5 });
    if (hasCurve()) drawCurve(context);
    if (mode === "iso") context.fillRect(xOf(channel.threshold) - 1, 0, 2, floor);
    const span = channel.window[1] - channel.window[0];
    [...channel.window, channel.threshold].forEach((value, n) => {
      if (document.activeElement !== numbers[n]) numbers[n].value = shown(value, span);
    });
  }

  function mover([x, y]) {
    const [low, high] = channel.window;
    const n = pointNear([x, y]);
    if (n >= 0) {
      return ([toX, toY]) => {
        const limits = [channel.opacity[n - 1]?.[0] ?? 0, channel.opacity[n + 1]?.[0] ?? 1];
        channel.opacity[n] = [clamp(partAt(toX), ...limits), alphaAt(toY)];
        change("opacity", channel.opacity, true);
      };
    }
    if (mode === "iso" && Math.abs(xOf(channel.threshold) - x) < GRIP) {
      return ([to]) => change("threshold", (channel.threshold = valueAt(to)), true);
    }
    if (Math.abs(xOf(low) - x) < GRIP) return ([to]) => setWindow(valueAt(to), high, true);
    if (Math.abs(xOf(high) - x) < GRIP) return ([to]) => setWindow(low, valueAt(to), true);
    return ([to]) => setWindow(low + valueAt(to) - valueAt(x), high + valueAt(to) - valueAt(x), true);
  }

  onDrag(
    canvas,
    (place) => {
      const move = mover(place);
      dragging = true;
      return (to) => (move(to), draw());
    },
    () => (dragging = false),
  );

  canvas.addEventListener("dblclick", (event) => {
    if (!hasCurve()) return;
    const place = placeIn(canvas, event);
    const n = pointNear(place);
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
