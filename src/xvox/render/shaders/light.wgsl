// The light that reaches a pixel, front to back, and how surfaces are lit.

override SHADING: bool;
override PICKING: bool;

const MIN_TRANSMITTANCE = 1.0 / 255.0;  // light below this cannot change an 8-bit pixel by more than 1

// In view space: a lamp above the viewer's left shoulder, and halfway between it and the eye.
const TO_LAMP = vec3f(-0.32, 0.48, -0.8168);
const TO_GLINT = vec3f(-0.168, 0.252, -0.953);
const AMBIENT = 0.25;
const SPECULAR = 0.2;
const SHININESS = 32.0;
const FLAT = 0.01;  // a gradient this small, in windows per voxel, is no surface

var<private> light = vec3f(0);
var<private> transmitted = 1.0;
var<private> best_claim = 0.0;

// `gradient` is per voxel of the page's level.
fn lit(color: vec3f, gradient: vec3f, page: Page, layer: u32) -> vec3f {
    let in_view = (gradient * page.level.scale) * frame.layers[layer].view_to_voxel;
    let normal = in_view * inverseSqrt(dot(in_view, in_view) + 1e-30);
    let diffuse = AMBIENT + (1.0 - AMBIENT) * abs(dot(normal, TO_LAMP));
    let glint = SPECULAR * pow(max(abs(dot(normal, TO_GLINT)), 1e-3), SHININESS);
    return mix(color, color * diffuse + glint, saturate(length(gradient) / FLAT));
}

// `depth` is how often the slab halves the light. It returns the part that the slab takes.
fn absorb(color: vec3f, depth: f32) -> f32 {
    let absorbed = transmitted * (1.0 - exp2(-select(depth, 0.0, transmitted < MIN_TRANSMITTANCE)));
    light += color * absorbed;
    transmitted -= absorbed;
    return absorbed;
}

// A pick finds the sample with the greatest claim on its pixel, and the first of equals.
fn claim(strength: f32, t: f32, page: Page, layer: u32) {
    if PICKING && strength > best_claim {
        best_claim = strength;
        results[PICKED_T] = bitcast<u32>(t);
        results[PICKED_LEVEL] = page.number;
        results[PICKED_LAYER] = layer + 1u;
    }
}
