// Reads values inside one brick, where coordinates run from 0 to BRICK.

override BORDER: f32;       // ghost voxels that let filtering cross a seam
override HALF_FLOATS: bool;
override ANY_NAN: bool;
override NEAREST: u32;      // a bit for the image and each overlay, set if it is a label image

const ENTRIES = 4096.0;
const ENTRIES_IN_ROW = 64u;

@group(0) @binding(2) var trilinear: sampler;
@group(0) @binding(4) var atlas: texture_3d<f32>;
// The transfer functions: a square of entries for each channel, for the labels, and for each overlay.
@group(0) @binding(6) var transfer: texture_2d<u32>;

struct Material {
    color: vec3f,
    extinction: f32,  // how often light is halved along one finest spacing
}

fn clamp_to_brick(point: vec3f) -> vec3f {
    return clamp(point, vec3f(0), vec3f(BRICK));
}

fn brick_to_atlas(texels: Texels, point: vec3f) -> vec3f {
    return vec3f(texels.slot) * (BRICK + 2.0 * BORDER) + BORDER + point;
}

fn is_nearest(layer: u32) -> bool {
    return NEAREST != 0u && ((NEAREST >> layer) & 1u) != 0u;
}

fn windowed_at(layer: u32, texels: Texels, point: vec3f) -> f32 {
    if is_nearest(layer) {
        return nearest_texel(texels, point) * texels.gain + texels.bias;
    }
    return interpolate(texels, point);
}

fn interpolate(texels: Texels, point: vec3f) -> f32 {
    let place = brick_to_atlas(texels, point) * (1.0 / vec3f(textureDimensions(atlas)));
    return textureSampleLevel(atlas, trilinear, place, 0.0).r * texels.gain + texels.bias;
}

fn nearest_texel(texels: Texels, point: vec3f) -> f32 {
    return textureLoad(atlas, vec3i(brick_to_atlas(texels, floor(point))), 0).r;
}

// In a brick that contains NaN, the lowest bit of a texel is set where the voxel is NaN.
fn is_number(texels: Texels, point: vec3f) -> bool {
    if !ANY_NAN {
        return true;
    }
    let texel = nearest_texel(texels, point);
    let bits = select(u32(texel * 65535.0 + 0.5), pack2x16float(vec2f(texel)), HALF_FLOATS);
    return ((texels.flags & HAS_NAN) == 0u) | ((bits & 1u) == 0u);
}

// Returns how far rounding to a texel may have moved a windowed value.
fn bound_rounding(texels: Texels, windowed: f32) -> f32 {
    // A half float has 11 bits, and is made from one of 65536 steps, which is 1/32 of a texel.
    let of_half = abs(windowed - texels.bias) / 2048.0 + texels.gain / 64.0;
    let half_step = select(texels.gain / 131070.0, of_half, HALF_FLOATS);
    // The bit that marks NaN costs another whole step.
    let most = half_step * select(1.0, 3.0, (texels.flags & HAS_NAN) != 0u);
    return select(0.0, most, (texels.flags & ROUNDED) != 0u);
}

// Returns the gradient per voxel of the brick's level. Half a voxel each way stays in the border.
fn gradient_at(layer: u32, texels: Texels, point: vec3f) -> vec3f {
    if is_nearest(layer) {
        return label_gradient(texels, point);
    }
    let half = vec2f(0.5, 0.0);
    return vec3f(
        interpolate(texels, point + half.xyy) - interpolate(texels, point - half.xyy),
        interpolate(texels, point + half.yxy) - interpolate(texels, point - half.yxy),
        interpolate(texels, point + half.yyx) - interpolate(texels, point - half.yyx),
    );
}

fn look_up_material(channel: u32, windowed: f32) -> Material {
    let n = u32(saturate(windowed) * (ENTRIES - 1.0) + 0.5) + channel * u32(ENTRIES);
    let entry = textureLoad(transfer, vec2u(n % ENTRIES_IN_ROW, n / ENTRIES_IN_ROW), 0);
    return Material(unpack4x8unorm(entry.x).rgb, bitcast<f32>(entry.y));
}
