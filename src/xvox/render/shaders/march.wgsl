// March one ray per pixel, brick by brick.

const TILE = 8u;  // a workgroup draws TILE by TILE pixels

@group(0) @binding(1) var picture: texture_storage_2d<rgba8unorm, write>;
@group(0) @binding(7) var<storage> tiles: array<u32>;  // `row << 16 | column`

// Whether the driver broke off one of the ray's loops. It is reported as an alpha of 0.
var<private> cut_short = false;

@compute @workgroup_size(TILE * TILE)
fn march(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let tile = tiles[min(group.y * groups.x + group.x, frame.tile_count - 1u)];
    // Eight neighbouring lanes take a 4 by 2 patch, whose rays are more alike than a row's.
    let in_tile = vec2u(lane % 4u + lane / 16u % 2u * 4u, lane / 4u % 4u + lane / 32u * 4u);
    let pixel = vec2u(tile & 0xffffu, tile >> 16u) * TILE + in_tile;
    if any(pixel >= frame.size) {
        return;
    }
    let ray = pixel_ray(pixel);
    let span = span_in_volume(ray);
    var color = vec4f(frame.background, 1.0);
    if span.x < span.y {
        let light = light_along(ray, span);
        color = vec4f(final_color(light), f32(!cut_short));
    }
    textureStore(picture, pixel, color);
}

// Each sample stands for the step that starts `lead` before it, cut off where the volume ends.
// `lead` is half the finest step so far.
//
// Lanes run in lockstep, and a software driver even runs the branches that no lane takes. So
// seeking and sampling have loops of their own, and empty bricks never reach the costly one.
fn light_along(ray: Ray, span: vec2f) -> Light {
    var lead = FAR;
    var end = FAR;
    var light = Light(vec3f(0), 1.0, 0.0);
    var t = span.x;
    loop {
        var page: Page;
        var run: Run;
        var n: f32;
        var remaining: f32;
        // The condition repeats the break's: with one exit, Mesa 22's OpenGL loses these values.
        while t < end {
            page = page_at(ray.origin + t * ray.direction);
            let entering = lead == FAR;
            lead = min(lead, 0.5 * step_in(ray, page));
            t += select(0.0, lead, entering);
            end = span.y + lead;
            run = run_in_brick(ray, page, t, end);
            // Every brick advances the ray, but the first may lie wholly before the first sample.
            run.count = max(run.count, f32(!entering));
            n = next_visible(page, run, 0.0);
            remaining = end - t;
            // A step too small for float32 at this distance would never end the loop.
            t = max(t + run.count * run.step, t * 1.0000002);
            if (n < run.count) | !(t < end) {
                break;
            }
        }
        light = light_in_brick(light, page, run, n, remaining);
        if !(t < end) | is_spent(light) {
            break;
        }
    }
    cut_short |= (t < end) & !is_spent(light);
    return light;
}

// Four samples between two looks at the distance map. They are written out because Mesa's
// software driver ends a ray after 65535 turns of all its loops together.
fn light_in_brick(before: Light, page: Page, run: Run, start: f32, remaining: f32) -> Light {
    var light = before;
    var n = start;
    loop {
        light = with_sample(light, page, run, n, remaining);
        light = with_sample(light, page, run, n + 1.0, remaining);
        light = with_sample(light, page, run, n + 2.0, remaining);
        light = with_sample(light, page, run, n + 3.0, remaining);
        n = next_visible(page, run, select(n + 4.0, run.count, is_spent(light)));
        if n >= run.count {
            break;
        }
    }
    cut_short |= n < run.count;
    return light;
}

fn with_sample(light: Light, page: Page, run: Run, n: f32, remaining: f32) -> Light {
    let thickness = clamp(remaining - n * run.step, 0.0, run.step);
    return add_sample(light, page, point_of(run, n), select(0.0, thickness, n < run.count));
}
