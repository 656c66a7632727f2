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
    let difference = pack4x8unorm(color) ^ pack4x8unorm(frame.background);
    results[first_pixel + pixel.y * frame.size.x + pixel.x] = difference;
    if cut_short {
        results[CUT_SHORT] = 1u;
    }
}

fn trace_pixel(pixel: vec2u) -> vec4f {
    view_ray = ray_in_view(pixel);
    let unclipped = span_unclipped(view_ray);
    let ray = ray_in_layer(view_ray, IMAGE);
    let span = span_in_layer(ray, IMAGE, unclipped);
    let phase = choose_phase(pixel);
    if LABELLED {
        start_labels(unclipped, phase);
    }
    var behind = frame.background;
    if MODE == PLANE {
        add_image_at_eye(ray, span);
        behind = lay_overlays(projected_color(false), unclipped, phase);
    } else if MODE != DVR && MODE != ISO {
        if span.x < span.y {
            sample_along(ray, span, phase);
        }
        behind = lay_overlays(projected_color(span.x < span.y), unclipped, phase);
    }
    if MODE != PLANE {
        cut_at = select(-FAR, unclipped.x, (MIXED || span.x == unclipped.x) && unclipped.x > 0.0);
        march_between_surfaces(ray, unclipped, phase);
    }
    if MODE == ISO && hit.x < FAR {
        behind = vec4f(surface_color(ray, span.x), 1.0);
    }
    if LABELLED && MODE == PLANE {
        add_label_at_eye();
    } else if LABELLED {
        add_labels_until(hit.x);
        cut_short |= (hit.x == FAR) & (transmittance >= MIN_TRANSMITTANCE) & (label_at.next < label_at.end);
    }
    // A ray that stopped early is opaque, so that a transparent background cannot show through.
    let alpha = select(1.0 - transmittance * (1.0 - behind.a), 1.0, transmittance < MIN_TRANSMITTANCE);
    return vec4f(light + transmittance * behind.rgb, alpha);
}

// Adds the volumes up to each sphere or triangle, and then that surface, from front to back.
fn march_between_surfaces(ray: Ray, unclipped: vec2f, phase: f32) {
    var start = unclipped.x;
    loop {
        var surface = Surface(unclipped.y, 0u, 0u, vec2f(0));
        if SHAPES {
            surface = find_surface(vec2f(start, unclipped.y));
        }
        var span = span_in_layer(ray, IMAGE, vec2f(start, surface.t));
        if MIXED {
            span = start_overlays(span, vec2f(start, surface.t));
        }
        if (MODE == DVR || MODE == ISO) && span.x < span.y {
            sample_along(ray, span, phase);
        }
        if !SHAPES || surface.primitive == 0u || hit.x < FAR {
            break;
        }
        if LABELLED {
            add_labels_until(surface.t);
        }
        add_surface(surface);
        // The margin keeps a ray through a shared edge from meeting both of its triangles.
        start = surface.t * 1.00001 + 1e-4;
        if transmittance < MIN_TRANSMITTANCE {
            break;
        }
    }
}

// A slice is the plane through an orthographic camera's eye.
fn add_image_at_eye(ray: Ray, span: vec2f) {
    if span.x <= 0.0 && span.y >= 0.0 {
        let page = page_at(IMAGE, ray.origin, ray.direction);
        for (var c = 0u; c < CHANNELS; c++) {
            add_to_projection(page, c, clamp_to_brick(point_in_brick(page, ray.origin)), 0.0, 1.0);
        }
    }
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
    offer_pick(select(1.0, transmittance, MIXED), hit.x, page.number, IMAGE);
    let color = look_up_material(u32(found.y), 1.0).color;
    if !SHADING {
        return color;
    }
    // Where the box or a plane cuts the solid open, the gradient is not the face's normal.
    let gradient = gradient_at(IMAGE, get_texels(page, u32(found.y)), point);
    let shaded = apply_lighting(0.85 * color, shade(1e6 * gradient, page.level.scale, IMAGE));
    return select(shaded, 0.6 * color, outside <= enter);
}
