// Exponentials, logarithms and their kin. The built-ins are good only to an absolute error, so each function
// reduces its argument and uses a Taylor series where that error would show.

fn exponential(x: f32) -> f32 {
    let bounded = clamp(x, -104.0, 89.0);
    let n = round(bounded * 1.44269504);
    // ln 2 in two parts; the first is short, so its product with n is exact.
    let r = keep(bounded - n * 0.693359375) + n * 2.12194440e-4;
    return select(scaled(exp(r), i32(n)), x, is_nan(x));
}

fn exp_minus_one(x: f32) -> f32 {
    if size_bits(x) >= 0x3f000000u { return exponential(x) - 1.0; }
    let tail = 1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0 + x / 362880.0)));
    return with_sign(x + x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * tail))), x);
}

// For finite x > 0: (e, ln m), where x = m * 2^e and m is within a factor of sqrt 2 of 1.
fn log_parts(x: f32) -> vec2<f32> {
    let subnormal = size_bits(x) < 0x00800000u;
    let bits = select(size_bits(x), bitcast<u32>(f32(size_bits(x))), subnormal);
    let e = (i32(bits) - 0x3f3504f3) >> 23u;
    let f = keep(bitcast<f32>(i32(bits) - (e << 23u)) - 1.0);
    let s = f / (2.0 + f);
    let z = s * s;
    let series = z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0))));
    return vec2(f32(e - select(0, 149, subnormal)), keep(f - keep(s * (f - series))));
}

fn log_or_special(x: f32, usual: f32) -> f32 {
    if size_bits(x) == 0u { return negated(infinity()); }
    if is_negative(x) { return not_a_number(); }
    return select(x, usual, is_finite(x));
}

fn natural_log(x: f32) -> f32 {
    let parts = log_parts(x);
    return log_or_special(x, parts.x * 0.693359375 + keep(parts.y - parts.x * 2.12194440e-4));
}

fn binary_log(x: f32) -> f32 {
    let parts = log_parts(x);
    return log_or_special(x, parts.x + parts.y * 1.44269504);
}

fn decimal_log(x: f32) -> f32 {
    let parts = log_parts(x);
    return log_or_special(x, parts.x * 0.30078125 + keep(parts.y * 0.434294482 + parts.x * 2.48745664e-4));
}

fn log_one_plus(x: f32) -> f32 {
    if size_bits(x) < 0x33000000u { return x; }
    let sum = keep(1.0 + x);
    let rough = natural_log(sum);
    // The second term restores what rounding the sum lost.
    return select(rough, rough + keep(x - keep(sum - 1.0)) / sum, is_finite(rough));
}

fn log_add_exp(a: f32, b: f32) -> f32 {
    let top = larger(a, b);
    if !is_finite(top) { return top; }
    return top + log_one_plus(exponential(smaller(a, b) - top));
}

fn power(x: f32, y: f32) -> f32 {
    if bitcast<u32>(y) == 0x40000000u { return keep(x * x); }
    if bitcast<u32>(y) == 0x40400000u { return keep(x * x * x); }
    if size_bits(y) == 0u || bitcast<u32>(x) == 0x3f800000u { return 1.0; }
    if is_nan(x) || is_nan(y) { return not_a_number(); }
    let whole = !is_finite(y) || floor(y) == y;
    if is_negative(x) && size_bits(x) != 0u && is_finite(x) && !whole { return not_a_number(); }
    let odd = whole && size_bits(y) < 0x4b800000u && (i32(y) & 1) == 1;
    return with_sign(positive_power(magnitude(x), y, whole), select(1.0, x, odd));
}

fn positive_power(x: f32, y: f32, whole: bool) -> f32 {
    if x == 1.0 { return 1.0; }
    if size_bits(x) == 0u || is_inf(x) || size_bits(y) > 0x4f800000u {
        return select(0.0, infinity(), (x > 1.0) != is_negative(y));
    }
    if y == 0.5 { return square_root(x); }
    if whole && magnitude(y) <= 16.0 {
        // Repeated squaring keeps exact results exact.
        var result = 1.0;
        var factor = x;
        for (var n = u32(magnitude(y)); n > 0u; n >>= 1u) {
            if (n & 1u) == 1u { result *= factor; }
            factor *= factor;
        }
        return select(result, quotient(1.0, result), is_negative(y));
    }
    // y * e is summed in two exact halves, so that a large exponent loses nothing.
    let parts = log_parts(x);
    let head = bitcast<f32>(bitcast<u32>(y) & 0xfffff000u);
    let rest = keep(y - head) * parts.x + y * parts.y * 1.44269504;
    let n = round(head * parts.x + rest);
    if magnitude(n) > 200.0 { return select(infinity(), 0.0, is_negative(n)); }
    return scaled(exp2(keep(head * parts.x - n) + keep(rest)), i32(n));
}

fn hyperbolic_tan(x: f32) -> f32 {
    let z = x * x;
    let tail = -17.0 / 315.0 + z * (62.0 / 2835.0 - z * (1382.0 / 155925.0));
    let near = x + x * z * (-1.0 / 3.0 + z * (2.0 / 15.0 + z * tail));
    let far = 1.0 - 2.0 / (exp2(min(magnitude(x), 20.0) * 2.88539008) + 1.0);
    return with_sign(select(far, near, size_bits(x) < 0x3ecccccdu || is_nan(x)), x);
}

// exp(|x|) / 2, which is finite a little further out than exp(|x|).
fn half_exponential(x: f32) -> f32 {
    let root = exponential(0.5 * magnitude(x));
    return keep(0.5 * root) * root;
}

fn hyperbolic_sin(x: f32) -> f32 {
    if size_bits(x) > 0x41a00000u { return with_sign(half_exponential(x), x); }
    let t = keep(exp_minus_one(magnitude(x)));
    return with_sign(0.5 * (t + t / (t + 1.0)), x);
}

fn hyperbolic_cos(x: f32) -> f32 {
    if size_bits(x) > 0x41a00000u { return half_exponential(x); }
    let t = exponential(magnitude(x));
    return 0.5 * (t + 1.0 / t);
}

fn area_sinh(x: f32) -> f32 {
    let a = magnitude(x);
    if size_bits(x) > 0x46000000u { return with_sign(natural_log(a) + 0.693147181, x); }
    return with_sign(log_one_plus(a + a * a / (1.0 + sqrt(1.0 + a * a))), x);
}

fn area_cosh(x: f32) -> f32 {
    if is_negative(x) || size_bits(x) < 0x3f800000u { return not_a_number(); }
    if size_bits(x) > 0x46000000u { return natural_log(x) + 0.693147181; }
    let t = keep(x - 1.0);
    return log_one_plus(t + sqrt(2.0 * t + t * t));
}

fn area_tanh(x: f32) -> f32 {
    if size_bits(x) > 0x3f800000u { return not_a_number(); }
    if size_bits(x) == 0x3f800000u { return with_sign(infinity(), x); }
    let a = magnitude(x);
    return with_sign(0.5 * log_one_plus(2.0 * a / (1.0 - a)), x);
}

// Chebyshev interpolants: of erf(x) / x in x^2 up to 1, and of log2(erfc(x)) from 1 to 4.
fn error_function(x: f32) -> f32 {
    let z = x * x;
    let near_tail = 0.00518908742 + z * (-0.000801686429 + z * 7.87587508e-05);
    let near = 1.12837917 + z * (-0.376126267 + z * (0.112835947 + z * (-0.026854212 + z * near_tail)));
    let t = min(magnitude(x), 4.0) - 1.0;
    let far_tail = 0.0140410843 + t * (-0.00261048287 + t * (0.000323207676 + t * -1.91479705e-05));
    let far = -2.66841717 + t * (-3.80720509 + t * (-1.21648645 + t * (-0.0595996577 + t * far_tail)));
    return with_sign(select(1.0 - exp2(far), x * near, size_bits(x) < 0x3f800000u || is_nan(x)), x);
}
