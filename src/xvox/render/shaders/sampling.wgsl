// The loops that take a ray's samples, brick by brick.

override STEP: f32;  // voxels from one sample to the next

// Whether the driver broke off one of the ray's loops.
var<private> cut_short = false;

// Lanes run in lockstep, and a software driver even runs the branches that no lane takes. So
// seeking and sampling have loops of their own, and empty bricks never reach the costly one.
fn sample_along(ray: Ray, span: vec2f, phase: f32) {
    var at = cursor_before(span);
    loop {
        at = seek(at, IMAGE, ray, span.y, STEP, phase, peak_so_far());
        if MODE == DVR && SHADING && !LABELLED {
            light_in_brick(at);
        } else {
            sample_in_brick(at);
        }
        if !(at.next < at.end) | is_spent() {
            break;
        }
    }
    cut_short |= (at.next < at.end) & !is_spent();
}

// Six samples between two looks at the distance map. They are written out because Mesa's
// software driver ends a ray after 65535 turns of all its loops together.
fn sample_in_brick(at: Cursor) {
    var n = at.n;
    loop {
        take_sample(at, n);
        if !LABELLED {
            take_sample(at, n + 1.0);
            take_sample(at, n + 2.0);
            take_sample(at, n + 3.0);
            take_sample(at, n + 4.0);
            take_sample(at, n + 5.0);
        }
        n += select(6.0, 1.0, LABELLED);
        n = next_visible(at, select(n, at.count, is_spent()), peak_so_far());
        if n >= at.count {
            break;
        }
    }
    cut_short |= n < at.count;
}

fn take_sample(at: Cursor, n: f32) {
    let thickness = thickness_of(at, n);
    add_sample(at.page, point_of(at, n), t_of(at, n), thickness);
}

// Lighting costs six more fetches, so lanes first look for a pair of samples that needs it.
fn light_in_brick(at: Cursor) {
    var n = at.n;
    loop {
        var near: Matter;
        var far: Matter;
        loop {
            near = matter_at(at.page, point_of(at, n));
            far = matter_at(at.page, point_of(at, n + 1.0));
            let shows = near.extinction + far.extinction > 0.0;
            if !shows {
                n = next_visible(at, n + 2.0, -1.0);
            }
            if shows | (n >= at.count) {
                break;
            }
        }
        take_matter(near, at, n);
        take_matter(far, at, n + 1.0);
        n += 2.0;
        if (n >= at.count) | is_spent() {
            break;
        }
    }
    cut_short |= (n < at.count) & !is_spent();
}

fn take_matter(matter: Matter, at: Cursor, n: f32) {
    add_matter(matter, at.page, point_of(at, n), t_of(at, n), thickness_of(at, n));
}
