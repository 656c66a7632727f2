// The three places where the viewer runs: a notebook, a tab of `xvox view`, and a saved page.

/** @import { Assets, WidgetModel } from "./types.js" */
import { element } from "./elements.js";
import { Link, readPacket } from "./link.js";
import { Viewer } from "./viewer.js";

const STILL_DELAY_MS = 400;
const NO_KERNEL_MS = 4000;

/**
 * @param {WidgetModel} model
 * @param {HTMLElement} host
 */
export function mountWidget(model, host) {
  // nbconvert's pages have widgets but no kernel. They keep the still picture.
  if (document.querySelector('script[type="application/vnd.jupyter.widget-state+json"]')) return;
  const link = new Link((request) => model.send(request));
  const viewer = new Viewer(model.get("assets"), link, readPacket(model.get("first_packet")));
  const still = model.get("still_id");
  const hider = element("style", {}, `.${still}, .jp-OutputArea-child:has(.${still}) { display: none; }`);
  let timer = 0;

  async function sendStill() {
    const picture = await viewer.picture.toBlob(viewer.state?.settings.size);
    model.send({ still: true, width: viewer.state?.settings.size[0] }, undefined, [
      await picture.arrayBuffer(),
    ]);
  }

  viewer.onPaint = () => {
    clearTimeout(timer);
    if (still && !hider.isConnected) host.append(hider);
  };
  viewer.onRest = () => {
    clearTimeout(timer);
    if (still) timer = setTimeout(sendStill, STILL_DELAY_MS);
  };
  // JupyterLab restores widgets that were saved with a notebook, although their kernel is gone.
  const watchdog = setTimeout(() => {
    const kernel = model.widget_manager?.kernel;
    if (link.hasAnswered || !(kernel === null || kernel?.status === "idle")) return;
    link.onFirstAnswer = () => host.replaceChildren(viewer.root, hider);
    viewer.onPaint = () => {};
    host.replaceChildren("This view has no kernel. Run its cell again.");
  }, NO_KERNEL_MS);

  /** @type {Parameters<WidgetModel["on"]>[1]} */
  const receive = (_, buffers) => {
    const packet = readPacket(buffers[0]);
    if (packet.client) return link.receive(packet);
    viewer.follow(packet);
    return link.ask();
  };
  model.on("msg:custom", receive);
  host.append(viewer.root);
  link.ask();
  return () => {
    clearTimeout(timer);
    clearTimeout(watchdog);
    model.off("msg:custom", receive);
    viewer.close();
    model.send({ removed: true });
  };
}

/** @param {Assets} assets */
export function mountPage(assets) {
  const embedded = document.getElementById("packet");
  const text = atob(embedded?.textContent ?? "");
  embedded?.remove();
  const bytes = new Uint8Array(text.length);
  for (let n = 0; n < text.length; n++) bytes[n] = text.charCodeAt(n);
  const link = bytes.length ? null : connectToServer();
  const viewer = new Viewer(assets, link, link ? null : readPacket(bytes));
  const still = document.querySelector("img.xvox-still");
  viewer.onPaint = () => still?.remove();
  document.querySelector("main")?.append(viewer.root);
  link?.ask();
}

function connectToServer() {
  const link = new Link(async (request) => {
    let packet;
    try {
      const response = await fetch(location.href, { method: "POST", body: JSON.stringify(request) });
      if (!response.ok) throw new Error(response.statusText);
      packet = readPacket(new Uint8Array(await response.arrayBuffer()));
    } catch {
      const error = "xvox view has stopped, so no more detail will arrive. Start it again.";
      packet = { items: [], client: link.client, error };
    }
    link.receive(packet);
  });
  return link;
}
