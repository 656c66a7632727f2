// March one ray per pixel, brick by brick.

override SKIPPING: bool;

const TILE = 8u;   // a workgroup draws TILE by TILE pixels
const BATCH = 4;   // samples between two looks at the distance map, which keeps lanes together

@group(0) @binding(1) var<storage, read_write> pixels: array<u32>;

@compute @workgroup_size(TILE * TILE)
fn march(@builtin(workgroup_id) tile: vec3u, @builtin(local_invocation_index) lane: u32) {
    // Neighbouring lanes take a 4 by 2 patch, whose rays are more alike than those of a row.
    let in_tile = vec2u((lane & 3u) | ((lane >> 2u) & 4u), ((lane >> 2u) & 3u) | ((lane >> 3u) & 4u));
    let pixel = tile.xy * TILE + in_tile;
    if any(pixel >= frame.size) {
        return;
    }
    let ray = pixel_ray(pixel);
    let span = span_in_volume(ray);
    var color = frame.background;
    if span.x < span.y {
        color = final_color(light_along(ray, span));
    }
    pixels[pixel.y * frame.size.x + pixel.x] = pack4x8unorm(vec4f(color, 1.0));
}

// Each sample stands for the step that starts `lead` before it, cut off where the volume ends.
fn light_along(ray: Ray, span: vec2f) -> Light {
    let lead = 0.5 / length(ray.direction);
    let end = span.y + lead;
    var light = Light(vec3f(0), 1.0, 0.0);
    var t = span.x + lead;
    loop {
        let page = page_at(ray.origin + t * ray.direction);
        let run = run_in_brick(ray, page, t, end);
        let hidden = select(0u, INVISIBLE, SKIPPING);
        if (page.flags & (PRESENT | hidden)) == PRESENT {
            light = light_in_brick(light, page, run, end - t);
        }
        // A step too small for float32 at this distance would never end the loop.
        t = max(t + run.count * run.step, t * 1.0000002);
        if !(t < end) | is_spent(light) {
            break;
        }
    }
    return light;
}

fn light_in_brick(before: Light, page: Page, run: Run, remaining: f32) -> Light {
    var light = before;
    var n = 0.0;
    loop {
        if SKIPPING {
            n = next_visible(page, run, n);
        }
        if n >= run.count {
            break;
        }
        for (var taken = 0; taken < BATCH; taken++) {
            let thickness = clamp(remaining - n * run.step, 0.0, run.step);
            light = add_sample(light, page, point_of(run, n), select(0.0, thickness, n < run.count));
            n += 1.0;
        }
        if (n >= run.count) | is_spent(light) {
            break;
        }
    }
    return light;
}
