// Draw the picture and its annotations, and turn pointer input into events for the kernel.

const ALIGNMENTS = { l: "left", m: "center", r: "right" };
const CLICK_PIXELS = 3;

// scene/drawing.py describes the shapes.
function drawShape(context, shape) {
  const halo = shape.halo ? `${shape.halo}b0` : "transparent";
  Object.assign(context, { strokeStyle: halo, lineJoin: "round", textBaseline: "middle" });
  if (shape.line) {
    const path = new Path2D(`M${shape.line.slice(0, 2)}L${shape.line.slice(2)}`);
    context.lineWidth = shape.width + 2;
    context.stroke(path);
    Object.assign(context, { strokeStyle: shape.color, lineWidth: shape.width });
    context.stroke(path);
  } else if (shape.ramp) {
    const [left, top, width, height] = shape.box;
    const ramp = context.createLinearGradient(left, 0, left + width, 0);
    shape.ramp.forEach((color, n) => ramp.addColorStop((n + 0.5) / shape.ramp.length, color));
    Object.assign(context, { fillStyle: ramp, strokeStyle: shape.color, lineWidth: 2 });
    context.strokeRect(...shape.box);
    context.fillRect(left, top, width, height);
  } else {
    Object.assign(context, { fillStyle: shape.color, lineWidth: 3, textAlign: ALIGNMENTS[shape.anchor] });
    context.font = `${shape.size}px system-ui, sans-serif`;
    context.strokeText(shape.text, ...shape.at);
    context.fillText(shape.text, ...shape.at);
  }
}

function pictureArea(send, hover) {
  const canvas = element("canvas", { className: "xvox-picture", tabIndex: 0 });
  canvas.setAttribute("aria-label", "Volume");
  canvas.dataset.lmSuppressShortcuts = "true";
  let size = [1, 1];

  // Convert CSS pixels to the view's pixels, whose centres are whole numbers.
  const inView = ([x, y]) => [(x * size[0]) / canvas.clientWidth - 0.5, (y * size[1]) / canvas.clientHeight - 0.5];
  const under = (event) => inView(locatePointer(canvas, event));
  let start, dragged;

  onDrag(
    canvas,
    (place, down) => {
      // Without this, JupyterLab would select a range of cells.
      if (down.shiftKey) down.preventDefault();
      let last = (start = inView(place));
      dragged = false;
      return (to, event) => {
        const at = inView(to);
        dragged ||= Math.hypot(at[0] - start[0], at[1] - start[1]) > CLICK_PIXELS;
        if (!dragged) return;
        const by = [at[0] - last[0], at[1] - last[1]];
        send({ kind: "drag", start, at, by, pan: event.shiftKey || down.button !== 0 }, true);
        last = at;
      };
    },
    () => dragged || send({ kind: "click", at: start }),
  );

  canvas.addEventListener("pointermove", (event) => event.buttons || hover(under(event)));
  canvas.addEventListener("pointerleave", () => hover(null));
  canvas.addEventListener("dblclick", (event) => send({ kind: "focus", at: under(event) }));
  canvas.addEventListener("contextmenu", (event) => (event.preventDefault(), event.stopPropagation()));
  canvas.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      const notches = event.deltaY / (event.deltaMode ? 3 : 100);
      if (notches) send({ kind: "wheel", at: under(event), notches, zoom: event.ctrlKey || event.metaKey }, true);
    },
    { passive: false },
  );

  async function paint(bytes, annotations, newSize) {
    const image = await createImageBitmap(new Blob([bytes]));
    size = newSize;
    const context = prepareCanvas(canvas, ...size);
    context.drawImage(image, 0, 0, ...size);
    canvas.dataset.pixels = `${image.width}x${image.height}`;
    image.close();
    for (const shape of annotations) drawShape(context, shape);
  }

  const grip = element("div", { className: "xvox-grip", label: "Resize" });
  return { root: element("div", { className: "xvox-stage" }, canvas, grip), canvas, grip, paint };
}
