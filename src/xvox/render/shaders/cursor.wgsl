// Moves along a ray through one layer, from brick to brick, and skips empty space.

override CELL: f32;  // voxels along the edge of a cell of the distance map
override SKIPPING: bool;

// Each cell has its distance to a visible cell, and an upper bound of its windowed values.
@group(0) @binding(5) var cells: texture_3d<u32>;

// The samples in one brick are at `first + n * stride`, for n below `count`.
//
// A sample represents the step that starts `lead` before it, cut off where the volume ends.
// `lead` is a fraction of the shortest step so far.
struct Cursor {
    page: Page,
    first: vec3f,
    stride: vec3f,
    step: f32,   // the stride's length in t
    count: f32,
    n: f32,
    start: f32,  // the t of the first sample
    next: f32,   // the t of the next brick's first sample
    lead: f32,
    end: f32,
}

fn start_cursor(span: vec2f) -> Cursor {
    var cursor: Cursor;
    cursor.next = span.x;
    cursor.lead = FAR;
    cursor.end = select(0.0, FAR, span.x < span.y);
    return cursor;
}

// Advances to the next brick that has a visible sample, if any. `voxels` is the length of a step.
fn seek(before: Cursor, layer: u32, ray: Ray, leave: f32, voxels: f32, phase: f32, peak: f32) -> Cursor {
    var at = before;
    at.n = at.count;
    let mixes = MIXED && layer == IMAGE;
    // The `break` repeats this condition: with a single exit, Mesa 22's OpenGL loses these values.
    while has_more(at, mixes, leave) {
        if mixes && !(at.next < at.end) {
            at = start_cursor(vec2f(part_end, leave));
            enter_part(leave);
        }
        at.page = find_page(layer, ray, at.next);
        var limits = vec2f(find_step(at.page, ray, voxels), at.page.reach);
        if mixes {
            limits = find_overlay_pages(at.next, limits);
        }
        let entering = at.lead == FAR;
        at.step = limits.x;
        at.stride = ray.direction * at.page.level.scale * at.step;
        at.lead = min(at.lead, phase * at.step);
        at.end = select(leave, part_end, mixes) + at.lead;
        let skipped = select(0.0, at.lead, entering);
        at.start = at.next + skipped;
        at.first = point_in_brick(at.page, ray.origin + at.start * ray.direction);
        let reach = min(limits.y - skipped, at.end - at.start);
        // Every brick advances the ray, but the first may lie wholly before the first sample.
        at.count = max(ceil(reach / at.step), f32(!entering));
        if mixes {
            align_overlays(at);
            at.n = next_visible_in_any(at, 0.0, peak);
        } else {
            at.n = next_visible(at, 0.0, peak);
        }
        // Always advance: far from the eye, float32 can round a step to 0, and the loop would hang.
        at.next = max(at.start + at.count * at.step, at.start * 1.0000002);
        if (at.n < at.count) | !has_more(at, mixes, leave) {
            break;
        }
    }
    return at;
}

fn has_more(at: Cursor, mixes: bool, leave: f32) -> bool {
    if mixes {
        let in_this_part = (at.next < at.end) & (at.next < visible_span.y);
        return in_this_part | (part_end < min(leave, visible_span.y));
    }
    return at.next < at.end;
}

// A layer that the ray is outside of gets a blank page, which limits neither step nor reach.
fn find_page(layer: u32, ray: Ray, t: f32) -> Page {
    var page: Page;
    page.level.scale = vec3f(1e-10);
    page.reach = FAR;
    if is_here(layer) {
        page = page_at(layer, ray.origin + t * ray.direction, ray.direction);
    }
    return page;
}

// Returns the length in t of a step of `voxels` in the page's level.
fn find_step(page: Page, ray: Ray, voxels: f32) -> f32 {
    return voxels / length(ray.direction * page.level.scale);
}

fn point_at(at: Cursor, n: f32) -> vec3f {
    return clamp_to_brick(at.first + n * at.stride);
}

fn t_at(at: Cursor, n: f32) -> f32 {
    return at.start + n * at.step;
}

// Returns the length of ray that a sample represents, which is 0 after the brick's last sample.
fn thickness_at(at: Cursor, n: f32) -> f32 {
    return select(0.0, clamp(at.end - t_at(at, n), 0.0, at.step), n < at.count);
}

// Returns the first n from `start` whose cell is visible and may exceed `peak`, or an n >= `count`.
fn next_visible(at: Cursor, start: f32, peak: f32) -> f32 {
    var n = start;
    if !SKIPPING {
        return n;
    }
    loop {
        let jump = count_empty(at, n, peak);
        n += jump;
        if (jump == 0.0) | (n >= at.count) {
            break;
        }
    }
    return n;
}

// Returns how many samples from n on are surely invisible, or no higher than `peak`.
fn count_empty(at: Cursor, n: f32, peak: f32) -> f32 {
    let in_brick = BRICK / CELL;
    let corner = vec3i(at.page.first.slot) * i32(in_brick);
    let point = point_at(at, n);
    let cell = min(floor(point / CELL), vec3f(in_brick - 1.0));
    let entry = vec2f(textureLoad(cells, corner + vec3i(cell), 0).rg);
    let distance = max(entry.x, f32(entry.y <= peak * 255.0));
    // Every cell nearer than `distance` is empty, so jump out of that cube.
    let face = (cell + select(vec3f(1.0 - distance), vec3f(distance), at.stride > vec3f(0))) * CELL;
    return select(max(ceil(min_component((face - point) * (1.0 / at.stride))), 1.0), 0.0, distance == 0.0);
}
