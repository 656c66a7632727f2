// The uniforms of one frame, which raycast.py fills in, and the ray of each pixel.
//
// A layer's voxel space is that of its level 0. It is ordered (i, j, k); voxel n spans n to n + 1.
// View space has the world directions (right, up, forward), in units of the image's finest spacing.

// The layers are the image, then the overlays, and then the labels.
const IMAGE = 0u;
override LABELS: u32;
const MAX_OVERLAYS = 8u;
const MAX_LAYERS = MAX_OVERLAYS + 2u;
const MAX_LEVELS = 64;
const MAX_PLANES = 12;
const MAX_CHANNELS = 8;
const FAR = 1e30;

// `point * scale + shift` converts from voxel space to the level's own voxels.
struct Level {
    scale: vec3f,
    shift: vec3f,
    last_brick: vec3f,
}

struct Layer {
    view_to_voxel: mat3x3f,
    eye: vec3f,
    base_level: u32,  // lookups start here: the coarsest level with a page that is not refined
    shape: vec3f,
    coarsest_level: u32,
    hidden: vec2f,  // an overlay's windowed values between these two are invisible
    mirror: f32,    // an overlay's windowed value w is as strong as `mirror - w`
    levels: array<Level, MAX_LEVELS>,
}

// A set of spheres or triangles. `nodes` and `primitives` are their first texels.
struct Shape {
    view_to_shape: mat3x3f,
    eye: vec3f,
    is_spheres: u32,
    nodes: u32,
    primitives: u32,
    leaves: u32,
    leaf_size: u32,
    color: vec3f,  // replaces the primitives' colours, unless it is negative
    opacity: f32,
}

struct Frame {
    background: vec4f,  // like every colour with an alpha here, it is premultiplied
    size: vec2u,
    pixel: f32,         // a pixel's width at the eye; 0 in perspective
    pixel_growth: f32,  // the width that a pixel gains per unit of depth; 0 if orthographic
    jitter: f32,        // shifts the samples by 0 to 1 steps; negative turns jitter off
    page_mask: u32,
    plane_count: u32,
    fills_skipped: u32, // nonzero if a projection gives skipped voxels the colour map's end colour
    shape_count: u32,
    lights_shapes: u32,
    outline: f32,       // the width of the labels' outlines in a slice; 0 fills the labels
    visible: array<vec3f, 2>,  // the ends of a box around all that shows, in the image's voxel space
    thresholds: array<vec4f, MAX_CHANNELS>,
    planes: array<vec4f, MAX_PLANES>,  // a point is kept if `dot(plane, vec4f(point, 1)) >= 0`
    shapes: array<Shape, MAX_OVERLAYS>,
    layers: array<Layer, MAX_LAYERS>,
}

@group(0) @binding(0) var<uniform> frame: Frame;

// The points `origin + t * direction`. The same t is the same world point in every space.
struct Ray {
    origin: vec3f,
    direction: vec3f,
}

var<private> view_ray: Ray;  // this pixel's ray, in view space

fn ray_in_view(pixel: vec2u) -> Ray {
    let from_center = (vec2f(pixel) + 0.5 - 0.5 * vec2f(frame.size)) * vec2f(1.0, -1.0);
    let heading = normalize(vec3f(from_center * frame.pixel_growth, 1.0));
    return Ray(vec3f(from_center * frame.pixel, 0.0), heading);
}

fn ray_in_layer(in_view: Ray, layer: u32) -> Ray {
    return transform_ray(in_view, frame.layers[layer].view_to_voxel, frame.layers[layer].eye);
}

fn transform_ray(in_view: Ray, linear: mat3x3f, eye: vec3f) -> Ray {
    let direction = linear * in_view.direction;
    // Replace components of 0, because dividing by them would give NaN.
    let tiny = vec3f(1e-20);
    return Ray(eye + linear * in_view.origin, select(direction, tiny, abs(direction) < tiny));
}

// Returns the t at which a ray enters and leaves a layer. For a miss, the first is the larger.
fn span_in_layer(ray: Ray, layer: u32, unclipped: vec2f) -> vec2f {
    return span_in_box(ray, vec3f(0), frame.layers[layer].shape, unclipped);
}

fn span_in_box(ray: Ray, low: vec3f, high: vec3f, unclipped: vec2f) -> vec2f {
    let to_low = (low - ray.origin) / ray.direction;
    let to_high = (high - ray.origin) / ray.direction;
    let enter = -min_component(-min(to_low, to_high));
    return vec2f(max(unclipped.x, enter), min(unclipped.y, min_component(max(to_low, to_high))));
}

fn span_unclipped(in_view: Ray) -> vec2f {
    var span = vec2f(0.0, FAR);
    for (var n = 0u; n < frame.plane_count; n++) {
        let plane = frame.planes[n];
        let slope = dot(plane.xyz, in_view.direction);
        let crossing = -dot(plane, vec4f(in_view.origin, 1.0)) / select(slope, 1e-20, slope == 0.0);
        span = select(vec2f(span.x, min(span.y, crossing)), vec2f(max(span.x, crossing), span.y), slope >= 0.0);
    }
    return span;
}

// Returns where within a step the ray samples. Neighbouring pixels differ, which prevents rings.
fn choose_phase(pixel: vec2u) -> f32 {
    let noise = dot(vec2f(pixel % 1024u), vec2f(0.7548777, 0.5698403));
    return select(clamp(fract(noise + frame.jitter), 0.001, 0.999), 0.5, frame.jitter < 0.0);
}

fn min_component(v: vec3f) -> f32 {
    return min(v.x, min(v.y, v.z));
}
