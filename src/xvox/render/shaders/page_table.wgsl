// From a point to the finest brick that holds it. page_table.py builds the table.

override BRICK: f32;  // voxels along a brick edge

const PAGES_IN_ROW = 64u;
const PRESENT = 1u;
const REFINED = 2u;  // finer bricks cover all of this one that is in view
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

// The result is still REFINED if the point lies on the very rim of the finer bricks.
fn page_at(point: vec3f) -> Page {
    var page: Page;
    var number = frame.base_level;
    var tries = 0u;
    // One loop both probes the table and descends through the levels.
    loop {
        let level = frame.levels[number];
        let in_bricks = (point * level.scale + level.shift) / BRICK;
        let brick = clamp(floor(in_bricks), vec3f(0), level.last_brick);
        let key = vec4u(vec3u(brick), number);
        let row = (dot(key, HASH_FACTORS) + tries) & frame.page_mask;
        let texel = vec2u(row % PAGES_IN_ROW * 2u, row / PAGES_IN_ROW);
        let entry = textureLoad(pages, texel + vec2u(1u, 0u), 0);
        let vacant = entry.y == 0u;
        let found = !vacant & all(textureLoad(pages, texel, 0) == key);
        if found {
            let slot = (vec3u(entry.x) >> vec3u(0u, 8u, 16u)) & vec3u(255u);
            page = Page(level, brick, slot, entry.y, bitcast<f32>(entry.z), bitcast<f32>(entry.w));
        }
        if vacant | (found & ((entry.y & REFINED) == 0u)) {
            break;
        }
        tries = select(tries + 1u, 0u, found);
        number -= u32(found);
    }
    return page;
}
