// Floats by their bits. Drivers assume that NaN, infinity and -0 never occur, so comparisons cannot find them.
// `p.zero` is a uniform that holds 0: the compiler cannot see through it.

fn keep(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) + p.zero);
}

fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits + p.zero);
}

fn infinity() -> f32 {
    return from_bits(0x7f800000u);
}

fn not_a_number() -> f32 {
    return from_bits(0x7fc00000u);
}

fn size_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn is_nan(x: f32) -> bool {
    return size_bits(x) > 0x7f800000u;
}

fn is_inf(x: f32) -> bool {
    return size_bits(x) == 0x7f800000u;
}

fn is_finite(x: f32) -> bool {
    return size_bits(x) < 0x7f800000u;
}

fn is_negative(x: f32) -> bool {
    return bitcast<u32>(x) >= 0x80000000u;
}

fn magnitude(x: f32) -> f32 {
    return bitcast<f32>(size_bits(x));
}

fn negated(x: f32) -> f32 {
    return from_bits(bitcast<u32>(x) ^ 0x80000000u);
}

fn with_sign(x: f32, source: f32) -> f32 {
    return bitcast<f32>(size_bits(x) | (bitcast<u32>(source) & 0x80000000u));
}

fn signum(x: f32) -> f32 {
    return select(select(with_sign(1.0, x), 0.0, size_bits(x) == 0u), x, is_nan(x));
}

fn larger(a: f32, b: f32) -> f32 {
    return select(b, a, is_nan(a) || (!is_nan(b) && a > b));
}

fn smaller(a: f32, b: f32) -> f32 {
    return select(b, a, is_nan(a) || (!is_nan(b) && b > a));
}

fn next_after(x: f32, goal: f32) -> f32 {
    if is_nan(x) || is_nan(goal) { return not_a_number(); }
    let here = select(i32(size_bits(x)), -i32(size_bits(x)), is_negative(x));
    let there = select(i32(size_bits(goal)), -i32(size_bits(goal)), is_negative(goal));
    if here == there { return goal; }
    if here == 0 { return with_sign(from_bits(1u), goal); }
    let outward = (there > here) == (here > 0);
    return bitcast<f32>(select(bitcast<u32>(x) - 1u, bitcast<u32>(x) + 1u, outward));
}

// x * 2^n for |n| up to 252, in two steps so that neither factor leaves the range of floats.
fn scaled(x: f32, n: i32) -> f32 {
    let half = n >> 1u;
    return keep(x * bitcast<f32>((half + 127) << 23u)) * bitcast<f32>((n - half + 127) << 23u);
}
