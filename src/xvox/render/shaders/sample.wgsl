// One sample of direct volume rendering: the colour that it emits and the light that it absorbs.

override RGB: bool;
override BY_LEVEL: bool;

// The t at which the ray passes a clip plane. The cut is unlit, as the gradient is not its normal.
var<private> cut_at = -FAR;
const UNLIT_VOXELS = 2.0;

// The ray's running mean of the lighting, the sum of its weights, and the t of its latest sample.
var<private> lighting = UNLIT;
var<private> lighting_weight = 0.0;
var<private> lit_at = -FAR;
const HALF_LIFE = 0.5;  // of a weight, in voxels

struct Sample {
    color: vec3f,
    extinction: f32,
    // The rest describes the most opaque channel or overlay, which is lit and picked.
    densest: Texels,
    point: vec3f,
    scale: vec3f,  // of its level
    level: u32,
    layer: u32,
}

fn classify(at: Cursor, n: f32) -> Sample {
    let sample = classify_image(at.page, point_at(at, n));
    if MIXED {
        return mix_overlays(sample, n);
    }
    return sample;
}

// Adds the channels' colours, each weighted by its extinction relative to the largest.
fn classify_image(page: Page, point: vec3f) -> Sample {
    var sample = Sample(vec3f(0), 0.0, page.first, point, page.level.scale, page.number, IMAGE);
    for (var c = 0u; c < CHANNELS; c++) {
        let texels = get_texels(page, c);
        let material = look_up_material(c, windowed_at(IMAGE, texels, point));
        let own = select(0.0, material.extinction, is_number(texels, point));
        sample.color += material.color * select(own, 1.0, RGB | (CHANNELS == 1u));
        if CHANNELS > 1u && own > sample.extinction {
            sample.densest = texels;
        }
        sample.extinction = max(sample.extinction, own);
    }
    if CHANNELS > 1u && !RGB {
        sample.color = saturate(sample.color / max(sample.extinction, 1e-30));
    }
    if BY_LEVEL {
        sample.color = level_color(page.number);
    }
    return sample;
}

fn composite(sample: Sample, t: f32, thickness: f32) {
    var color = sample.color;
    let depth = sample.extinction * thickness;
    if SHADING && depth > 0.0 {
        color = apply_lighting(color, light_sample(sample, t, thickness));
    }
    offer_pick(absorb(color, depth), t, sample.level, sample.layer);
}

// On the crest of a thin wall the gradient is weak and swings round, so a sample that happens to
// fall there would leave a ring. Hence each sample counts by the strength of its gradient, in a
// mean with those just before it.
fn light_sample(sample: Sample, t: f32, thickness: f32) -> vec2f {
    let voxel = thickness / step_voxels;
    let gradient = gradient_at(sample.layer, sample.densest, sample.point);
    let below_cut = smoothstep(UNLIT_VOXELS, 2.0 * UNLIT_VOXELS, (t - cut_at) / voxel);
    let own = mix(UNLIT, shade(gradient, sample.scale, sample.layer), below_cut);
    let weight = max(length(gradient), MIN_GRADIENT) * step_voxels;
    lighting_weight = lighting_weight * exp2(max((lit_at - t) / (HALF_LIFE * voxel), -99.0)) + weight;
    lighting = mix(lighting, own, weight / lighting_weight);
    lit_at = t;
    return lighting;
}

// The colours of the levels are the last entries of the labels' transfer function.
fn level_color(number: u32) -> vec3f {
    return look_up_material(CHANNELS, 1.0 - f32(number) / (ENTRIES - 1.0)).color;
}
