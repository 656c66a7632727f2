// Accumulates a pixel's light from front to back, shades surfaces, and records picks.

override SHADING: bool;
override PICKING: bool;

const MIN_TRANSMITTANCE = 1.0 / 255.0;  // less light changes an 8-bit pixel by at most 1

// In view space, the direction to a lamp above the viewer's left shoulder, and its half vector.
const TO_LAMP = vec3f(-0.32, 0.48, -0.8168);
const HALF_VECTOR = vec3f(-0.168, 0.252, -0.953);
const AMBIENT = 0.25;
const SPECULAR = 0.2;
const SHININESS = 32.0;
const MIN_GRADIENT = 0.01;  // in window widths per voxel; below this, the shading fades out

var<private> light = vec3f(0);
var<private> transmittance = 1.0;
var<private> best_score = 0.0;

// `gradient` is per voxel of the page's level.
fn shade(color: vec3f, gradient: vec3f, page: Page, layer: u32) -> vec3f {
    let in_view = (gradient * page.level.scale) * frame.layers[layer].view_to_voxel;
    let normal = in_view * inverseSqrt(dot(in_view, in_view) + 1e-30);
    let diffuse = AMBIENT + (1.0 - AMBIENT) * abs(dot(normal, TO_LAMP));
    let highlight = SPECULAR * pow(max(abs(dot(normal, HALF_VECTOR)), 1e-3), SHININESS);
    return mix(color, color * diffuse + highlight, saturate(length(gradient) / MIN_GRADIENT));
}

// Adds a slab that halves the light `depth` times. Returns the fraction of light that it absorbs.
fn absorb(color: vec3f, depth: f32) -> f32 {
    let absorbed = transmittance * (1.0 - exp2(-select(depth, 0.0, transmittance < MIN_TRANSMITTANCE)));
    light += color * absorbed;
    transmittance -= absorbed;
    return absorbed;
}

// A pick finds the sample with the highest score. Of equal samples it finds the first.
fn offer_pick(score: f32, t: f32, page: Page, layer: u32) {
    if PICKING && score > best_score {
        best_score = score;
        results[PICKED_T] = bitcast<u32>(t);
        results[PICKED_LEVEL] = page.number;
        results[PICKED_LAYER] = layer + 1u;
    }
}
