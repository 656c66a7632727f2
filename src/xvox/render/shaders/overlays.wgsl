// Draws the overlays, which are volumes with grids of their own. Overlay n is layer n + 1.
//
// Where volumes mix, each overlay's cursor moves in step with the image's, so that all are sampled
// at the same points. In a slice or a projection, each overlay is laid over the picture by itself.

override OVERLAYS: u32;
override MIXED: bool;  // there are overlays, and the mode is DVR or ISO

// What a ray knows of one overlay.
struct OverlayRay {
    ray: Ray,
    span: vec2f,
    at: Cursor,
}

// A software driver keeps an array in memory, and reads it lane by lane. So the first overlay has
// a variable of its own, and the loops over the others begin at 1.
var<private> first_overlay: OverlayRay;
var<private> other_overlays: array<OverlayRay, MAX_OVERLAYS>;
var<private> image_span: vec2f;
// A ray is sampled in parts, which end wherever it enters or leaves a layer.
var<private> layers_here = 1u;  // a bit for each layer that contains the current part
var<private> part_end = FAR;
var<private> visible_span: vec2f;  // No layer shows anything outside this.

fn is_here(layer: u32) -> bool {
    return !MIXED || layer > OVERLAYS || ((layers_here >> layer) & 1u) != 0u;
}

// Returns where the ray enters the first of the layers that mix, and where it leaves the last.
fn start_overlays(image: vec2f, unclipped: vec2f) -> vec2f {
    image_span = image;
    first_overlay = start_overlay(0u, unclipped);
    var span = join_spans(join_spans(vec2f(FAR, -FAR), image), first_overlay.span);
    if OVERLAYS > 1u {
        for (var n = 1u; n < OVERLAYS; n++) {
            other_overlays[n] = start_overlay(n, unclipped);
            span = join_spans(span, other_overlays[n].span);
        }
    }
    return span;
}

fn start_overlay(n: u32, unclipped: vec2f) -> OverlayRay {
    let ray = ray_in_layer(view_ray, n + 1u);
    return OverlayRay(ray, span_in_layer(ray, n + 1u, unclipped), Cursor());
}

fn join_spans(span: vec2f, own: vec2f) -> vec2f {
    return select(span, vec2f(min(span.x, own.x), max(span.y, own.y)), own.x < own.y);
}

// Prepares for the first part in which something may be visible.
fn start_parts(ray: Ray, span: vec2f) {
    visible_span = span_in_box(ray, frame.visible[0], frame.visible[1], vec2f(-FAR, FAR));
    visible_span.y = select(-FAR, visible_span.y, visible_span.x < visible_span.y);
    var start = span.x;
    part_end = start;
    loop {
        enter_part(span.y);
        if !(part_end < min(visible_span.x, span.y)) {
            break;
        }
        start = part_end;
    }
    part_end = start;
}

// Begins the part that starts where the previous one ended.
fn enter_part(leave: f32) {
    let start = part_end;
    part_end = leave;
    layers_here = 0u;
    limit_part(IMAGE, image_span, start);
    limit_part(1u, first_overlay.span, start);
    if OVERLAYS > 1u {
        for (var n = 1u; n < OVERLAYS; n++) {
            limit_part(n + 1u, other_overlays[n].span, start);
        }
    }
}

fn limit_part(layer: u32, own: vec2f, start: f32) {
    let is_ahead = max(own.x, start) < own.y;
    part_end = min(part_end, select(FAR, select(own.y, own.x, own.x > start), is_ahead));
    layers_here |= u32(is_ahead & (own.x <= start)) << layer;
}

// Finds each overlay's page at `t`. `limits` is a step and a reach, and this returns the shortest.
fn find_overlay_pages(t: f32, limits: vec2f) -> vec2f {
    first_overlay.at.page = find_page(1u, first_overlay.ray, t);
    var shortest = min(limits, find_limits(first_overlay));
    if OVERLAYS > 1u {
        for (var n = 1u; n < OVERLAYS; n++) {
            other_overlays[n].at.page = find_page(n + 1u, other_overlays[n].ray, t);
            shortest = min(shortest, find_limits(other_overlays[n]));
        }
    }
    return shortest;
}

fn find_limits(overlay: OverlayRay) -> vec2f {
    return vec2f(find_step(overlay.at.page, overlay.ray, choose_step()), overlay.at.page.reach);
}

fn align_overlays(image: Cursor) {
    first_overlay.at = align_overlay(first_overlay, image);
    if OVERLAYS > 1u {
        for (var n = 1u; n < OVERLAYS; n++) {
            other_overlays[n].at = align_overlay(other_overlays[n], image);
        }
    }
}

fn align_overlay(overlay: OverlayRay, image: Cursor) -> Cursor {
    var at = overlay.at;
    at.first = point_in_brick(at.page, overlay.ray.origin + image.start * overlay.ray.direction);
    at.stride = overlay.ray.direction * at.page.level.scale * image.step;
    return at;
}

// Like `next_visible`, but for the image and the overlays that mix with it.
fn next_visible_in_any(image: Cursor, start: f32, peak: f32) -> f32 {
    if !MIXED {
        return next_visible(image, start, peak);
    }
    var n = start;
    if !SKIPPING {
        return n;
    }
    loop {
        var jump = min(count_empty_here(IMAGE, image, n), count_empty_here(1u, first_overlay.at, n));
        if OVERLAYS > 1u {
            for (var other = 1u; other < OVERLAYS; other++) {
                jump = min(jump, count_empty_here(other + 1u, other_overlays[other].at, n));
            }
        }
        n += jump;
        if (jump == 0.0) | (n >= image.count) {
            break;
        }
    }
    return n;
}

fn count_empty_here(layer: u32, at: Cursor, n: f32) -> f32 {
    return select(FAR, count_empty(at, n, -1.0), is_here(layer));
}

// Returns whether a sample is a number that the overlay's threshold lets through.
fn passes(n: u32, texels: Texels, point: vec3f, windowed: f32) -> bool {
    // A voxel that equals the threshold must show, whichever way it was rounded.
    let hidden = frame.layers[n + 1u].hidden + vec2f(1.0, -1.0) * bound_rounding(texels, windowed);
    return is_number(texels, point) & ((windowed <= hidden.x) | (windowed >= hidden.y));
}

fn overlay_material(n: u32, windowed: f32) -> Material {
    return look_up_material(CHANNELS + 1u + n, windowed);
}

// Adds the overlays to the image's sample. Extinctions add up, and each weights its own colour.
fn mix_overlays(image: Sample, number: f32) -> Sample {
    var mixture = Mixture(image, vec4f(0));
    mixture.densest.extinction = select(0.0, image.extinction, MODE == DVR && is_here(IMAGE));
    mixture.total = vec4f(image.color, 1.0) * mixture.densest.extinction;
    mixture = add_overlay(mixture, 0u, first_overlay.at, number);
    if OVERLAYS > 1u {
        for (var n = 1u; n < OVERLAYS; n++) {
            mixture = add_overlay(mixture, n, other_overlays[n].at, number);
        }
    }
    var sample = mixture.densest;
    sample.color = mixture.total.rgb / max(mixture.total.a, 1e-30);
    sample.extinction = mixture.total.a;
    return sample;
}

struct Mixture {
    densest: Sample,
    total: vec4f,  // the sum of the weighted colours, and of the extinctions
}

fn add_overlay(before: Mixture, n: u32, at: Cursor, number: f32) -> Mixture {
    let page = at.page;
    let point = point_at(at, number);
    let windowed = windowed_at(n + 1u, page.first, point);
    let material = overlay_material(n, windowed);
    let own = select(0.0, material.extinction, is_here(n + 1u) & passes(n, page.first, point, windowed));
    var mixture = Mixture(before.densest, before.total + vec4f(material.color, 1.0) * own);
    if (SHADING || PICKING) && own > before.densest.extinction {
        mixture.densest = Sample(vec3f(0), own, page.first, point, page.level.scale, page.number, n + 1u);
    }
    return mixture;
}

// The strongest sample that a ray has met in one overlay.
struct Strongest {
    strength: f32,
    windowed: f32,
    t: f32,
    level: u32,
}

// Lays each overlay's strongest sample over a slice or a projection, by its alpha.
fn lay_overlays(under: vec4f, unclipped: vec2f, phase: f32) -> vec4f {
    var color = under;
    for (var n = 0u; n < OVERLAYS; n++) {
        let ray = ray_in_layer(view_ray, n + 1u);
        let span = span_in_layer(ray, n + 1u, unclipped);
        var best = Strongest(-FAR, 0.0, 0.0, 0u);
        if MODE != PLANE {
            best = find_strongest(n, ray, span, phase);
        } else if span.x <= 0.0 && span.y >= 0.0 {
            var at: Cursor;
            at.page = page_at(n + 1u, ray.origin, ray.direction);
            at.first = point_in_brick(at.page, ray.origin);
            at.count = 1.0;
            best = keep_stronger(best, n, at, 0.0);
        }
        let material = overlay_material(n, best.windowed);
        let alpha = select(0.0, 1.0 - exp2(-material.extinction), best.strength > -FAR);
        color = mix(color, vec4f(material.color, 1.0), alpha);
        // In a slice the image's voxel is picked. In a projection, the topmost overlay's is.
        let score = select(OVERLAY_SCORE, 1.0, MODE == PLANE) + 0.01 * f32(n);
        offer_pick(select(0.0, score, alpha > MIN_TRANSMITTANCE), best.t, best.level, n + 1u);
    }
    return color;
}

fn find_strongest(n: u32, ray: Ray, span: vec2f, phase: f32) -> Strongest {
    var best = Strongest(-FAR, 0.0, 0.0, 0u);
    var at = start_cursor(span);
    loop {
        at = seek(at, n + 1u, ray, span.y, choose_step(), phase, find_peak(n, best));
        var number = at.n;
        loop {
            best = keep_stronger(keep_stronger(best, n, at, number), n, at, number + 1.0);
            best = keep_stronger(keep_stronger(best, n, at, number + 2.0), n, at, number + 3.0);
            number = next_visible(at, number + 4.0, find_peak(n, best));
            if number >= at.count {
                break;
            }
        }
        cut_short |= number < at.count;
        if !(at.next < at.end) {
            break;
        }
    }
    cut_short |= at.next < at.end;
    return best;
}

// The cell maps saturate at 1, so a cell that reaches 1 may always hold a stronger sample.
fn find_peak(n: u32, best: Strongest) -> f32 {
    return select(clamp(best.strength, -1.0, 0.99), -1.0, is_nearest(n + 1u));
}

// Labels have no strength, so the nearest one wins.
fn keep_stronger(best: Strongest, n: u32, at: Cursor, number: f32) -> Strongest {
    let point = point_at(at, number);
    let windowed = windowed_at(n + 1u, at.page.first, point);
    let mirrored = frame.layers[n + 1u].mirror - windowed;
    let strength = select(max(windowed, mirrored), -t_at(at, number), is_nearest(n + 1u));
    if (strength > best.strength) & (number < at.count) & passes(n, at.page.first, point, windowed) {
        return Strongest(strength, windowed, t_at(at, number), at.page.number);
    }
    return best;
}
