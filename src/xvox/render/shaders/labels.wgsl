// Draws the label layer. It has its own cursor, and its texels are never interpolated.

override LABELLED: bool;

const LABEL_STEP = 0.5;

var<private> label_ray: Ray;
var<private> label_leave: f32;
var<private> label_phase: f32;
var<private> label_at: Cursor;
// For picking: the latest label, the light that it has absorbed, and the most that any label has.
var<private> latest_label = -1.0;
var<private> latest_absorbed = 0.0;
var<private> most_absorbed = MIN_TRANSMITTANCE;

fn start_labels(unclipped: vec2f, phase: f32) {
    label_ray = ray_in_layer(view_ray, LABELS);
    let span = span_in_layer(label_ray, LABELS, unclipped);
    label_leave = span.y;
    label_phase = phase;
    label_at = start_cursor(span);
}

// Returns the label's entry in the transfer function, as a windowed value.
fn read_label(texels: Texels, point: vec3f) -> f32 {
    return nearest_texel(texels, point) * texels.gain + texels.bias;
}

fn is_same_label(first: f32, second: f32) -> bool {
    return abs(first - second) < 0.5 / ENTRIES;
}

// Records the label that colours the pixel most, whichever layer wins the pick.
fn offer_label(label: f32, absorbed: f32, t: f32, level: u32) {
    offer_pick(absorbed, t, level, LABELS);
    if PICKING {
        latest_absorbed = select(0.0, latest_absorbed, is_same_label(label, latest_label)) + absorbed;
        latest_label = label;
        if latest_absorbed > most_absorbed {
            most_absorbed = latest_absorbed;
            results[LABEL_T] = bitcast<u32>(t);
            results[LABEL_LEVEL] = level + 1u;
        }
    }
}

// Returns the gradient of the share that the label at `point` has of the eight voxels around it.
fn label_gradient(texels: Texels, point: vec3f) -> vec3f {
    let own = nearest_texel(texels, point);
    let part = fract(point + 0.5);
    var gradient = vec3f(0);
    for (var n = 0u; n < 8u; n++) {
        let side = vec3f((vec3u(n) >> vec3u(0u, 1u, 2u)) & vec3u(1u));
        let weight = mix(1.0 - part, part, side);
        let same = f32(nearest_texel(texels, point - 0.5 + side) == own);
        gradient += same * (2.0 * side - 1.0) * weight.yzx * weight.zxy;
    }
    return gradient;
}

// Adds the labels that lie before `t`.
fn add_labels_until(t: f32) {
    loop {
        if label_at.n >= label_at.count && label_at.next < min(label_at.end, t) {
            label_at = seek(label_at, LABELS, label_ray, label_leave, LABEL_STEP, label_phase, -1.0);
        }
        let at = label_at;
        if at.n >= at.count || t_at(at, at.n) >= t || transmittance < MIN_TRANSMITTANCE {
            break;
        }
        let point = point_at(at, at.n);
        let label = read_label(at.page.first, point);
        let material = look_up_material(CHANNELS, label);
        var color = material.color;
        if SHADING {
            color = apply_lighting(color, shade(label_gradient(at.page.first, point), at.page.level.scale, LABELS));
        }
        let absorbed = absorb(color, material.extinction * thickness_at(at, at.n));
        offer_label(label, absorbed, t_at(at, at.n), at.page.number);
        label_at.n = next_visible(at, at.n + 1.0, -1.0);
    }
}

// Returns the label at a point of a slice and its level, or the background outside the layer.
fn find_label(point: vec3f) -> vec2f {
    let span = span_in_layer(Ray(point, label_ray.direction), LABELS, vec2f(0.0, FAR));
    if span.x > 0.0 || span.y < 0.0 {
        return vec2f(0);
    }
    let page = page_at(LABELS, point, label_ray.direction);
    return vec2f(read_label(page.first, clamp_to_brick(point_in_brick(page, point))), f32(page.number));
}

fn add_label_at_eye() {
    let found = find_label(label_ray.origin);
    var shows = frame.outline == 0.0;
    for (var side = 0u; side < 4u && !shows; side++) {
        let along = frame.layers[LABELS].view_to_voxel[side / 2u] * select(1.0, -1.0, side % 2u == 0u);
        shows = !is_same_label(found.x, find_label(label_ray.origin + along * frame.outline).x);
    }
    let material = look_up_material(CHANNELS, found.x);
    offer_label(found.x, absorb(material.color, select(0.0, material.extinction, shows)), 0.0, u32(found.y));
}
