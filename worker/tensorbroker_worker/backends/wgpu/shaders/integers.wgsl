// Integer ops as NumPy defines them, for each integer type $T of $BITS bits, whose unsigned twin is $U.
// Division goes through unsigned numbers, since drivers disagree on % for negative ones.

fn size_of_$T(a: $T) -> $U {
    return bitcast<$U>(select(a, $T(0) - a, $T(0) > a));
}

fn floor_quotient_$T(a: $T, b: $T) -> $T {
    if b == $T(0) { return $T(0); }
    let whole = size_of_$T(a) / size_of_$T(b);
    if ($T(0) > a) == ($T(0) > b) { return bitcast<$T>(whole); }
    return bitcast<$T>($U(0) - whole - $U(whole * size_of_$T(b) != size_of_$T(a)));
}

fn floor_remainder_$T(a: $T, b: $T) -> $T {
    return select(a - floor_quotient_$T(a, b) * b, $T(0), b == $T(0));
}

fn shift_left_$T(a: $T, count: $T) -> $T {
    return select(a << (u32(count) % ${BITS}u), $T(0), bitcast<$U>(count) >= $U($BITS));
}

fn shift_right_$T(a: $T, count: $T) -> $T {
    let filled = (a >> (${BITS}u - 1u)) >> 1u;
    return select(a >> (u32(count) % ${BITS}u), filled, bitcast<$U>(count) >= $U($BITS));
}

fn power_$T(base: $T, exponent: $T) -> $T {
    var result = $T(1);
    var factor = base;
    for (var n = exponent; n > $T(0); n >>= 1u) {
        if (n & $T(1)) == $T(1) { result *= factor; }
        factor *= factor;
    }
    return result;
}
