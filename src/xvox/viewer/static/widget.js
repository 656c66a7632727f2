// The widget's entry point. It merges input events, and has one request to the kernel in flight.

const AT_REST_MS = 150;
const PLAYBACK_MS = 100;
const NO_ANSWER_MS = 8000;

// Combine two events of the same gesture or control into one. Return null if both are needed.
function mergeEvents(before, event) {
  const same = ["kind", "name", "channel", "pan", "zoom"].every((key) => before?.[key] === event[key]);
  if (!same) return null;
  if (event.kind === "drag" && String(before.start) === String(event.start)) {
    return { ...event, by: event.by.map((part, n) => part + before.by[n]) };
  }
  if (event.kind === "wheel") return { ...event, notches: before.notches + event.notches };
  return ["set", "look", "box"].includes(event.kind) ? event : null;
}

function render({ model, el }) {
  const client = Math.random().toString(36).slice(2);
  let events = [], pointer, controls, timer, watchdog;
  let first = true, waiting = false, wanted = true, playing = false, removed = false;
  let movedAt = -Infinity, steppedAt = 0;

  const picture = pictureArea(send, hover);
  const bar = controlBar(send, setPlaying);
  const readout = element("span", { className: "xvox-readout" });
  const status = element("span", { className: "xvox-status" });
  const problem = element("div", { className: "xvox-problem", hidden: true });
  const footer = element("div", { className: "xvox-footer" }, readout, status);
  const root = element("div", { className: "xvox" }, picture.root, bar.root, footer, problem);
  el.append(root);

  function send(event, moving = false) {
    const joined = mergeEvents(events.at(-1), event);
    if (joined) events.pop();
    events.push(joined ?? event);
    if (moving) movedAt = performance.now();
    ask();
  }

  function hover(place) {
    pointer = place;
    if (place) ask();
    else readout.textContent = controls?.title ?? "";
  }

  function setPlaying(on) {
    bar.showPlaying((playing = on));
    ask();
  }

  function ask() {
    wanted = true;
    if (waiting || removed) return;
    clearTimeout(timer);
    const moving = performance.now() - movedAt < AT_REST_MS;
    const request = { client, first, events, moving, playing, ratio: window.devicePixelRatio };
    if (pointer && !moving) request.hover = pointer;
    [events, pointer, first, waiting, wanted] = [[], null, false, true, false];
    root.dataset.state = moving ? "moving" : "working";
    watchdog = setTimeout(() => (status.textContent = "waiting for the kernel"), NO_ANSWER_MS);
    model.send(request);
  }

  function show(reply) {
    if (reply.controls) {
      controls = reply.controls;
      root.style.width = `${controls.size[0]}px`;
      picture.canvas.style.aspectRatio = controls.size.join(" / ");
      bar.show(controls);
    }
    if (reply.hover !== undefined || !readout.textContent) {
      readout.textContent = (picture.canvas.matches(":hover") && reply.hover) || (controls?.title ?? "");
    }
    status.textContent = reply.status?.text ?? "";
    problem.textContent = reply.ended ?? reply.status?.error ?? "";
    problem.hidden = !problem.textContent;
  }

  function scheduleNext(reply) {
    const resting = AT_REST_MS - (performance.now() - movedAt);
    if (wanted) ask();
    else if (!reply.more) root.dataset.state = "idle";
    else if (resting > 0) timer = setTimeout(ask, resting + 1);
    else if (!(playing && reply.settled)) ask();
    else timer = setTimeout(step, PLAYBACK_MS - (performance.now() - steppedAt));
  }

  function step() {
    steppedAt = performance.now();
    send({ kind: "set", name: "time", value: (controls.time.index + 1) % controls.time.count });
  }

  async function receive(reply, buffers) {
    if (reply.nudge) return ask();
    try {
      if (buffers?.length) await picture.paint(buffers[0], reply.annotations, reply.size);
      show(reply);
    } finally {
      if (reply.client === client) {
        clearTimeout(watchdog);
        waiting = false;
        if (playing && reply.settled && performance.now() - steppedAt > PLAYBACK_MS) step();
        else scheduleNext(reply);
      }
    }
  }

  onDrag(picture.grip, (_, down) => {
    const before = [picture.canvas.clientWidth, picture.canvas.clientHeight];
    return (_, event) => {
      const moved = [event.clientX - down.clientX, event.clientY - down.clientY];
      const size = before.map((side, n) => Math.round(clamp(side + moved[n], 160, 4096)));
      send({ kind: "set", name: "size", value: size }, true);
    };
  });

  // The pixel ratio changes when, for example, the window moves to another screen.
  function watchPixelRatio() {
    const query = matchMedia(`(resolution: ${window.devicePixelRatio}dppx)`);
    query.addEventListener("change", () => removed || (ask(), watchPixelRatio()), { once: true });
  }

  model.on("msg:custom", receive);
  watchPixelRatio();
  ask();
  return () => {
    removed = true;
    model.off("msg:custom", receive);
  };
}

export default { render };
