// Accumulates a pixel's light from front to back, shades surfaces, and records picks.

override SHADING: bool;
override PICKING: bool;

const MIN_TRANSMITTANCE = 1.0 / 255.0;  // less light changes an 8-bit pixel by at most 1

// In view space, the direction to a lamp above the viewer's left shoulder, and its half vector.
const TO_LAMP = vec3f(-0.32, 0.48, -0.8168);
const HALF_VECTOR = vec3f(-0.168, 0.252, -0.953);
// Lighting is a pair: a factor for the colour, and the white that is added to it.
const UNLIT = vec2f(1.0, 0.0);
const AMBIENT = 0.25;
const SPECULAR = 0.2;
const SHININESS = 32.0;
const MIN_GRADIENT = 0.01;  // in window widths per voxel; below this, the shading fades out

// A sample's score for picking is the light that it absorbs, or one of these, which beat them all.
const PROJECTED_SCORE = 2.0;  // plus the windowed value
const OVERLAY_SCORE = 1e4;
const SHAPE_SCORE = 1e5;

var<private> light = vec3f(0);
var<private> transmittance = 1.0;
var<private> best_score = 0.0;

fn apply_lighting(color: vec3f, pair: vec2f) -> vec3f {
    return color * pair.x + pair.y;
}

// `normal` is in view space. Both sides of a surface are lit alike.
fn illuminate(normal: vec3f) -> vec2f {
    let diffuse = AMBIENT + (1.0 - AMBIENT) * abs(dot(normal, TO_LAMP));
    return vec2f(diffuse, SPECULAR * pow(max(abs(dot(normal, HALF_VECTOR)), 1e-3), SHININESS));
}

// `gradient` is per voxel of the level that has this `scale`.
fn shade(gradient: vec3f, scale: vec3f, layer: u32) -> vec2f {
    let in_view = (gradient * scale) * frame.layers[layer].view_to_voxel;
    let lit = illuminate(in_view * inverseSqrt(dot(in_view, in_view) + 1e-30));
    return mix(UNLIT, lit, saturate(length(gradient) / MIN_GRADIENT));
}

// Adds a slab that halves the light `depth` times. Returns the fraction of light that it absorbs.
fn absorb(color: vec3f, depth: f32) -> f32 {
    let absorbed = transmittance * (1.0 - exp2(-select(depth, 0.0, transmittance < MIN_TRANSMITTANCE)));
    light += color * absorbed;
    transmittance -= absorbed;
    return absorbed;
}

// A pick finds the sample with the highest score. Of equal samples it finds the first.
// For a sphere or a triangle, `level` is its number.
fn offer_pick(score: f32, t: f32, level: u32, layer: u32) {
    if PICKING && score > best_score {
        best_score = score;
        results[PICKED_T] = bitcast<u32>(t);
        results[PICKED_LEVEL] = level;
        results[PICKED_LAYER] = layer + 1u;
    }
}
