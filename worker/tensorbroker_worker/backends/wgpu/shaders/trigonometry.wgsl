// Circular functions. The built-ins lose all their digits near 0 and for large angles.

// The upper word of a 24-bit number times a 32-bit one.
fn upper_product(small: u32, word: u32) -> u32 {
    let low = (small & 0xffffu) * (word & 0xffffu);
    let middle = (small & 0xffffu) * (word >> 16u) + (low >> 16u);
    let other = (small >> 16u) * (word & 0xffffu) + (middle & 0xffffu);
    return (small >> 16u) * (word >> 16u) + (middle >> 16u) + (other >> 16u);
}

// 32 bits of the binary expansion of 2 / pi, which is led by a word of zeros.
fn two_over_pi(start: u32) -> u32 {
    var words = array(
        0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu
    );
    let shift = start & 31u;
    return (words[start >> 5u] << shift) | ((words[(start >> 5u) + 1u] >> 1u) >> (31u - shift));
}

// For finite x: (r, q), where |x| = r + q * pi / 2 up to whole turns, and |r| <= pi / 4.
fn quarter_turns(x: f32) -> vec2<f32> {
    let a = magnitude(x);
    if a < 256.0 {
        // pi / 2 in three parts; the first two are short, so their products with n are exact.
        let n = round(a * 0.636619772);
        return vec2(keep(keep(a - n * 1.5703125) - n * 4.837512969970703e-4) - n * 7.549789954891882e-8, n);
    }
    // Payne and Hanek's reduction: only 96 bits of 2 / pi affect the product modulo 4.
    let mantissa = (size_bits(x) & 0x7fffffu) | 0x800000u;
    let start = (size_bits(x) >> 23u) - 120u;
    let second = two_over_pi(start + 32u);
    let carried = upper_product(mantissa, two_over_pi(start + 64u));
    let low = mantissa * second + carried;
    let high = mantissa * two_over_pi(start) + upper_product(mantissa, second) + u32(carried > low) + (low >> 31u);
    let q = (high + 0x20000000u) >> 30u;
    let fraction = f32(bitcast<i32>(high - (q << 30u))) + f32(bitcast<i32>(low)) * 2.32830644e-10;
    return vec2(fraction * 1.46291808e-9, f32(q));
}

// sin(r + q * pi / 2)
fn turned_sine(r: f32, q: u32) -> f32 {
    let z = r * r;
    let odd = r + r * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z / 362880.0)));
    let even = 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z * (1.0 / 40320.0 - z / 3628800.0))));
    return bitcast<f32>(bitcast<u32>(select(odd, even, (q & 1u) == 1u)) ^ ((q & 2u) << 30u));
}

fn sine(x: f32) -> f32 {
    if !is_finite(x) { return not_a_number(); }
    let turns = quarter_turns(x);
    return turned_sine(turns.x, u32(turns.y) + select(0u, 2u, is_negative(x)));
}

fn cosine(x: f32) -> f32 {
    if !is_finite(x) { return not_a_number(); }
    let turns = quarter_turns(x);
    return turned_sine(turns.x, u32(turns.y) + 1u);
}

fn tangent(x: f32) -> f32 {
    if !is_finite(x) { return not_a_number(); }
    let turns = quarter_turns(x);
    let q = u32(turns.y);
    return quotient(turned_sine(turns.x, q + select(0u, 2u, is_negative(x))), turned_sine(turns.x, q + 1u));
}

// atan for 0 <= t <= 1.
fn unit_arc_tan(t: f32) -> f32 {
    let upper = t > 0.414213562;
    let r = select(t, (t - 1.0) / (t + 1.0), upper);
    let z = r * r;
    let tail = 1.0 / 9.0 + z * (-1.0 / 11.0 + z * (1.0 / 13.0 + z * (-1.0 / 15.0 + z / 17.0)));
    let angle = keep(r + r * z * (-1.0 / 3.0 + z * (1.0 / 5.0 + z * (-1.0 / 7.0 + z * tail))));
    return select(angle, angle + 0.785398163, upper);
}

fn arc_tan2(y: f32, x: f32) -> f32 {
    if is_nan(x) || is_nan(y) { return not_a_number(); }
    let low = min(size_bits(x), size_bits(y));
    let high = max(size_bits(x), size_bits(y));
    let ratio = select(quotient(bitcast<f32>(low), bitcast<f32>(high)), f32(high != 0u), low == high);
    var angle = unit_arc_tan(ratio);
    if size_bits(y) > size_bits(x) { angle = 1.57079633 - angle; }
    if is_negative(x) { angle = 3.14159265 - angle; }
    return with_sign(angle, y);
}

fn arc_tan(x: f32) -> f32 {
    return arc_tan2(x, 1.0);
}

fn arc_sin(x: f32) -> f32 {
    return arc_tan2(x, square_root(keep(1.0 - x) * keep(1.0 + x)));
}

fn arc_cos(x: f32) -> f32 {
    return arc_tan2(square_root(keep(1.0 - x) * keep(1.0 + x)), x);
}
