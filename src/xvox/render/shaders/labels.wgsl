// Draws the label layer. It has its own cursor, and its texels are never interpolated.

override LABELLED: bool;

const LABEL_STEP = 0.5;

var<private> label_ray: Ray;
var<private> label_leave: f32;
var<private> label_phase: f32;
var<private> label_at: Cursor;

fn start_labels(in_view: Ray, unclipped: vec2f, phase: f32) {
    label_ray = ray_in_layer(in_view, LABELS);
    let span = span_in_layer(label_ray, LABELS, unclipped);
    label_leave = span.y;
    label_phase = phase;
    label_at = start_cursor(span);
}

fn label_material(texels: Texels, point: vec3f) -> Material {
    return look_up_material(CHANNELS, nearest_texel(texels, point) * texels.gain + texels.bias);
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
        let material = label_material(at.page.first, point);
        var color = material.color;
        if SHADING {
            color = shade(color, label_gradient(at.page.first, point), at.page, LABELS);
        }
        let absorbed = absorb(color, material.extinction * thickness_at(at, at.n));
        offer_pick(absorbed, t_at(at, at.n), at.page, LABELS);
        label_at.n = next_visible(at, at.n + 1.0, -1.0);
    }
}

fn add_label_at_eye(unclipped: vec2f) {
    let span = span_in_layer(label_ray, LABELS, unclipped);
    if span.x <= 0.0 && span.y >= 0.0 {
        let page = page_at(LABELS, label_ray.origin, label_ray.direction);
        let point = clamp_to_brick(point_in_brick(page, label_ray.origin));
        let material = label_material(page.first, point);
        offer_pick(absorb(material.color, material.extinction), 0.0, page, LABELS);
    }
}
