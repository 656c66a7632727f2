// Finds the finest loaded brick that contains a point. page_table.py builds the table.

override BRICK: f32;  // voxels along a brick edge
override CHANNELS: u32;

const PAGES_IN_ROW = 64u;
const LOADED = 2u;   // if unset, a ray that enters requests the brick and uses a coarser one
const REFINED = 4u;  // finer pages cover the part of this brick that is in view
const HAS_NAN = 8u;
const ROUNDED = 16u;  // the texels are not the exact values
const HASH_FACTORS = vec4u(1u, 19349663u, 83492791u, 2654435761u);

// A page has one texel for its key, then one for each channel with its slot, flags, gain and bias.
@group(0) @binding(3) var pages: texture_2d<u32>;

// The output: six header words, then a flag for each page that a ray has entered, then the pixels.
@group(0) @binding(1) var<storage, read_write> results: array<u32>;
const CUT_SHORT = 0u;
const PICKED_T = 1u;
const PICKED_LEVEL = 2u;
const PICKED_LAYER = 3u;
const LABEL_T = 4u;
const LABEL_LEVEL = 5u;  // plus 1
const HEADER_WORDS = 6u;

// One channel of a brick.
struct Texels {
    slot: vec3u,
    flags: u32,
    gain: f32,  // `texel * gain + bias` is the windowed value
    bias: f32,
}

struct Page {
    level: Level,
    number: u32,  // of the level
    brick: vec3f,
    reach: f32,  // the distance along the ray at which another page takes over
    place: vec2u,   // in the `pages` texture
    first: Texels,  // the first channel
}

fn unpack_texels(entry: vec4u) -> Texels {
    let slot = (vec3u(entry.x) >> vec3u(0u, 8u, 16u)) & vec3u(255u);
    return Texels(slot, entry.y, bitcast<f32>(entry.z), bitcast<f32>(entry.w));
}

fn get_texels(page: Page, channel: u32) -> Texels {
    if channel == 0u {
        return page.first;
    }
    return unpack_texels(textureLoad(pages, page.place + vec2u(1u + channel, 0u), 0));
}

fn page_at(layer: u32, point: vec3f, direction: vec3f) -> Page {
    var page: Page;
    var number = frame.layers[layer].base_level;
    var tries = 0u;
    var reach = FAR;
    var rising = false;
    // A single loop probes the table, descends to the finest page, and rises to a loaded one.
    loop {
        let level = frame.layers[layer].levels[number];
        let in_level = point * level.scale + level.shift;
        let brick = clamp(floor(in_level / BRICK), vec3f(0), level.last_brick);
        let key = vec4u(vec3u(brick), number | (layer << 8u));
        let row = (dot(key, HASH_FACTORS) + tries) & frame.page_mask;
        let place = vec2u(row % PAGES_IN_ROW * (1u + CHANNELS), row / PAGES_IN_ROW);
        let entry = textureLoad(pages, place + vec2u(1u, 0u), 0);
        let vacant = entry.y == 0u;
        let found = !vacant & all(textureLoad(pages, place, 0) == key);
        let descend = found & !rising & ((entry.y & REFINED) != 0u);
        let here = (found | vacant) & !descend;
        let to_exit = find_exit(level, brick, in_level, direction * level.scale);
        reach = select(reach, min(reach, to_exit), here);
        page = Page(level, number, brick, reach, place, unpack_texels(entry));
        if found & here {
            results[HEADER_WORDS + row] = 1u;
        }
        if here & (((entry.y & LOADED) != 0u) | (number == frame.layers[layer].coarsest_level)) {
            break;
        }
        rising |= here;
        tries = select(tries + 1u, 0u, found | vacant);
        number = number + u32(here) - u32(descend);
    }
    return page;
}

fn find_exit(level: Level, brick: vec3f, point: vec3f, direction: vec3f) -> f32 {
    let rising = direction > vec3f(0);
    // A coarse level may end before the volume does, so its outermost bricks extend without limit.
    let outermost = brick == select(vec3f(0), level.last_brick, rising);
    let to_face = ((brick + vec3f(rising)) * BRICK - point) / direction;
    return min_component(select(to_face, vec3f(FAR), outermost));
}

fn point_in_brick(page: Page, point: vec3f) -> vec3f {
    return point * page.level.scale + page.level.shift - page.brick * BRICK;
}
