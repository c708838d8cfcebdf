// Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).

fn threefry_round(x: vec2<u32>, rotation: u32) -> vec2<u32> {
    let sum = x.x + x.y;
    return vec2(sum, ((x.y << rotation) | (x.y >> (32u - rotation))) ^ sum);
}

fn threefry_odd(x: vec2<u32>) -> vec2<u32> {
    return threefry_round(threefry_round(threefry_round(threefry_round(x, 13u), 15u), 26u), 6u);
}

fn threefry_even(x: vec2<u32>) -> vec2<u32> {
    return threefry_round(threefry_round(threefry_round(threefry_round(x, 17u), 29u), 16u), 24u);
}

fn threefry(key: u64, counter: u64) -> u64 {
    let a = u32(key);
    let b = u32(key >> 32u);
    let c = a ^ b ^ 0x1bd11bdau;
    var x = vec2(u32(counter) + a, u32(counter >> 32u) + b);
    x = threefry_odd(x) + vec2(b, c + 1u);
    x = threefry_even(x) + vec2(c, a + 2u);
    x = threefry_odd(x) + vec2(a, b + 3u);
    x = threefry_even(x) + vec2(b, c + 4u);
    x = threefry_odd(x) + vec2(c, a + 5u);
    return u64(x.x) | (u64(x.y) << 32u);
}
