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
