// The clip editor: a pair of sliders for each world axis, and a slider for each cut plane.

/** @import { ClipBox, ClipPart, Send, State, Vector } from "./types.js" */
import { button, element, formatNumber, row, setSlider, slider } from "./elements.js";
import { AXES, layOut } from "./layout.js";
import { add, dot, findBounds, normalize, range } from "./vectors.js";

const MAX_CUTS = 6; // The box has the other six of the shaders' planes.

/** @param {Send} send */
export function makeClipEditor(send) {
  /** @type {State} */
  let state;
  const listCuts = () => state.settings.clip.filter((part) => Array.isArray(part));
  const listBoxes = () => state.settings.clip.filter((part) => !Array.isArray(part));
  /** @type {(value: ClipPart[], isMoving?: boolean) => void} */
  const setClip = (value, isMoving) => send({ kind: "set", name: "clip", value }, isMoving);

  const axes = AXES.map((axis) => {
    const ends = ["from", "to"].map((end) => slider(`Clip ${axis} ${end}`, moveBox));
    const text = element("span", { className: "xvox-figure" });
    return { ends, text, root: row(axis, element("span", { className: "xvox-pair" }, ...ends), text) };
  });

  function moveBox() {
    const [lows, highs] = findBounds(state.world.corners);
    /** @type {ClipBox} */
    const box = {};
    axes.forEach(({ ends }, n) => {
      const shares = ends.map((end) => end.valueAsNumber).sort((a, b) => a - b);
      const values = shares.map((share, end) =>
        share === end ? null : lows[n] + share * (highs[n] - lows[n]),
      );
      if (values.some((value) => value !== null)) box[AXES[n]] = values;
    });
    setClip([box, ...listBoxes().slice(1), ...listCuts()], true);
  }

  /** @param {Vector[]} cut Returns how far along its normal the scene begins and ends. */
  function findSpan([, normal]) {
    const heights = state.world.corners.map((corner) => dot(corner, normalize(normal)));
    return [Math.min(...heights), Math.max(...heights)];
  }

  /** @type {(number: number, share: number) => void} */
  function moveCut(number, share) {
    const cuts = listCuts();
    const [[point, normal], [low, high]] = [cuts[number], findSpan(cuts[number])];
    const moved = add(point, normalize(normal), low + share * (high - low) - dot(point, normalize(normal)));
    setClip([...listBoxes(), ...cuts.with(number, [moved, normal])], true);
  }

  function addCut() {
    const main = layOut(state).at(-1);
    if (!main) return;
    // A second cut that faces the same way replaces the first.
    const others = listCuts().filter(([, normal]) => dot(normalize(normal), main.view.forward) < 0.999);
    setClip([...listBoxes(), ...others.slice(1 - MAX_CUTS), [main.camera.target, main.view.forward]]);
  }

  const cuts = range(2 * MAX_CUTS).map((n) => {
    const depth = slider(`Depth of cut ${n + 1}`, (share) => moveCut(n, share));
    depth.className = "xvox-gap";
    const remove = button("✕", `Remove cut ${n + 1}`, () =>
      setClip([...listBoxes(), ...listCuts().toSpliced(n, 1)]),
    );
    return { depth, root: row(`cut ${n + 1}`, depth, remove) };
  });
  const cutter = button("Cut away the near half", "Cut away the near half", addCut);
  const actions = row(
    cutter,
    element("span", { className: "xvox-gap" }),
    button("Reset", "Remove all clipping", () => setClip([])),
  );

  /** @param {State} latest */
  function show(latest) {
    state = latest;
    const [lows, highs] = findBounds(state.world.corners);
    const box = /** @type {ClipBox} */ (listBoxes()[0] ?? {});
    axes.forEach(({ ends, text }, n) => {
      const values = [box[AXES[n]]?.[0] ?? lows[n], box[AXES[n]]?.[1] ?? highs[n]];
      if (!ends.some((end) => end.matches(":active"))) {
        for (const [end, target] of ends.entries())
          setSlider(target, (values[end] - lows[n]) / (highs[n] - lows[n]));
      }
      text.textContent = values.map((value) => formatNumber(value, highs[n] - lows[n])).join(" to ");
    });
    cuts.forEach(({ depth, root }, n) => {
      const cut = listCuts()[n];
      root.hidden = !cut;
      if (!cut) return;
      const [low, high] = findSpan(cut);
      setSlider(depth, (dot(cut[0], normalize(cut[1])) - low) / (high - low));
    });
    cutter.disabled = state.settings.mode === "slices";
  }

  const lines = [...axes, ...cuts].map(({ root }) => root);
  return { root: element("div", { className: "xvox-drawer" }, ...lines, actions), show };
}
