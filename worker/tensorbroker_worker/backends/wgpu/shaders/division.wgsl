// Division and roots. GPUs approximate both, which makes 165 / 15 a little more than 11. Where fma rounds
// only once (FUSED), the exact residual corrects the last place.

fn quotient(a: f32, b: f32) -> f32 {
    if !FUSED { return keep(keep(a) / keep(b)); }
    // The reciprocal of a huge divisor would be flushed to zero.
    let scale = select(1.0, 0.25, size_bits(b) > 0x7e000000u);
    let top = keep(a * scale);
    let bottom = keep(b * scale);
    let inverse = keep(1.0 / bottom);
    let rough = keep(top * inverse);
    let better = fma(keep(fma(-rough, bottom, top)), inverse, rough);
    return select(rough, better, is_finite(better) && size_bits(rough) != 0u);
}

fn square_root(x: f32) -> f32 {
    if size_bits(x) == 0u || is_nan(x) { return x; }
    if is_negative(x) { return not_a_number(); }
    let rough = keep(sqrt(x));
    if !FUSED { return rough; }
    let better = fma(keep(fma(-rough, rough, x)), 0.5 / rough, rough);
    return select(rough, better, is_finite(better));
}

fn scaled_hypot(a: f32, b: f32) -> f32 {
    if is_inf(a) || is_inf(b) { return infinity(); }
    if is_nan(a) || is_nan(b) { return not_a_number(); }
    let exponent = i32(max(size_bits(a), size_bits(b)) >> 23u) - 127;
    let x = keep(scaled(a, -exponent));
    let y = keep(scaled(b, -exponent));
    return scaled(square_root(x * x + y * y), exponent);
}

// C's fmod, exactly: long division of the mantissas, eight bits at a time.
fn truncated_remainder(a: f32, b: f32) -> f32 {
    if !is_finite(a) || is_nan(b) || size_bits(b) < 0x00800000u { return not_a_number(); }
    if size_bits(b) > size_bits(a) { return a; }
    let divisor = (size_bits(b) & 0x7fffffu) | 0x800000u;
    var rest = ((size_bits(a) & 0x7fffffu) | 0x800000u) % divisor;
    var bits = (size_bits(a) >> 23u) - (size_bits(b) >> 23u);
    while bits > 0u {
        let step = min(bits, 8u);
        rest = (rest << step) % divisor;
        bits -= step;
    }
    return with_sign(scaled(f32(rest), i32(size_bits(b) >> 23u) - 150), a);
}

fn floor_remainder(a: f32, b: f32) -> f32 {
    let rest = truncated_remainder(a, b);
    if size_bits(rest) == 0u { return with_sign(0.0, b); }
    return select(rest, rest + b, is_negative(rest) != is_negative(b));
}

fn floor_quotient(a: f32, b: f32) -> f32 {
    let rest = truncated_remainder(a, b);
    if size_bits(b) == 0u { return quotient(a, b); }
    if is_nan(rest) { return rest; }
    var whole = quotient(keep(a) - rest, b);
    if size_bits(rest) != 0u && is_negative(rest) != is_negative(b) { whole -= 1.0; }
    if size_bits(whole) == 0u { return from_bits((bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u); }
    let below = floor(whole);
    return select(below, below + 1.0, is_finite(whole) && whole - below > 0.5);
}
