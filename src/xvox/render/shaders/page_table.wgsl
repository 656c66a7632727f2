// From a point to the finest brick that holds it. page_table.py builds the table.

override BRICK: f32;  // voxels along a brick edge

const PAGES_IN_ROW = 64u;
const PRESENT = 1u;
const REFINED = 2u;    // finer bricks cover all of this one that is in view
const INVISIBLE = 4u;  // no sample in it can change a pixel
const HASH_FACTORS = vec4u(1u, 19349663u, 83492791u, 2654435761u);

// Two texels a page: its key, then its slot, flags, gain and bias.
@group(0) @binding(3) var pages: texture_2d<u32>;

struct Page {
    level: Level,
    brick: vec3f,
    slot: vec3u,
    flags: u32,
    gain: f32,  // `texel * gain + bias` is the windowed value
    bias: f32,
}

fn page_at_level(point: vec3f, number: u32) -> Page {
    let level = frame.levels[number];
    let brick = clamp(floor((point * level.scale + level.shift) / BRICK), vec3f(0), level.last_brick);
    let key = vec4u(vec3u(brick), number);
    var row = dot(key, HASH_FACTORS);
    var entry: vec4u;
    loop {
        row &= frame.page_mask;
        let texel = vec2u(row % PAGES_IN_ROW * 2u, row / PAGES_IN_ROW);
        entry = textureLoad(pages, texel + vec2u(1u, 0u), 0);
        if (entry.y == 0u) | all(textureLoad(pages, texel, 0) == key) {
            break;
        }
        row += 1u;
    }
    let slot = (vec3u(entry.x) >> vec3u(0u, 8u, 16u)) & vec3u(255u);
    return Page(level, brick, slot, entry.y, bitcast<f32>(entry.z), bitcast<f32>(entry.w));
}

// The result is still REFINED if the point lies on the very rim of the finer bricks.
fn page_at(point: vec3f) -> Page {
    var page = page_at_level(point, frame.base_level);
    for (var number = frame.base_level; (page.flags & REFINED) != 0u; number -= 1u) {
        let finer = page_at_level(point, number - 1u);
        if finer.flags == 0u {
            break;
        }
        page = finer;
    }
    return page;
}
