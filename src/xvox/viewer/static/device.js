// The GPU device that all views of a page share, and its pipelines.

/** @import { Assets } from "./types.js" */
import { BRICK, CELL } from "./bricks.js";

/** The shaders' bindings, in the order of their numbers. */
const BINDINGS = /** @type {const} */ ([
  { buffer: { type: "uniform" } },
  { buffer: { type: "storage" } },
  { sampler: { type: "filtering" } },
  { texture: { sampleType: "uint" } },
  { texture: { sampleType: "float", viewDimension: "3d" } },
  { texture: { sampleType: "uint", viewDimension: "3d" } },
  { texture: { sampleType: "uint" } },
  { buffer: { type: "storage" } },
  { texture: { sampleType: "uint" } },
]);

/** @type {Promise<Gpu> | null} */
let opened = null;

/** @param {Assets} assets The error says why this browser cannot draw, and what would help. */
export async function openGpu(assets) {
  const known = await opened?.catch(() => null);
  if (known?.problem === "") return known;
  opened = requestGpu(assets);
  return opened;
}

/** @param {Assets} assets */
async function requestGpu(assets) {
  if (!isSecureContext) {
    throw new Error("Browsers give WebGPU only to pages on HTTPS or localhost. Use HTTPS, or an SSH tunnel.");
  }
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("This browser has no WebGPU. Turn it on, or use a recent Chrome or Edge.");
  // An upload or a growing atlas goes through buffers, whose default limit is small.
  const requiredLimits = { maxBufferSize: adapter.limits.maxBufferSize };
  return new Gpu(await adapter.requestDevice({ requiredLimits }), adapter.info, assets);
}

export class Gpu {
  /** This is empty while the device works. */
  problem = "";
  /** @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();
  #module;

  /**
   * @param {GPUDevice} device
   * @param {GPUAdapterInfo} info
   * @param {Assets} assets
   */
  constructor(device, info, assets) {
    this.device = device;
    this.uniforms = assets.uniforms;
    this.isSoftware =
      info.isFallbackAdapter || /swiftshader|llvmpipe/i.test(`${info.architecture} ${info.description}`);
    this.sampler = device.createSampler({ magFilter: "linear", minFilter: "linear" });
    const entries = BINDINGS.map((kind, binding) => ({
      binding,
      visibility: GPUShaderStage.COMPUTE,
      ...kind,
    }));
    this.layout = device.createBindGroupLayout({ entries });
    this.#module = device.createShaderModule({ code: assets.shaders });
    this.lost = device.lost.then(() => {
      this.problem ||= "The browser's graphics device was lost.";
    });
    // After an error, such as a lack of memory, pictures would be silently wrong.
    device.onuncapturederror = ({ error }) => {
      this.problem ||= `The browser's graphics device failed: ${error.message}`;
      device.destroy();
    };
  }

  /** @param {Record<string, number | boolean>} overrides */
  getPipeline(overrides) {
    const key = JSON.stringify(overrides);
    const all = Object.entries({ ...overrides, BRICK, BORDER: 1, CELL, HALF_FLOATS: true, SKIPPING: true });
    const constants = Object.fromEntries(all.map(([name, value]) => [name, Number(value)]));
    const pipeline =
      this.#pipelines.get(key) ??
      this.device.createComputePipelineAsync({
        layout: this.device.createPipelineLayout({ bindGroupLayouts: [this.layout] }),
        compute: { module: this.#module, entryPoint: "march", constants },
      });
    this.#pipelines.set(key, pipeline);
    return pipeline;
  }
}
