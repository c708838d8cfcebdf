"""The op `sample`, as `tensorbroker_protocol.sampling.draw` defines it. A workgroup takes a row.

A token's place is a pair of integers, its logit's rank and its id, and a lower place is better. `top_k` finds
where the kept places end by radix select: a histogram of one digit, then of the next within one bin. `top_p` works
by rejection: if the tokens ahead of the race's winner have enough probability without it, they race again.
"""

from tensorbroker_protocol.sampling import NO_TOKEN
from tensorbroker_worker.backends.wgpu.codegen.access import LANES, Access
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch, Shader, Workspace

_MOST_THREADS = 512  # with more, a kernel may lack registers on some cards
_BINS = 256
_COPIES = 4  # of each bin, since most logits have the same first digit, and additions to one word take turns
_READS = 4  # that a thread has in flight, of four logits each
_TYPICAL_PASSES = 4
MAX_VOCABULARY = 2**21  # lavapipe stops a shader's loops after 65,535 iterations in all

_FUNCTIONS = f"""
alias Place = vec2<u32>;
// The winner's place by its result, its logit's rank, and the weight of all who took part. The best token weighs 1.
struct Race {{ winner: Place, rank: u32, weight: f32 }}
const NO_RACE = Race(NOWHERE, 0u, 0.0);
const NOWHERE = Place(0xffffffffu);
var<private> row: u32;
var<private> top: f32;
var<private> temperature: f32;
var<private> coldness: f32;  // its reciprocal, for where the last bits do not matter
var<workgroup> races: array<Race, THREADS>;
var<workgroup> bins: array<atomic<u32>, {_BINS * _COPIES}>;
var<workgroup> totals: array<u32, {_BINS}>;

// NaN ranks first, and the two zeros tie.
fn rank_of(x: f32) -> u32 {{
    return select(select(0x80000000u - size_bits(x), bitcast<u32>(x), is_negative(x)), 0u, is_nan(x));
}}
fn logit_of(rank: u32) -> f32 {{ return from_bits(select(0x80000000u - rank, rank, rank > 0x80000000u)); }}
fn rough_score(logit: f32) -> f32 {{ return max(keep(logit - top) * coldness, -80.0); }}
fn below(a: vec2<u32>, b: vec2<u32>) -> bool {{ return (b.x > a.x) | ((a.x == b.x) & (b.y > a.y)); }}
fn both(a: Race, b: Race) -> Race {{
    let second = below(b.winner, a.winner);
    return Race(select(a.winner, b.winner, second), select(a.rank, b.rank, second), a.weight + b.weight);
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

// The result of all threads. Its sum has a fixed order, so the same logits give the same token.
fn joined(thread: u32, own: Race) -> Race {{
    workgroupBarrier();
    races[thread] = own;
    for (var half = THREADS / 2u; half > 0u; half >>= 1u) {{
        workgroupBarrier();
        if half > thread {{ races[thread] = both(races[thread], races[thread + half]); }}
    }}
    return workgroupUniformLoad(&races[0]);
}}

// Turns the bins into running totals, and empties them.
fn accumulate(thread: u32) {{
    workgroupBarrier();
    let has_bin = {_BINS}u > thread;
    var sum = 0u;
    if has_bin {{
        for (var at = thread * {_COPIES}u; (thread + 1u) * {_COPIES}u > at; at++) {{
            sum += atomicExchange(&bins[at], 0u);
        }}
        totals[thread] = sum;
    }}
    for (var gap = 1u; {_BINS}u > gap; gap <<= 1u) {{
        workgroupBarrier();
        if has_bin && thread >= gap {{ sum += totals[thread - gap]; }}
        workgroupBarrier();
        if has_bin {{ totals[thread] = sum; }}
    }}
    workgroupBarrier();
}}

// Counts a token in its bin, if it agrees with `found` in the digits before this one.
fn tally(place: Place, found: Place, digit: u32) {{
    let shift = 24u - digit % 4u * 8u;
    let word = select(place.x, place.y, digit >= 4u) >> shift;
    let agrees = (word ^ (select(found.x, found.y, digit >= 4u) >> shift)) >> 8u == 0u;
    if !agrees | ((digit >= 4u) & (place.x != found.x)) {{ return; }}
    atomicAdd(&bins[word % {_BINS}u * {_COPIES}u + place.y / 4u % {_COPIES}u], 1u);
}}

// The likeliest token's result is `to_beat`. Noise is at least its uniform number, so most are soon seen to lose.
fn enter(own: Race, logit: f32, token: u32, end: Place, min_p: f32, key: vec2<u32>, to_beat: f32) -> Race {{
    if !below(Place(rank_of(logit), token), end) {{ return own; }}
    let lost = Race(own.winner, own.rank, own.weight + exp(rough_score(logit)));
    let uniform = uniform_of(token, key);
    if to_beat - 0.01 > rough_score(logit) - log(uniform) {{ return lost; }}
    let score = quotient(keep(logit - top), temperature);
    if !is_finite(score) || min_p > exponential(score) {{ return lost; }}
    return both(lost, Race(Place(rank_of(score - log_noise(uniform)), token), rank_of(logit), 0.0));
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

// The first place that is not among the best `count`.
fn end_of(thread: u32, count: u32) -> Place {{
    accumulate(thread);  // which leaves the bins empty
    var found = Place();
    var wanted = count;
    for (var digit = 0u; 8u > digit; digit += 1u + u32(digit == 3u)) {{  // an id's first digit is 0
        {each_token("tally(Place(rank_of(logit), token), found, digit);")}
        accumulate(thread);
        var bin = 0u;
        for (var step = {_BINS // 2}u; step > 0u; step >>= 1u) {{
            bin += select(0u, step, wanted > totals[bin + step - 1u]);
        }}
        found |= select(Place(bin, 0u), Place(0u, bin), digit >= 4u) << vec2(24u - digit % 4u * 8u);
        // If even the last token with this logit is needed, no id has to be found.
        if digit == 3u && totals[bin] == wanted {{ return Place(found.x, NOWHERE.y); }}
        if bin > 0u {{ wanted -= totals[bin - 1u]; }}
    }}
    return found + Place(0u, 1u);
}}""")
    body = f"""
    row = group;
    var own = NO_RACE;
    {each_token("own.winner = both(own, Race(Place(rank_of(logit), token), 0u, 0.0)).winner;")}
    let best = joined(thread, own).winner;
    var chosen = best.y;
    top = logit_of(best.x);
    temperature = filter_at(row, 0u);
    if best.x == 0u || !is_finite(top) {{
        chosen = {NO_TOKEN % 2**32}u;
    }} else if temperature > 0.0 {{
        coldness = 1.0 / min(temperature, 1e37);
        let top_k = u32(filter_at(row, 1u));
        let top_p = filter_at(row, 2u);
        let min_p = filter_at(row, 3u);
        let key = vec2(key_at(row, 0u), key_at(row, 1u));
        let to_beat = -log_noise(uniform_of(best.y, key));
        var end = NOWHERE;
        if top_k > 0u && {vocabulary} > top_k {{ end = end_of(thread, top_k); }}
        var enough = 0.0;
        loop {{
            own = NO_RACE;
            {each_token("own = enter(own, logit, token, end, min_p, key, to_beat);")}
            let race = joined(thread, own);
            if enough > race.weight {{ break; }}
            if enough == 0.0 {{ enough = top_p * race.weight; }}
            chosen = race.winner.y;
            if top_p == 1.0 || chosen == best.y {{ break; }}
            end = Place(race.rank, chosen);
        }}
    }}
    if thread == 0u {{ store(row, bitcast<i32>(chosen)); }}"""
    shader.traffic *= _TYPICAL_PASSES
    return [shader.finish(body, threads, rows)]
