// Attention's scores. A hidden key has minus infinity.

fn is_hidden(score: f32) -> bool {
    return is_inf(score) && is_negative(score);
}

fn shown_if(shown: bool, score: f32) -> f32 {
    return select(negated(infinity()), score, shown);
}

// What to subtract from scores whose largest is `top`, so that no weight overflows or becomes NaN.
fn origin(top: f32) -> f32 {
    return select(top, 0.0, is_hidden(top));
}

// e^x for x up to 0. The built-in's error grows with the size of x, but a weight shrinks much faster.
fn decay(x: f32) -> f32 {
    return select(exp2(max(x, -128.0) * 1.44269504), x, is_nan(x));
}

fn decayed(x: vec4<f32>) -> vec4<f32> {
    return vec4(decay(x.x), decay(x.y), decay(x.z), decay(x.w));
}
