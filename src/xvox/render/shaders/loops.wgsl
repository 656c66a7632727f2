// The loops that take a ray's samples, brick by brick.

// The benchmarks set this, to see how far the usual picture is from a very finely sampled one.
override CONVERGED: bool;

// True if the driver has broken off one of the ray's loops.
var<private> cut_short = false;

// Where less light than these is left, a lit ray doubles its step, and then doubles it again.
const DIM = 1.0 / 8.0;
const DARK = 1.0 / 32.0;

var<private> step_voxels: f32;  // from one sample to the next, in the current brick

// Returns the voxels from one sample to the next.
fn choose_step() -> f32 {
    if CONVERGED {
        return 0.125;
    }
    // Longer steps could miss the thin parts of other layers, and of label images.
    if MODE == DVR && SHADING && !LABELLED && !MIXED && NEAREST == 0u {
        return select(select(0.5, 1.0, transmittance < DIM), 2.0, transmittance < DARK);
    }
    return select(1.0, 0.5, SHADING || MODE == ISO || NEAREST != 0u);
}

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
        step_voxels = choose_step();
        at = seek(at, IMAGE, ray, span.y, step_voxels, phase, peak_so_far());
        if MODE == DVR && SHADING && !LABELLED {
            at.next = light_in_brick(at);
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
// Returns the t of the next sample, which is in the same brick if the step must change.
fn light_in_brick(at: Cursor) -> f32 {
    var n = at.n;
    var is_done = false;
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
        composite(near, t_at(at, n), thickness_at(at, n));
        let takes_far = choose_step() == step_voxels;
        composite(far, t_at(at, n + 1.0), select(0.0, thickness_at(at, n + 1.0), takes_far));
        n += select(1.0, 2.0, takes_far);
        is_done = (n >= at.count) | is_finished() | (choose_step() != step_voxels);
        if is_done {
            break;
        }
    }
    cut_short |= !is_done;
    return select(at.next, t_at(at, n), n < at.count);
}
