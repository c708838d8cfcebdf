"""The op `sample`, as `tensorbroker_protocol.sampling.draw` defines it. A workgroup takes a row.

A token's place is a pair of integers, its logit's rank and its id, and a lower place is better. A filter moves the
last place that is kept. It finds that by radix select: a histogram of one digit, then of the next within one bin.
Weights are in fixed point, so a histogram is the same in whatever order the threads add to it.
"""

from tensorbroker_protocol.sampling import NO_TOKEN
from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace

_MOST_THREADS = 512  # with more, a kernel may lack registers on some cards
_BINS = 256
_COPIES = 4  # of each bin, since most logits have the same first digit, and additions to one word take turns
_READS = 4  # that a thread has in flight, of four logits each
_TYPICAL_PASSES = 8
MAX_VOCABULARY = 2**21  # lavapipe stops a shader's loops after 65,535 iterations in all

_FUNCTIONS = f"""
alias Place = vec2<u32>;
alias Weight = vec2<u32>;  // the high word and the low one. The best token has 2^40
const NOWHERE = Place(0xffffffffu);
var<private> row: u32;
var<private> top: f32;
var<private> temperature: f32;
var<private> coldness: f32;  // its reciprocal, for where the last bits do not matter
var<workgroup> places: array<Place, THREADS>;
var<workgroup> highs: array<atomic<u32>, {_BINS * _COPIES}>;
var<workgroup> lows: array<atomic<u32>, {_BINS * _COPIES}>;
var<workgroup> weights: array<Weight, {_BINS}>;

// NaN ranks first, and the two zeros tie.
fn rank_of(x: f32) -> u32 {{
    return select(select(0x80000000u - size_bits(x), bitcast<u32>(x), is_negative(x)), 0u, is_nan(x));
}}
fn logit_of(rank: u32) -> f32 {{ return from_bits(select(0x80000000u - rank, rank, rank > 0x80000000u)); }}
fn rough_score(logit: f32) -> f32 {{ return max(keep(logit - top) * coldness, -80.0); }}
fn below(a: vec2<u32>, b: vec2<u32>) -> bool {{ return (b.x > a.x) | ((a.x == b.x) & (b.y > a.y)); }}
fn better(a: Place, b: Place) -> Place {{ return select(a, b, below(b, a)); }}
fn plus(a: Weight, b: Weight) -> Weight {{ return a + b + Weight(u32(a.y > a.y + b.y), 0u); }}
fn weight_from(x: f32) -> Weight {{ return Weight(u32(x), u32(fract(x) * 4294967296.0)); }}
fn weight_of(logit: f32, counting: bool) -> Weight {{
    if counting {{ return Weight(0u, 1u); }}
    return weight_from(exp(rough_score(logit)) * 256.0);
}}

fn mixed(given: u32) -> u32 {{
    let x = (given ^ (given >> 16u)) * 0x85ebca6bu;
    let y = (x ^ (x >> 13u)) * 0xc2b2ae35u;
    return y ^ (y >> 16u);
}}
fn uniform_of(token: u32, key: vec2<u32>) -> f32 {{
    return min(keep(f32(mixed(mixed(token ^ key.x) + key.y)) + 0.5) * 0x1p-32f, 0x1.fffffep-1f);
}}
fn log_noise(uniform: f32) -> f32 {{ return natural_log(-log_one_plus(-uniform)); }}

// The best of all threads' places.
fn best_of(thread: u32, own: Place) -> Place {{
    workgroupBarrier();
    places[thread] = own;
    workgroupBarrier();
    for (var half = THREADS / 2u; half > 0u; half >>= 1u) {{
        if half > thread {{ places[thread] = better(places[thread], places[thread + half]); }}
        workgroupBarrier();
    }}
    return places[0];
}}

// Turns the bins into running totals in `weights`, and empties them.
fn accumulate(thread: u32) {{
    workgroupBarrier();
    let has_bin = {_BINS}u > thread;
    var sum = Weight();
    if has_bin {{
        for (var at = thread * {_COPIES}u; (thread + 1u) * {_COPIES}u > at; at++) {{
            sum = plus(sum, Weight(atomicExchange(&highs[at], 0u), atomicExchange(&lows[at], 0u)));
        }}
        weights[thread] = sum;
    }}
    for (var gap = 1u; {_BINS}u > gap; gap <<= 1u) {{
        workgroupBarrier();
        if has_bin && thread >= gap {{ sum = plus(sum, weights[thread - gap]); }}
        workgroupBarrier();
        if has_bin {{ weights[thread] = sum; }}
    }}
    workgroupBarrier();
}}

// Adds a token to its bin, if it is kept and agrees with `found` in the digits before this one.
fn tally(logit: f32, token: u32, last: Place, found: Place, digit: u32, counting: bool) {{
    let place = Place(rank_of(logit), token);
    let shift = 24u - digit % 4u * 8u;
    let word = select(place.x, place.y, digit >= 4u) >> shift;
    let agrees = (word ^ (select(found.x, found.y, digit >= 4u) >> shift)) >> 8u == 0u;
    if !agrees | ((digit >= 4u) & (place.x != found.x)) | below(last, place) {{ return; }}
    let weight = weight_of(logit, counting);
    let at = word % {_BINS}u * {_COPIES}u + token / 4u % {_COPIES}u;
    let before = atomicAdd(&lows[at], weight.y);
    let high = plus(Weight(0u, before), weight).x;
    if high > 0u {{ atomicAdd(&highs[at], high); }}
}}"""


def sample(workspace: Workspace, kernel: Kernel) -> list[Dispatch]:
    shader = Shader(workspace)
    logits, filters, keys = (Access(x, [[0], [1]]) for x in kernel.operands)
    logits.define_wide(shader, "logits_at", 1)
    filters.define(shader, "filter_at")
    keys.define(shader, "key_at")
    Access.storing(kernel).define(shader, "store")
    rows, length = logits.sizes
    threads = _MOST_THREADS if workspace.traits.max_threads >= _MOST_THREADS else _BINS
    vocabulary, last_read = shader.size(length), shader.size((length - 1) // 4 * 4)

    def each_token(statement: str) -> str:
        """A loop in which a statement has `logit` and `token`."""
        starts = [f"first + {4 * threads * n}u" for n in range(_READS)]
        reads = (f"let four{n} = logits_at(row, min({at}, {last_read}));" for n, at in enumerate(starts))
        uses = (
            f"{{ let logit = four{n}[{lane}]; let token = {at} + {lane}u;"
            f" if {vocabulary} > token {{ {statement} }} }}"
            for n, at in enumerate(starts)
            for lane in LANES
        )
        step = f"first += {4 * threads * _READS}u"
        return f"for (var first = thread * 4u; {vocabulary} > first; {step}) {{ {' '.join([*reads, *uses])} }}"

    shader.define(f"""const THREADS = {threads}u;{_FUNCTIONS}

// The last of the fewest places up to `last` that have `bound` tokens, or that part of the probability.
fn cut(thread: u32, last: Place, bound: f32, counting: bool) -> Place {{
    accumulate(thread);  // which leaves the bins empty
    var found = Place();
    var ahead = Weight();
    var wanted = Weight(0u, u32(bound));
    for (var digit = 0u; 8u > digit; digit++) {{
        {each_token("tally(logit, token, last, found, digit, counting);")}
        accumulate(thread);
        if digit == 0u && !counting {{
            let total = weights[{_BINS - 1}];
            wanted = weight_from((f32(total.x) + f32(total.y) * 0x1p-32f) * bound);
            wanted = select(wanted, total, below(total, wanted));
            wanted.y |= u32(wanted.x == 0u);
        }}
        var bin = 0u;
        for (var step = {_BINS // 2}u; step > 0u; step >>= 1u) {{
            bin += select(0u, step, below(plus(ahead, weights[bin + step - 1u]), wanted));
        }}
        let through = plus(ahead, weights[bin]);
        if bin > 0u {{ ahead = plus(ahead, weights[bin - 1u]); }}
        found |= select(Place(bin, 0u), Place(0u, bin), digit >= 4u) << vec2(24u - digit % 4u * 8u);
        // If even the last token with this logit is needed, no id has to be found.
        if digit == 3u && below(through, plus(wanted, weight_of(logit_of(found.x), counting))) {{
            return better(last, Place(found.x, NOWHERE.y));
        }}
    }}
    return found;
}}

// The likeliest token's result is `to_beat`. Noise is at least its uniform number, so most are soon seen to lose.
fn race(own: Place, logit: f32, token: u32, last: Place, min_p: f32, key: vec2<u32>, to_beat: f32) -> Place {{
    let uniform = uniform_of(token, key);
    let loses = to_beat - 0.01 > rough_score(logit) - log(uniform);
    if loses | below(last, Place(rank_of(logit), token)) {{ return own; }}
    let score = quotient(keep(logit - top), temperature);
    if !is_finite(score) || min_p > exponential(score) {{ return own; }}
    return better(own, Place(rank_of(score - log_noise(uniform)), token));
}}""")
    body = f"""
    row = group;
    var own = NOWHERE;
    {each_token("own = better(own, Place(rank_of(logit), token));")}
    var best = best_of(thread, own);
    top = logit_of(best.x);
    temperature = filter_at(row, 0u);
    if best.x == 0u || !is_finite(top) {{
        best.y = {NO_TOKEN % 2**32}u;
    }} else if temperature > 0.0 {{
        coldness = 1.0 / min(temperature, 1e37);
        var last = NOWHERE;
        for (var stage = 1u; 3u > stage; stage++) {{
            let bound = filter_at(row, stage);
            if bound > 0.0 && select(1.0, f32({vocabulary}), stage == 1u) > bound {{
                last = cut(thread, last, bound, stage == 1u);
            }}
        }}
        let min_p = filter_at(row, 3u);
        let key = vec2(key_at(row, 0u), key_at(row, 1u));
        let to_beat = -log_noise(uniform_of(best.y, key));
        own = NOWHERE;
        {each_token("own = race(own, logit, token, last, min_p, key, to_beat);")}
        best = best_of(thread, own);
    }}
    if thread == 0u {{ store(row, bitcast<i32>(best.y)); }}"""
    shader.traffic *= _TYPICAL_PASSES
    return [shader.finish(body, threads, rows)]
