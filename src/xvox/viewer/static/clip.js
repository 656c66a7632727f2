// The clip editor: a pair of sliders for each world axis, and a button that cuts facing the camera.

const CLIP_STEPS = 1000;

function clipEditor(send) {
  let bounds;
  const rows = ["z", "y", "x"].map((axis) => {
    const ends = ["from", "to"].map((end) =>
      element("input", { type: "range", min: 0, max: CLIP_STEPS, label: `Clip ${axis} ${end}` }),
    );
    const text = element("span", { className: "xvox-figure" });
    const pair = element("span", { className: "xvox-pair" }, ...ends);
    return { axis, ends, text, root: element("div", { className: "xvox-row" }, axis, pair, text) };
  });

  function readSlider(axis, slider) {
    const [low, high] = bounds[axis];
    return low + (slider.valueAsNumber / CLIP_STEPS) * (high - low);
  }

  function sendBox() {
    const box = {};
    for (const { axis, ends } of rows) {
      const [from, to] = [...ends].sort((a, b) => a.valueAsNumber - b.valueAsNumber);
      const open = [from.valueAsNumber === 0, to.valueAsNumber === CLIP_STEPS];
      if (open.includes(false)) box[axis] = [from, to].map((end, n) => (open[n] ? null : readSlider(axis, end)));
    }
    send({ kind: "box", value: box }, true);
  }

  for (const { ends } of rows) for (const end of ends) end.oninput = sendBox;
  const cuts = element("span", { className: "xvox-figure xvox-gap" });
  const actions = element(
    "div",
    { className: "xvox-row" },
    button("Cut away the near half", "Cut away the near half", () => send({ kind: "cut" })),
    cuts,
    button("Reset", "Remove all clipping", () => send({ kind: "unclip" })),
  );

  function show(controls) {
    bounds = controls.bounds;
    for (const { axis, ends, text } of rows) {
      const [low, high] = bounds[axis];
      const values = [controls.box[axis]?.[0] ?? low, controls.box[axis]?.[1] ?? high];
      if (!ends.some((end) => end.matches(":active"))) {
        ends.forEach((end, n) => (end.value = ((values[n] - low) / (high - low)) * CLIP_STEPS));
      }
      text.textContent = values.map((value) => formatNumber(value, high - low)).join(" to ");
    }
    cuts.textContent = controls.cuts ? `${controls.cuts} cut${controls.cuts > 1 ? "s" : ""}` : "";
  }

  return { root: element("div", { className: "xvox-drawer" }, ...rows.map((row) => row.root), actions), show };
}
