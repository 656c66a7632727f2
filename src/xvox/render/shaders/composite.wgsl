// What a sample adds to its pixel.

override MIP: bool;
override SHADING: bool;

const ENTRIES = 4096.0;
const ENTRIES_IN_ROW = 64u;
const SPENT = 1.0 / 255.0;  // light below this cannot change an 8-bit pixel by more than 1

// In view space: a lamp above the viewer's left shoulder, and halfway between it and the eye.
const TO_LAMP = vec3f(-0.32, 0.48, -0.8168);
const TO_GLINT = vec3f(-0.168, 0.252, -0.953);
const AMBIENT = 0.25;
const SPECULAR = 0.2;
const SHININESS = 32.0;
const FLAT = 0.01;  // a gradient this small, in windows per voxel, is no surface

@group(0) @binding(6) var transfer: texture_2d<u32>;

struct Light {
    color: vec3f,
    transmitted: f32,
    peak: f32,
}

struct Material {
    color: vec3f,
    extinction: f32,  // how often light is halved along one finest spacing
}

fn material_of(windowed: f32) -> Material {
    let n = u32(saturate(windowed) * (ENTRIES - 1.0) + 0.5);
    let entry = textureLoad(transfer, vec2u(n % ENTRIES_IN_ROW, n / ENTRIES_IN_ROW), 0);
    return Material(unpack4x8unorm(entry.x).rgb, bitcast<f32>(entry.y));
}

fn lit(color: vec3f, page: Page, point: vec3f) -> vec3f {
    let gradient = gradient_at(page, point);
    let in_view = (gradient * page.level.scale) * frame.view_to_voxel;
    let normal = in_view * inverseSqrt(dot(in_view, in_view) + 1e-30);
    let diffuse = AMBIENT + (1.0 - AMBIENT) * abs(dot(normal, TO_LAMP));
    let glint = SPECULAR * pow(max(abs(dot(normal, TO_GLINT)), 1e-3), SHININESS);
    return mix(color, color * diffuse + glint, saturate(length(gradient) / FLAT));
}

// `thickness` is the length of ray that the sample stands for; with none it adds nothing.
fn add_sample(light: Light, page: Page, point: vec3f, thickness: f32) -> Light {
    let windowed = windowed_at(page, point);
    if MIP {
        return Light(light.color, 1.0, max(light.peak, select(0.0, windowed, thickness > 0.0)));
    }
    let material = material_of(windowed);
    let depth = select(material.extinction * thickness, 0.0, is_spent(light));
    let absorbed = light.transmitted * (1.0 - exp2(-depth));
    var color = material.color;
    if SHADING && depth > 0.0 {
        color = lit(color, page, point);
    }
    return Light(light.color + color * absorbed, light.transmitted - absorbed, 0.0);
}

fn is_spent(light: Light) -> bool {
    return select((light.transmitted < SPENT), (light.peak >= 1.0), MIP);
}

fn final_color(light: Light) -> vec3f {
    if MIP {
        return material_of(light.peak).color;
    }
    return light.color + light.transmitted * frame.background;
}
