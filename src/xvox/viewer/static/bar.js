// The control bar and its drawers.

const MODE_NAMES = {
  dvr: "Volume",
  mip: "Maximum",
  minip: "Minimum",
  mean: "Mean",
  iso: "Surface",
  slices: "Slices",
  lod: "Levels",
};

function controlBar(send, setPlaying) {
  let controls, edited = 0; // `edited` is the channel that the window editor shows.
  const set = (name) => (value, moving) => send({ kind: "set", name, value }, moving);
  const mode = menu("Mode", set("mode"));
  const camera = menu("View", set("camera"));
  const preset = menu("CT preset", set("preset"));
  const switches = Object.entries({ perspective: "Perspective", shading: "Light", slices: "Slices" }).map(
    ([name, text]) => [name, button(text, text, () => set(name)(!controls[name]))],
  );
  const editors = { Window: levelsEditor(send), Clip: clipEditor(send) };
  const openers = Object.entries(editors).map(([name, { root }]) => {
    root.hidden = true;
    const opener = button(`${name} ▾`, name, () => open(root.hidden ? name : null));
    return [name, opener];
  });

  function open(wanted) {
    for (const [name, opener] of openers) {
      editors[name].root.hidden = name !== wanted;
      setPressed(opener, name === wanted);
    }
  }

  const chips = element("div", { className: "xvox-row" });
  const play = button("▶", "Play", () => setPlaying(play.getAttribute("aria-pressed") !== "true"));
  const slider = element("input", { type: "range", min: 0, label: "Time", className: "xvox-gap" });
  slider.oninput = () => set("time")(slider.valueAsNumber, true);
  const stamp = element("span", { className: "xvox-figure" });
  const timeline = element("div", { className: "xvox-row", hidden: true }, play, slider, stamp);

  function chip({ number, name, color, shown }) {
    const box = element("input", { type: "checkbox", checked: shown, label: `Show ${name}` });
    box.style.accentColor = color;
    box.onclick = (event) => (event.preventDefault(), send({ kind: "toggle", channel: number }));
    const text = button(name, `Adjust ${name}`, () => {
      edited = number;
      if (!shown) send({ kind: "toggle", channel: number });
      open("Window");
      show(controls);
    });
    setPressed(text, number === edited);
    return element("span", { className: "xvox-chip" }, box, text);
  }

  function show(latest) {
    controls = latest;
    const { choices, channels, time } = controls;
    fillMenu(mode, choices.mode, controls.mode, null, MODE_NAMES);
    fillMenu(camera, choices.camera, controls.camera, "View…");
    fillMenu(preset, choices.preset, controls.preset, "CT…");
    for (const [name, target] of switches) setPressed(target, controls[name]);
    const visible = channels.filter((channel) => channel.shown);
    const chosen = visible.find((channel) => channel.number === edited) ?? visible[0];
    editors.Window.show(controls, chosen);
    editors.Clip.show(controls);
    chips.hidden = channels.length < 2;
    const key = JSON.stringify([chosen.number, channels.map((channel) => [channel.name, channel.shown])]);
    if (chips.dataset.key !== key) {
      edited = chosen.number;
      chips.dataset.key = key;
      chips.replaceChildren(...channels.map(chip));
    }
    timeline.hidden = time.count < 2;
    slider.max = time.count - 1;
    if (!slider.matches(":active")) slider.value = time.index;
    stamp.textContent = `${time.text}  (${time.index + 1}/${time.count})`;
  }

  function showPlaying(playing) {
    setPressed(play, playing);
    play.textContent = playing ? "❚❚" : "▶";
  }

  const main = element("div", { className: "xvox-row" }, mode, camera, preset);
  main.append(...switches.map(([, toggle]) => toggle));
  main.append(element("span", { className: "xvox-row xvox-last" }, ...openers.map(([, opener]) => opener)));
  const drawers = Object.values(editors).map((editor) => editor.root);
  const root = element("div", { className: "xvox-bar" }, main, chips, timeline, ...drawers);
  return { root, show, showPlaying };
}
