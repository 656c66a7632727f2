// The entry point, which casts one ray for each pixel. raycast.py joins all files into one module.

const TILE = 8u;  // a workgroup draws TILE by TILE pixels
const BISECTIONS = 7;

// The tiles of one submission. The host tells from `finished` whether the driver ran them all.
struct Batch {
    finished: atomic<u32>,
    tiles: array<u32>,  // `(row << 16) | column`
}

@group(0) @binding(7) var<storage, read_write> batch: Batch;

@compute @workgroup_size(TILE * TILE)
fn march(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let tile = batch.tiles[group.x];
    // Eight neighbouring lanes take a 4 by 2 patch, whose rays are more alike than a row's.
    let in_tile = vec2u(lane % 4u + lane / 16u % 2u * 4u, lane / 4u % 4u + lane / 32u * 4u);
    let pixel = vec2u(tile & 0xffffu, tile >> 16u) * TILE + in_tile;
    if all(pixel < frame.size) {
        draw(pixel);
    }
    workgroupBarrier();
    if lane == 0u {
        atomicAdd(&batch.finished, 1u);
    }
}

fn draw(pixel: vec2u) {
    let color = trace_pixel(pixel);
    let first_pixel = HEADER_WORDS + frame.page_mask + 1u;
    // Store the XOR with the background, so that the zeros in tiles without rays mean background.
    let difference = pack4x8unorm(vec4f(color, 1.0)) ^ pack4x8unorm(vec4f(frame.background, 1.0));
    results[first_pixel + pixel.y * frame.size.x + pixel.x] = difference;
    if cut_short {
        results[CUT_SHORT] = 1u;
    }
}

fn trace_pixel(pixel: vec2u) -> vec3f {
    let in_view = ray_in_view(pixel);
    let unclipped = span_unclipped(in_view);
    let ray = ray_in_layer(in_view, IMAGE);
    let span = span_in_layer(ray, IMAGE, unclipped);
    if LABELLED {
        start_labels(in_view, unclipped, choose_phase(pixel));
    }
    if MODE == PLANE {
        return color_at_eye(ray, span, unclipped);
    }
    cut_at = select(-FAR, span.x, span.x == unclipped.x && span.x > 0.0);
    var behind = frame.background;
    if span.x < span.y {
        sample_along(ray, span, choose_phase(pixel));
    }
    if MODE == ISO {
        if hit.x < FAR {
            behind = surface_color(ray, span.x);
        }
    } else if MODE != DVR {
        behind = projected_color(span.x < span.y);
    }
    if LABELLED {
        add_labels_until(hit.x);
        cut_short |= (hit.x == FAR) & (transmittance >= MIN_TRANSMITTANCE) & (label_at.next < label_at.end);
    }
    return light + transmittance * behind;
}

// Draws a slice, which is the plane through an orthographic camera's eye.
fn color_at_eye(ray: Ray, span: vec2f, unclipped: vec2f) -> vec3f {
    if span.x <= 0.0 && span.y >= 0.0 {
        let page = page_at(IMAGE, ray.origin, ray.direction);
        add_sample(page, clamp_to_brick(point_in_brick(page, ray.origin)), 0.0, 1.0);
    }
    if LABELLED {
        add_label_at_eye(unclipped);
    }
    return light + transmittance * projected_color(false);
}

// Finds the surface by bisecting the step before the hit. The last iteration samples the surface.
fn surface_color(ray: Ray, enter: f32) -> vec3f {
    var outside = max(hit.x - 2.0 * hit.y, enter);
    var page: Page;
    var point: vec3f;
    var found: vec2f;
    for (var turn = 0; turn <= BISECTIONS; turn++) {
        let t = select(0.5 * (outside + hit.x), hit.x, turn == BISECTIONS);
        page = page_at(IMAGE, ray.origin + t * ray.direction, ray.direction);
        point = clamp_to_brick(point_in_brick(page, ray.origin + t * ray.direction));
        found = find_max_excess(page, point);
        hit.x = select(hit.x, t, found.x >= 0.0);
        outside = select(t, outside, found.x >= 0.0);
    }
    offer_pick(1.0, hit.x, page, IMAGE);
    let color = look_up_material(u32(found.y), 1.0).color;
    if !SHADING {
        return color;
    }
    // Where the box or a plane cuts the solid open, the gradient is not the face's normal.
    let shaded = shade(0.85 * color, 1e6 * gradient_at(get_texels(page, u32(found.y)), point), page, IMAGE);
    return select(shaded, 0.6 * color, outside <= enter);
}
