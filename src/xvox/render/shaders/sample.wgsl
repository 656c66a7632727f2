// One sample of direct volume rendering: the colour that it emits and the light that it absorbs.

override RGB: bool;
override BY_LEVEL: bool;

// The t at which the ray passes a clip plane. The cut is unlit, as the gradient is not its normal.
var<private> cut_at = -FAR;
const UNLIT_STEPS = 4.0;

struct Sample {
    color: vec3f,
    extinction: f32,
    densest: Texels,  // the most opaque channel, whose gradient is used for lighting
}

// Adds the channels' colours, each weighted by its extinction relative to the largest.
fn classify(page: Page, point: vec3f) -> Sample {
    var sample = Sample(vec3f(0), 0.0, page.first);
    for (var c = 0u; c < CHANNELS; c++) {
        let texels = get_texels(page, c);
        let material = look_up_material(c, windowed_at(texels, point));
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

fn composite(sample: Sample, page: Page, point: vec3f, t: f32, thickness: f32) {
    var color = sample.color;
    let depth = sample.extinction * thickness;
    if SHADING && depth > 0.0 {
        let below_cut = smoothstep(UNLIT_STEPS, 2.0 * UNLIT_STEPS, (t - cut_at) / thickness);
        color = mix(color, shade(color, gradient_at(sample.densest, point), page, IMAGE), below_cut);
    }
    offer_pick(absorb(color, depth), t, page, IMAGE);
}

// The colours of the levels are the last entries of the labels' transfer function.
fn level_color(number: u32) -> vec3f {
    return look_up_material(CHANNELS, 1.0 - f32(number) / (ENTRIES - 1.0)).color;
}
