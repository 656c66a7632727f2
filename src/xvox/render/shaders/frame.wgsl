// What one frame is drawn from, and the ray of each pixel.
//
// Voxel space is level 0's, ordered (i, j, k), where voxel n spans n to n + 1.
// View space is (right, up, forward) in the world, counted in finest spacings.

const MOST_LEVELS = 64;
const FAR = 1e30;

// A point of voxel space is `point * scale + shift` in the level's own voxels.
struct Level {
    scale: vec3f,
    shift: vec3f,
    last_brick: vec3f,
}

struct Frame {
    view_to_voxel: mat3x3f,
    eye: vec3f,
    pixel: f32,         // a pixel's width at the eye; 0 in perspective
    shape: vec3f,
    pixel_growth: f32,  // and its growth with depth; 0 if orthographic
    background: vec3f,
    base_level: u32,
    size: vec2u,
    page_mask: u32,
    tile_count: u32,
    levels: array<Level, MOST_LEVELS>,
}

@group(0) @binding(0) var<uniform> frame: Frame;

// `origin + t * direction` is in voxel space, while t measures the world.
struct Ray {
    origin: vec3f,
    direction: vec3f,
}

fn pixel_ray(pixel: vec2u) -> Ray {
    let from_center = (vec2f(pixel) + 0.5 - 0.5 * vec2f(frame.size)) * vec2f(1.0, -1.0);
    let start = vec3f(from_center * frame.pixel, 0.0);
    let heading = normalize(vec3f(from_center * frame.pixel_growth, 1.0));
    let direction = frame.view_to_voxel * heading;
    // No component is 0, so that dividing by it gives no NaN.
    let tiny = vec3f(1e-20);
    return Ray(
        frame.eye + frame.view_to_voxel * start,
        select(direction, tiny, abs(direction) < tiny),
    );
}

// The t at which a ray enters the volume, and at which it leaves. A miss leaves before it enters.
fn span_in_volume(ray: Ray) -> vec2f {
    let to_low = -ray.origin / ray.direction;
    let to_high = (frame.shape - ray.origin) / ray.direction;
    return vec2f(max(0.0, -least(-min(to_low, to_high))), least(max(to_low, to_high)));
}

fn least(three: vec3f) -> f32 {
    return min(three.x, min(three.y, three.z));
}
