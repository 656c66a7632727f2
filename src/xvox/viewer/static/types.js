// The types that several modules share. Only the type checker reads this file.
// Vectors are (z, y, x) in the world and (k, j, i) in a volume, as in Python.

/** @typedef {number[]} Vector */
/** @typedef {Vector[]} Matrix The three upper rows of an affine. */
/** @typedef {number[]} Box Left, top, width and height, in the view's pixels. */
/** @typedef {number[][]} Curve Points of (windowed value, alpha). */
/** @typedef {Record<string, (number | null)[]>} ClipBox */
/** @typedef {ClipBox | Vector[]} ClipPart A box, or a plane as a point and a normal. */

/**
 * @typedef {object} Camera
 * @property {Vector} position
 * @property {Vector} target
 * @property {Vector} up
 * @property {number | null} height Only an orthographic camera has one.
 * @property {number | null} fov
 */

/**
 * A view, as viewer/description.py describes it. It is never changed in place.
 * @typedef {object} State
 * @property {Settings} settings
 * @property {Camera} camera Used unless `settings.camera` is a name.
 * @property {{camera: Camera, position: Vector, zoom: number}} home
 * @property {World} world
 * @property {{stamps: string[], notes: string[][][], overlays: (number | null)[][]}} times
 * @property {ImageLayer} image
 * @property {OverlayLayer[]} overlays
 * @property {{sources: Source[], time_count: number, finest: number, palette: Palette} | null} labels
 * @property {ShapeLayer[]} shapes
 * @property {(string[] | null)[]} point_names
 * @property {{shapes: Shape[], box: Box}} legend
 * @property {Record<string, string>} color_maps
 */

/**
 * @typedef {object} Settings
 * @property {string} mode
 * @property {string | null} camera A name, "given", or null for the default camera.
 * @property {boolean} perspective
 * @property {boolean} shading
 * @property {boolean} annotations
 * @property {boolean} slices
 * @property {boolean} show_image
 * @property {boolean} label_outlines
 * @property {number} label_opacity
 * @property {string[] | null} show_labels
 * @property {Record<string, string>} label_colors
 * @property {number} zoom
 * @property {number} time
 * @property {number} memory
 * @property {number | null} level
 * @property {string | null} preset
 * @property {string} renderer
 * @property {number[]} size
 * @property {Vector} position
 * @property {number[]} background RGBA from 0 to 1.
 * @property {ClipPart[]} clip
 * @property {number[]} channels
 */

/**
 * @typedef {object} World
 * @property {string} title
 * @property {Vector[]} corners Eight for each layer, beginning with the image's.
 * @property {number} handedness
 * @property {Matrix} to_voxel
 * @property {number} finest The image's finest spacing, which the shaders count as 1.
 * @property {number} longest The voxels along the image's longest side.
 * @property {string} units
 * @property {[string, number][]} bar_units Names and sizes, the largest first.
 * @property {[string, Vector][]} sides
 * @property {Vector[][]} slices For each, the direction towards the eye, and up.
 * @property {Record<string, Vector[]>} cameras The same for each named camera.
 * @property {{text: string, letter: string, alarm: string, halo: string}} ink
 * @property {string[]} level_colors
 * @property {string} preview_note
 */

/**
 * A pyramid. A position `p` in level 0 is `p * scale + shift` in another level.
 * @typedef {object} Source
 * @property {string} name
 * @property {Matrix} to_world
 * @property {Matrix} to_voxel Voxel n spans n to n + 1.
 * @property {boolean} is_preview
 * @property {boolean} is_integer
 * @property {boolean} is_plane True if it has only the pixels of one slice.
 * @property {Record<"shape" | "scale" | "shift" | "counts" | "spacing", Vector>[] & {refinable: number}[]} levels
 */

/** @typedef {{window: number[], cmap: string | null, colors: string, gamma: number}} Colors */
/** @typedef {Colors & {opacity: Curve, threshold: number}} Look */
/** @typedef {{flat: Look, solid: Look}} Looks For slices and projections, and for 3-D. */
/** @typedef {{colors: string, stated: string[], names: Record<string, string>}} Palette */

/**
 * A channel has a palette if it shows labels. A hidden channel may have no looks yet.
 * @typedef {object} ImageChannel
 * @property {number} number
 * @property {string} name
 * @property {string} color
 * @property {Looks} [looks]
 * @property {{low: number, high: number, counts: number[]}} [histogram]
 * @property {Palette} [palette]
 * @property {number | null} [alpha]
 */

/**
 * @typedef {object} ImageLayer
 * @property {Source[]} sources One, or one for each slice.
 * @property {number} time_count
 * @property {number} channel_count
 * @property {ImageChannel[]} channels
 * @property {boolean} is_rgb
 * @property {boolean} is_labels
 * @property {boolean} projects_dvr
 * @property {Record<string, Looks>} presets
 */

/**
 * @typedef {object} OverlayLayer
 * @property {string} name
 * @property {Source[]} sources
 * @property {boolean} visible
 * @property {number} opacity Multiplies `alphas`.
 * @property {Curve[]} alphas For slices and projections, and for 3-D.
 * @property {number} finest
 * @property {number} threshold
 * @property {boolean} may_be_signed
 * @property {boolean} is_nearest
 * @property {Colors} [look]
 * @property {boolean} [is_diverging] True for the default colours of signed values.
 * @property {Palette} [palette]
 */

/**
 * render/hierarchy.py describes the texels, which come in `parts`.
 * @typedef {object} ShapeLayer
 * @property {string} name
 * @property {string[]} parts
 * @property {boolean} is_points
 * @property {boolean} visible
 * @property {number} opacity
 * @property {string | null} color
 * @property {string} own_color
 * @property {number} leaves
 * @property {number} leaf_size
 * @property {Vector} center
 * @property {number} scale
 */

/**
 * Text, a line or a ramp of colours, as scene/drawing.py describes them.
 * @typedef {object} Shape
 * @property {string} color
 * @property {string} [halo]
 * @property {string} [text]
 * @property {number[]} [at]
 * @property {string} [anchor]
 * @property {number} [size]
 * @property {number[]} [line]
 * @property {number} [width]
 * @property {string[]} [ramp]
 * @property {Box} [box]
 * @property {string[] | null} [owner] The kind and the name of the layer that has these colours.
 * @property {boolean} [is_tick]
 */

/**
 * A brick or a part of a shape, still compressed. viewer/packets.py describes it.
 * @typedef {object} Item
 * @property {string} name
 * @property {Uint8Array<ArrayBuffer>} data
 * @property {number} bytes
 * @property {number} width The bytes of a code.
 * @property {number} top The highest code.
 * @property {number} offset
 * @property {number} scale
 * @property {boolean} [is_labels]
 * @property {boolean} [is_exact]
 * @property {boolean} [has_nan]
 * @property {number[]} [clipped] Values beyond these two were moved onto them.
 */

/**
 * What a renderer says about its picture.
 * @typedef {object} Report
 * @property {number[]} levels
 * @property {boolean} is_preview
 * @property {boolean} is_limited True if the atlas is too small for the view.
 * @property {number} loading
 * @property {string[]} errors
 * @property {string} [notice]
 */

/**
 * @typedef {object} Pick
 * @property {Vector} position
 * @property {string[][]} value A name and a value for each channel.
 * @property {string[][]} overlays
 * @property {string} label
 * @property {string | null} label_name
 * @property {string | null} layer
 * @property {number | null} point
 * @property {string | null} point_name
 */

/**
 * @typedef {object} Packet
 * @property {Item[]} items
 * @property {string} [client] A packet without one tells every browser of a change in Python.
 * @property {Partial<State>} [description] Only the parts that have changed.
 * @property {boolean} [has_changed]
 * @property {Record<string, string>} [failed]
 * @property {Report & {has_more: boolean, is_settled: boolean}} [frame]
 * @property {Pick | null} [pick]
 * @property {{can_draw: boolean, problem?: string}} [kernel]
 * @property {string} [network]
 * @property {string} [error]
 * @property {string} [left_out]
 */

/**
 * @typedef {{kind: "set", name: string, value: any}
 *   | {kind: "look", channel: number, name: string, value: any}
 *   | {kind: "style", layer: string, value: Record<string, any>}} ViewEvent
 */
/** @typedef {(event: ViewEvent, isMoving?: boolean) => void} Send */

/** @typedef {{size: number, fields: Record<string, Struct & {offset: number, is_float: boolean}>}} Struct */
/** @typedef {{modules: Record<string, string>, shaders: string, uniforms: Struct}} Assets */

/**
 * The part of anywidget's model that is used.
 * @typedef {object} WidgetModel
 * @property {(name: string) => any} get
 * @property {(message: object, callbacks?: undefined, buffers?: ArrayBuffer[]) => void} send
 * @property {(name: string, listener: (message: any, buffers: DataView<ArrayBuffer>[]) => unknown) => void} on
 * @property {WidgetModel["on"]} off
 * @property {{kernel?: {status: string} | null}} [widget_manager]
 */

export {};
