// The loops that take a ray's samples, brick by brick.

override STEP: f32;  // voxels from one sample to the next

// True if the driver has broken off one of the ray's loops.
var<private> cut_short = false;

// Lanes run in lockstep, and a software driver even runs the branches that no lane takes. So
// seeking and sampling have loops of their own, and empty bricks never reach the costly one.
fn sample_along(ray: Ray, span: vec2f, phase: f32) {
    var at = start_cursor(span);
    if MIXED {
        // This makes `seek` begin the first part.
        at.end = 0.0;
        start_parts(ray, span);
    }
    loop {
        at = seek(at, IMAGE, ray, span.y, STEP, phase, peak_so_far());
        if MODE == DVR && SHADING && !LABELLED {
            light_in_brick(at);
        } else {
            sample_in_brick(at);
        }
        if !has_more(at, MIXED, span.y) | is_finished() {
            break;
        }
    }
    cut_short |= has_more(at, MIXED, span.y) & !is_finished();
}

// Takes six samples for each look at the distance map. They are unrolled because Mesa's
// software driver stops a ray after 65535 iterations of all its loops together.
fn sample_in_brick(at: Cursor) {
    var n = at.n;
    loop {
        add_sample(at, n);
        if !LABELLED {
            add_sample(at, n + 1.0);
            add_sample(at, n + 2.0);
            add_sample(at, n + 3.0);
            add_sample(at, n + 4.0);
            add_sample(at, n + 5.0);
        }
        n += select(6.0, 1.0, LABELLED);
        n = next_visible_in_any(at, select(n, at.count, is_finished()), peak_so_far());
        if n >= at.count {
            break;
        }
    }
    cut_short |= n < at.count;
}

// Lighting costs six more texture reads, so each lane first finds a pair of samples that needs it.
fn light_in_brick(at: Cursor) {
    var n = at.n;
    loop {
        var near: Sample;
        var far: Sample;
        loop {
            near = classify(at, n);
            far = classify(at, n + 1.0);
            let shows = near.extinction + far.extinction > 0.0;
            if !shows {
                n = next_visible_in_any(at, n + 2.0, -1.0);
            }
            if shows | (n >= at.count) {
                break;
            }
        }
        composite_at(near, at, n);
        composite_at(far, at, n + 1.0);
        n += 2.0;
        if (n >= at.count) | is_finished() {
            break;
        }
    }
    cut_short |= (n < at.count) & !is_finished();
}

fn composite_at(sample: Sample, at: Cursor, n: f32) {
    composite(sample, t_at(at, n), thickness_at(at, n));
}
