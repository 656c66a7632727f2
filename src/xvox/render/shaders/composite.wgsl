// What a sample of the image adds to its pixel, in each mode.

override MODE: u32;

const DVR = 0u;
const MIP = 1u;
const MINIP = 2u;
const MEAN = 3u;
const ISO = 4u;
const PLANE = 5u;

// For each channel of a projection: its peak or its sum, and how much of it has been seen.
// A minimum is kept as the peak of 1 minus the value.
var<private> tally: array<f32, MAX_CHANNELS>;
var<private> seen: array<f32, MAX_CHANNELS>;
// The first sample inside an isosurface, and the step before it.
var<private> hit = vec2f(FAR, 0.0);

// `thickness` is the length of ray that the sample stands for; with none it adds nothing.
fn add_sample(page: Page, point: vec3f, t: f32, thickness: f32) {
    if MODE == DVR {
        if LABELLED {
            // Within a step labels come first, so that they show on a cut through opaque matter.
            add_labels_until(select(0.0, t + 0.5 * thickness, thickness > 0.0));
        }
        add_matter(matter_at(page, point), page, point, t, thickness);
    } else if MODE == ISO {
        let inside = (thickness > 0.0) & (t < hit.x) & (deepest(page, point).x >= 0.0);
        hit = select(hit, vec2f(t, thickness), inside);
    } else {
        for (var c = 0u; c < CHANNELS; c++) {
            add_to_projection(page, c, point, t, thickness);
        }
    }
}

fn add_to_projection(page: Page, c: u32, point: vec3f, t: f32, thickness: f32) {
    let texels = texels_of(page, c);
    let windowed = windowed_at(texels, point);
    let value = select(windowed, 1.0 - windowed, MODE == MINIP);
    let weight = select(0.0, thickness, is_number(texels, point));
    seen[c] += weight;
    if MODE == MEAN {
        tally[c] += value * weight;
    } else {
        tally[c] = max(tally[c], select(0.0, value, weight > 0.0));
    }
    // Above any label's claim, since the image shows through them.
    claim(select(0.0, 2.0 + max(value, 0.0), weight > 0.0 && (value > 0.0 || MODE == PLANE)), t, page, IMAGE);
}

// How far the channel that is deepest inside its isosurface is so, and that channel.
fn deepest(page: Page, point: vec3f) -> vec2f {
    var found = vec2f(-FAR, 0.0);
    for (var c = 0u; c < CHANNELS; c++) {
        let texels = texels_of(page, c);
        let excess = windowed_at(texels, point) - frame.thresholds[c].x;
        found = select(found, vec2f(excess, f32(c)), is_number(texels, point) & (excess > found.x));
    }
    return found;
}

// What a cell must be able to exceed to be worth sampling; below 0 if that cannot be told.
fn peak_so_far() -> f32 {
    if MODE != MIP && MODE != MINIP {
        return -1.0;
    }
    var lowest = FAR;
    for (var c = 0u; c < CHANNELS; c++) {
        lowest = min(lowest, select(-1.0, tally[c], seen[c] > 0.0));
    }
    return lowest;
}

fn is_spent() -> bool {
    if MODE == DVR {
        return transmitted < MIN_TRANSMITTANCE;
    }
    return (hit.x < FAR) | (!PICKING & (peak_so_far() >= 1.0));
}

// `crossed` says that the ray went through the image's box.
fn projected_color(crossed: bool) -> vec3f {
    var color = vec3f(0);
    var any_seen = false;
    for (var c = 0u; c < CHANNELS; c++) {
        let shows = (seen[c] > 0.0) | (crossed & (frame.floor_shows != 0u));
        var value = select(tally[c], 1.0 - tally[c], MODE == MINIP);
        if MODE == MEAN {
            value /= max(seen[c], 1e-30);
        }
        color += select(vec3f(0), material_of(c, value).color, shows);
        any_seen |= shows;
    }
    return select(frame.background, color, any_seen);
}
