// float16 is held and computed as float32, and rounded after each op. NumPy does the same.

fn to_half(x: f32) -> f32 {
    let size = size_bits(x);
    let normal = bitcast<f32>((size + 0xfffu + ((size >> 13u) & 1u)) & 0xffffe000u);
    let subnormal = keep(round(magnitude(x) * 16777216.0)) * 5.9604644775390625e-8;
    let rounded = select(select(normal, subnormal, size < 0x38800000u), infinity(), size >= 0x477ff000u);
    return select(with_sign(rounded, x), x, is_nan(x));
}

// A driver may flush subnormal halves, or lose infinity and NaN. Where it does not (EXACT_HALVES), it is faster.
fn from_half(bits: u32) -> f32 {
    if EXACT_HALVES { return unpack2x16float(bits).x; }
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let widened = select(normal, bitcast<u32>(f32(size) * 5.9604644775390625e-8), size < 0x400u);
    return from_bits(widened | ((bits & 0x8000u) << 16u));
}

fn next_half(x: f32, goal: f32) -> f32 {
    let next = next_after(x, goal);
    if is_nan(next) || size_bits(next) == size_bits(x) { return next; }
    if is_inf(x) { return with_sign(65504.0, x); }
    let outward = size_bits(next) > size_bits(x);
    if size_bits(x) <= 0x38800000u {
        return with_sign(magnitude(x) + select(-1.0, 1.0, outward) * 5.9604644775390625e-8, next);
    }
    return bitcast<f32>(select(bitcast<u32>(x) - 0x2000u, bitcast<u32>(x) + 0x2000u, outward));
}
