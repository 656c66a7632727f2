// Finds where a ray meets spheres and triangles. hierarchy.py builds the trees and describes them.

override SHAPES: bool;

const SHAPE_TEXELS_IN_ROW = 8192u;
const EDGE_TOLERANCE = 1e-5;  // triangles overlap by this much, so that no ray slips between two

@group(0) @binding(8) var shape_texels: texture_2d<u32>;

struct Surface {
    t: f32,
    shape: u32,
    primitive: u32,  // its first texel; 0 if the ray meets nothing
    weights: vec2f,  // of a triangle's second and third vertex
}

fn load_shape_words(n: u32) -> vec4u {
    return textureLoad(shape_texels, vec2u(n % SHAPE_TEXELS_IN_ROW, n / SHAPE_TEXELS_IN_ROW), 0);
}

fn load_shape_point(n: u32) -> vec3f {
    return bitcast<vec3f>(load_shape_words(n).xyz);
}

fn ray_in_shape(number: u32) -> Ray {
    return transform_ray(view_ray, frame.shapes[number].view_to_shape, frame.shapes[number].eye);
}

// Returns the nearest surface within `span`. If there is none, its t is the span's end.
fn find_surface(span: vec2f) -> Surface {
    var found = Surface(span.y, 0u, 0u, vec2f(0));
    for (var number = 0u; number < frame.shape_count; number++) {
        let shape = frame.shapes[number];
        let ray = ray_in_shape(number);
        // A node, and a bit for each step down to it that is set if the step took the far child.
        var path = vec2u(1u, 0u);
        loop {
            path = find_leaf(shape, ray, path, vec2f(span.x, found.t));
            let first = shape.primitives + (max(path.x, shape.leaves) - shape.leaves) * shape.leaf_size * 4u;
            for (var n = 0u; n < shape.leaf_size; n++) {
                let hit = intersect(shape, ray, first + 4u * n, span.x);
                if (path.x != 0u) & (hit.x > span.x) & (hit.x < found.t) {
                    found = Surface(hit.x, number, first + 4u * n, hit.yz);
                }
            }
            path = select(leave_node(path), path, path.x == 0u);
            if path.x == 0u {
                break;
            }
        }
        cut_short |= path.x != 0u;
    }
    return found;
}

// Advances to the next leaf whose box the ray crosses, nearer children first. Node 0 is the end.
fn find_leaf(shape: Shape, ray: Ray, start: vec2u, span: vec2f) -> vec2u {
    var path = start;
    let per_length = 1.0 / ray.direction;
    loop {
        let low = load_shape_words(shape.nodes + 2u * path.x);
        let to_low = (bitcast<vec3f>(low.xyz) - ray.origin) * per_length;
        let to_high = (load_shape_point(shape.nodes + 2u * path.x + 1u) - ray.origin) * per_length;
        let enter = max(-min_component(-min(to_low, to_high)), span.x);
        let crosses = enter <= min(min_component(max(to_low, to_high)), span.y);
        let is_leaf = crosses & (path.x >= shape.leaves);
        let is_backwards = any((vec3u(0u, 1u, 2u) == vec3u(low.w)) & (per_length < vec3f(0)));
        let down = vec2u(2u * path.x + u32(is_backwards), 2u * path.y);
        path = select(select(leave_node(path), down, crosses), path, is_leaf);
        if is_leaf | (path.x == 0u) {
            break;
        }
    }
    return path;
}

// Climbs past the far children, and moves to the sibling of the node that it reaches.
fn leave_node(path: vec2u) -> vec2u {
    let steps = firstTrailingBit(~path.y);
    return vec2u((path.x >> steps) ^ 1u, (path.y >> steps) | 1u);
}

// Returns the t at which a ray meets a primitive, or FAR, and then the weights of `Surface`.
fn intersect(shape: Shape, ray: Ray, texel: u32, after: f32) -> vec3f {
    let first = bitcast<vec4f>(load_shape_words(texel));
    let offset = ray.origin - first.xyz;
    if shape.is_spheres != 0u {
        // Measuring from the point of closest approach keeps small, distant spheres precise.
        let squared_length = dot(ray.direction, ray.direction);
        let closest = -dot(offset, ray.direction) / squared_length;
        let miss = offset + closest * ray.direction;
        let squared_half = (first.w * first.w - dot(miss, miss)) / squared_length;
        let half = sqrt(max(squared_half, 0.0));
        let t = select(closest + half, closest - half, closest - half > after);
        return vec3f(select(FAR, t, squared_half > 0.0), 0.0, 0.0);
    }
    // Solve `offset + t * direction = u * second + v * third` by Cramer's rule.
    let second = load_shape_point(texel + 1u) - first.xyz;
    let third = load_shape_point(texel + 2u) - first.xyz;
    let normal = cross(second, third);
    let swept = cross(ray.direction, offset);
    let determinant = dot(ray.direction, normal);
    let solution = vec3f(-dot(offset, normal), dot(swept, third), -dot(swept, second)) / determinant;
    let margin = min_component(vec3f(solution.yz, 1.0 - solution.y - solution.z));
    return select(vec3f(FAR), solution, (determinant != 0.0) & (margin >= -EDGE_TOLERANCE));
}

fn add_surface(surface: Surface) {
    let shape = frame.shapes[surface.shape];
    let ray = ray_in_shape(surface.shape);
    let colors = load_shape_words(surface.primitive + 3u);
    let weights = vec3f(1.0 - surface.weights.x - surface.weights.y, surface.weights);
    var rgba = vec4f(0);
    var normal = vec3f(0);
    for (var n = 0u; n < 3u; n++) {
        rgba += weights[n] * unpack4x8unorm(colors[n]);
        normal += weights[n] * unpack4x8snorm(load_shape_words(surface.primitive + n).w).xyz;
    }
    rgba = vec4f(select(shape.color, rgba.rgb, shape.color.r < 0.0), rgba.a * shape.opacity);
    if shape.is_spheres != 0u {
        normal = ray.origin + surface.t * ray.direction - load_shape_point(surface.primitive);
    }
    let lit = apply_lighting(rgba.rgb, illuminate(normalize(normal * shape.view_to_shape)));
    let absorbed = absorb(select(rgba.rgb, lit, frame.lights_shapes != 0u), -log2(max(1.0 - rgba.a, 1e-12)));
    // A point is picked wherever it can be seen, and a mesh wherever it makes most of the pixel.
    let stands_out = absorbed > select(0.5, 0.05, shape.is_spheres != 0u);
    let score = select(absorbed, SHAPE_SCORE + f32(shape.is_spheres), stands_out);
    offer_pick(score, surface.t, colors.w, MAX_LAYERS + surface.shape);
}
