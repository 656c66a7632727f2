// Loads the other modules from their text, since a notebook or a saved page has no URLs for them.

/** @import { Assets, WidgetModel } from "./types.js" */

/**
 * The views of one page share their modules, and so their GPU device and pipelines.
 * @param {Assets} assets
 * @returns {Promise<typeof import("./hosts.js")>}
 */
export function loadViewer(assets) {
  const page = /** @type {{xvoxModules?: Map<string, string>}} */ (globalThis);
  page.xvoxModules ??= new Map();
  const urls = page.xvoxModules;
  /** @type {Map<string, string>} */
  const located = new Map();

  /** @type {(name: string) => string} */
  const locate = (name) => {
    const known = located.get(name);
    if (known) return known;
    const code = assets.modules[name].replace(
      /from "\.\/([\w-]+\.js)";/g,
      (_, other) => `from "${locate(other)}";`,
    );
    const url = urls.get(code) ?? URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
    urls.set(code, url);
    located.set(name, url);
    return url;
  };
  return import(locate("hosts.js"));
}

export default {
  /** @param {{model: WidgetModel, el: HTMLElement}} context */
  async render({ model, el }) {
    return (await loadViewer(model.get("assets"))).mountWidget(model, el);
  },
};
