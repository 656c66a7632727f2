// Adds a sample of the image to its pixel, in the way that the mode requires.

override MODE: u32;

const DVR = 0u;
const MIP = 1u;
const MINIP = 2u;
const MEAN = 3u;
const ISO = 4u;
const PLANE = 5u;

// A projection keeps each channel's maximum or sum, and the length of ray that was sampled.
// MinIP keeps the maximum of 1 minus the value.
var<private> accumulated: array<f32, MAX_CHANNELS>;
var<private> sampled_length: array<f32, MAX_CHANNELS>;
// The t of the first sample inside an isosurface, and the length of its step.
var<private> hit = vec2f(FAR, 0.0);

// Adds sample `n` of a brick. After the brick's last sample, this adds nothing.
fn add_sample(at: Cursor, n: f32) {
    let point = point_at(at, n);
    let t = t_at(at, n);
    var thickness = thickness_at(at, n);
    if MODE == ISO {
        let inside = (thickness > 0.0) & (t < hit.x) & is_here(IMAGE) & (find_max_excess(at.page, point).x >= 0.0);
        hit = select(hit, vec2f(t, thickness), inside);
        thickness = select(0.0, thickness, hit.x == FAR);
    } else if MODE != DVR {
        for (var c = 0u; c < CHANNELS; c++) {
            add_to_projection(at.page, c, point, t, thickness);
        }
    }
    if MODE == DVR || MIXED {
        if LABELLED {
            // Within a step, labels come first, so that they show on a cut through opaque voxels.
            add_labels_until(select(0.0, t + 0.5 * thickness, thickness > 0.0));
        }
        composite(classify(at, n), t, thickness);
    }
}

fn add_to_projection(page: Page, c: u32, point: vec3f, t: f32, thickness: f32) {
    let texels = get_texels(page, c);
    let windowed = windowed_at(IMAGE, texels, point);
    let value = select(windowed, 1.0 - windowed, MODE == MINIP);
    let weight = select(0.0, thickness, is_number(texels, point));
    sampled_length[c] += weight;
    if MODE == MEAN {
        accumulated[c] += value * weight;
    } else {
        accumulated[c] = max(accumulated[c], select(0.0, value, weight > 0.0));
    }
    let shows = weight > 0.0 && (value > 0.0 || MODE == PLANE);
    offer_pick(select(0.0, PROJECTED_SCORE + max(value, 0.0), shows), t, page.number, IMAGE);
}

// Returns the most by which a channel exceeds its isosurface's threshold, and that channel.
fn find_max_excess(page: Page, point: vec3f) -> vec2f {
    var found = vec2f(-FAR, 0.0);
    for (var c = 0u; c < CHANNELS; c++) {
        let texels = get_texels(page, c);
        let excess = windowed_at(IMAGE, texels, point) - frame.thresholds[c].x;
        found = select(found, vec2f(excess, f32(c)), is_number(texels, point) & (excess > found.x));
    }
    return found;
}

// Returns the value that a cell must exceed to be worth sampling, or -1 if every cell is.
fn peak_so_far() -> f32 {
    if MODE != MIP && MODE != MINIP {
        return -1.0;
    }
    var lowest = FAR;
    for (var c = 0u; c < CHANNELS; c++) {
        lowest = min(lowest, select(-1.0, accumulated[c], sampled_length[c] > 0.0));
    }
    return lowest;
}

fn is_finished() -> bool {
    if MODE == DVR {
        return transmittance < MIN_TRANSMITTANCE;
    }
    if MODE == ISO {
        return (hit.x < FAR) | (MIXED & (transmittance < MIN_TRANSMITTANCE));
    }
    return !PICKING & (peak_so_far() >= 1.0);
}

// `crossed` is true if the ray went through the image's box.
fn projected_color(crossed: bool) -> vec4f {
    var color = vec3f(0);
    var any_seen = false;
    for (var c = 0u; c < CHANNELS; c++) {
        let shows = (sampled_length[c] > 0.0) | (crossed & (frame.fills_skipped != 0u));
        var value = select(accumulated[c], 1.0 - accumulated[c], MODE == MINIP);
        if MODE == MEAN {
            value /= max(sampled_length[c], 1e-30);
        }
        color += select(vec3f(0), look_up_material(c, value).color, shows);
        any_seen |= shows;
    }
    return select(frame.background, vec4f(saturate(color), 1.0), any_seen);
}
