// Sampling and leaping inside one brick, where points run from 0 to BRICK.

override BORDER: f32;  // ghost voxels that let filtering cross a seam
override CELL: f32;    // voxels along the edge of a cell of the distance map
override STEP: f32;    // voxels from one sample to the next
override SKIPPING: bool;

@group(0) @binding(2) var trilinear: sampler;
@group(0) @binding(4) var atlas: texture_3d<f32>;
@group(0) @binding(5) var distances: texture_3d<u32>;

// The samples that a ray takes in one brick: `first + n * stride` for n below `count`.
struct Run {
    first: vec3f,
    stride: vec3f,  // STEP voxels of the brick's level long
    step: f32,      // the same, in t
    count: f32,
}

fn step_in(ray: Ray, page: Page) -> f32 {
    return STEP / length(ray.direction * page.level.scale);
}

fn run_in_brick(ray: Ray, page: Page, t: f32, end: f32) -> Run {
    let level = page.level;
    let first = (ray.origin + t * ray.direction) * level.scale + level.shift - page.brick * BRICK;
    let direction = ray.direction * level.scale;
    let step = step_in(ray, page);
    let rising = direction > vec3f(0);
    // A coarse level may stop short of the volume's faces, so its outer bricks have no far side.
    let outermost = page.brick == select(vec3f(0), level.last_brick, rising);
    let to_face = (select(vec3f(0), vec3f(BRICK), rising) - first) / direction;
    let reach = min(least(select(to_face, vec3f(FAR), outermost)), end - t);
    let settled = (page.flags & (PRESENT | REFINED)) == PRESENT;
    return Run(first, direction * step, step, select(0.0, ceil(reach / step), settled));
}

fn point_of(run: Run, n: f32) -> vec3f {
    return clamp(run.first + n * run.stride, vec3f(0), vec3f(BRICK));
}

fn windowed_at(page: Page, point: vec3f) -> f32 {
    let corner = vec3f(page.slot) * (BRICK + 2.0 * BORDER) + BORDER;
    let place = (corner + point) * (1.0 / vec3f(textureDimensions(atlas)));
    return textureSampleLevel(atlas, trilinear, place, 0.0).r * page.gain + page.bias;
}

// Per voxel of the brick's level. Half a voxel each way stays within the ghost border.
fn gradient_at(page: Page, point: vec3f) -> vec3f {
    let half = vec2f(0.5, 0.0);
    return vec3f(
        windowed_at(page, point + half.xyy) - windowed_at(page, point - half.xyy),
        windowed_at(page, point + half.yxy) - windowed_at(page, point - half.yxy),
        windowed_at(page, point + half.yyx) - windowed_at(page, point - half.yyx),
    );
}

// The first sample from n on that lies in a visible cell, or else one past the run's end.
fn next_visible(page: Page, run: Run, start: f32) -> f32 {
    let cells = BRICK / CELL;
    let corner = vec3i(page.slot) * i32(cells);
    let rising = run.stride > vec3f(0);
    let per_voxel = 1.0 / run.stride;
    var n = start;
    if !SKIPPING {
        return n;
    }
    loop {
        let point = point_of(run, n);
        let cell = min(floor(point / CELL), vec3f(cells - 1.0));
        let distance = f32(textureLoad(distances, corner + vec3i(cell), 0).r);
        // Every cell nearer than `distance` is empty: leave that cube.
        let face = (cell + select(vec3f(1.0 - distance), vec3f(distance), rising)) * CELL;
        n += select(max(ceil(least((face - point) * per_voxel)), 1.0), 0.0, distance == 0.0);
        if (distance == 0.0) | (n >= run.count) {
            break;
        }
    }
    return n;
}
