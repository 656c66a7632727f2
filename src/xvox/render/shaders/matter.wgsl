// The image as matter that absorbs and gives off light: what volume rendering adds up.

override RGB: bool;
override BY_LEVEL: bool;

// Where a clip plane lets the ray in. The values' slope is not that face's, so it is left unlit.
var<private> cut_at = -FAR;
const UNLIT_STEPS = 4.0;

struct Matter {
    color: vec3f,
    extinction: f32,
    densest: Texels,  // the channel whose slope is lit
}

// Channels add their colours, each as far as it is as opaque as the most opaque.
fn matter_at(page: Page, point: vec3f) -> Matter {
    var matter = Matter(vec3f(0), 0.0, page.first);
    for (var c = 0u; c < CHANNELS; c++) {
        let texels = texels_of(page, c);
        let material = material_of(c, windowed_at(texels, point));
        let own = select(0.0, material.extinction, is_number(texels, point));
        matter.color += material.color * select(own, 1.0, RGB | (CHANNELS == 1u));
        if CHANNELS > 1u && own > matter.extinction {
            matter.densest = texels;
        }
        matter.extinction = max(matter.extinction, own);
    }
    if CHANNELS > 1u && !RGB {
        matter.color = saturate(matter.color / max(matter.extinction, 1e-30));
    }
    if BY_LEVEL {
        matter.color = level_color(page.number);
    }
    return matter;
}

fn add_matter(matter: Matter, page: Page, point: vec3f, t: f32, thickness: f32) {
    var color = matter.color;
    let depth = matter.extinction * thickness;
    if SHADING && depth > 0.0 {
        let below_cut = smoothstep(UNLIT_STEPS, 2.0 * UNLIT_STEPS, (t - cut_at) / thickness);
        color = mix(color, lit(color, gradient_at(matter.densest, point), page, IMAGE), below_cut);
    }
    claim(absorb(color, depth), t, page, IMAGE);
}

// The levels' colours follow the labels' in the transfer table.
fn level_color(number: u32) -> vec3f {
    return material_of(CHANNELS, 1.0 - f32(number) / (ENTRIES - 1.0)).color;
}
