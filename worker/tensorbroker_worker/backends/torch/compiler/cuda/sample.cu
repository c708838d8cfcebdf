// A block draws one row's token, as the protocol's `draw` does. Nothing is sorted: a radix select finds the last
// token that top-k or top-p keeps. Its sums are of integers, so the order of the threads does not change the draw.

struct Given {
  int* result;
  const float *logits, *filters;
  const unsigned* keys;
  long long vocabulary, logits_strides[2], filters_strides[2], keys_strides[2];
};

constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, BINS_PER_THREAD = BINS / BLOCK, WARPS = BLOCK / 32;
// A bin's sum has two words, since shared memory adds those of 32 bits far faster.
__shared__ unsigned lows[BINS], highs[BINS];
typedef Pack<float, 4> Four;
#define INFINITE __uint_as_float(0x7f800000)

// A higher rank comes first: the higher number, and of two that tie the lower id. NaN is highest.
DEVICE Wide rank_of(float x, int token) {
  unsigned bits = __float_as_uint(x + 0.0f);  // so that the two zeros tie
  return (Wide)(x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~(unsigned)token;
}
DEVICE float number_of(Wide rank) {
  unsigned bits = rank >> 32;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}
DEVICE int token_of(Wide rank) { return ~(unsigned)rank; }

struct Row {
  const float* logits;
  int size;
  long long stride;

  // Each thread visits its tokens in rising order, and asks for many of them before it waits for any.
  template <class Visit> __device__ void each(Visit visit) const {
    constexpr int AT_ONCE = 4;
    // The first few lie before an address that is aligned for a load of four.
    int head = stride == 1 ? -(Wide)logits / 4 % 4 : size, fours = head < size ? (size - head) / 4 : 0;
    for (int token = threadIdx.x; token < head && token < size; token += BLOCK)
      visit(logits[token * stride], token);
    for (int first = threadIdx.x; first < fours; first += AT_ONCE * BLOCK) {
      Four loaded[AT_ONCE];
      int token = head + 4 * first;
      EACH(k, AT_ONCE) if (first + k * BLOCK < fours) loaded[k] = ((const Four*)(logits + token))[k * BLOCK];
      EACH(k, AT_ONCE) if (first + k * BLOCK < fours) EACH(n, 4) visit(loaded[k].at[n], token + 4 * k * BLOCK + n);
    }
    if (int token = head + 4 * fours + threadIdx.x; token < size) visit(logits[token], token);
  }
};

// What one of the block's warps gave. A warp's lanes all give the same.
DEVICE Wide of_warp(Wide own, int warp) {
  __shared__ Wide given[WARPS];
  __syncthreads();
  given[threadIdx.x / 32] = own;
  __syncthreads();
  return warp < WARPS ? given[warp] : 0;
}
DEVICE Wide block_max(Wide x) { return team_max(of_warp(team_max(x), threadIdx.x % 32)); }

// The sum of what the threads before this one have, and of what all have.
DEVICE Wide sum_before(Wide x, Wide& total) {
  int lane = threadIdx.x % 32;
  Wide before = team_scan(x);
  x = of_warp(x, lane);
  total = team_sum(x);
  return before + team_sum(lane < threadIdx.x / 32 ? x : 0);
}

// The bin in which a running sum, from the highest bin down, reaches its target. `excess` is the rest of that bin.
struct Place { Wide bin, wanted, excess; };

// `bin_of` gives -1 for a token that takes no part, and `target` takes the sum of all weights.
template <class Bin, class Weigh, class Target>
DEVICE Place locate(Row row, Bin bin_of, Weigh weigh, Target target) {
  EACH(n, BINS_PER_THREAD) lows[n * BLOCK + threadIdx.x] = highs[n * BLOCK + threadIdx.x] = 0;
  __syncthreads();
  row.each([&](float x, int token) {
    int bin = bin_of(x, token);
    if (bin < 0) return;
    unsigned weight = weigh(x);
    if (weight && atomicAdd(&lows[bin], weight) + weight < weight) atomicAdd(&highs[bin], 1u);
  });
  __syncthreads();
  __shared__ Place place;
  Wide sums[BINS_PER_THREAD], own = 0, total;
  unsigned first = BINS - 1 - threadIdx.x * BINS_PER_THREAD;
  EACH(n, BINS_PER_THREAD) own += sums[n] = (Wide)highs[first - n] << 32 | lows[first - n];
  Wide before = sum_before(own, total), wanted = target(total);
  EACH(n, BINS_PER_THREAD) {
    if (before < wanted && wanted <= before + sums[n])
      place = {first - n, wanted - before, before + sums[n] - wanted};
    before += sums[n];
  }
  __syncthreads();
  return place;
}

// The rank of the token at which a running sum of weights reaches its target, or a lower one that keeps the same
// tokens. Only tokens from the rank `least` up take part.
template <class Weigh, class Target> DEVICE Wide select(const Row& row, Wide least, Weigh weigh, Target target) {
  Wide prefix = 0;
  Place place = {};
  _Pragma("unroll 1") for (int known = 0; known < 64;) {
    // The digits of a logit and those of an id are kept apart.
    int bits = 32 - known % 32 < DIGIT_BITS ? 32 - known % 32 : DIGIT_BITS, shift = 64 - known - bits;
    Wide from = prefix > least ? prefix : least, to = prefix | ~(Wide)0 >> known;
    float lowest = number_of(from), highest = number_of(to);  // either may be NaN, which excludes nothing
    auto digit_of = [&](float x, int token) {
      if (x < lowest || x > highest) return -1;
      Wide rank = rank_of(x, token);
      return rank < from || rank > to ? -1 : (int)(rank >> shift) & (1 << bits) - 1;
    };
    place = locate(row, digit_of, weigh, [&](Wide total) { return known ? place.wanted : target(total); });
    prefix |= place.bin << shift;
    known += bits;
    // Once the logit is known, so is the weight of each token that ties.
    if (place.excess < (known < 32 ? 1 : weigh(number_of(prefix)))) break;
  }
  return prefix > least ? prefix : least;
}

DEVICE unsigned mixed(unsigned x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// A token's score less the log of its noise. Few tokens get so far, so it is kept out of the loop's way.
static __device__ __noinline__ float raced(float below_top, float temperature, float min_p, unsigned bits) {
  float score = below_top / temperature, uniform = fminf(((float)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return exp(score) >= min_p ? score - log(-log1p(-uniform)) : -INFINITE;
}

struct Race {
  float top, temperature, min_p;
  int best;
  unsigned key[2];

  __device__ unsigned bits_of(int token) const { return mixed(mixed(token ^ key[0]) + key[1]); }

  // No token below `lowest` takes part.
  template <class Test> __device__ int winner(const Row& row, float lowest, Test takes_part) const {
    // The noise is no less than its uniform number, so one cheap test shows that most tokens lose to a leader. Any
    // thread's leader will do for that, so it does not matter whose write is the last.
    __shared__ volatile float bar;
    auto bar_of = [](float lead) { return 32.01f - lead * LOG2_E; };
    float lead = raced(0, temperature, 0, bits_of(best)), scale = LOG2_E / temperature;
    int leader = best;
    bar = bar_of(lead);
    __syncthreads();
    row.each([&](float x, int token) {
      if (x < lowest) return;
      unsigned bits = bits_of(token);
      if (!((float)bits <= power_of_two(fma(x - top, scale, (float)bar))) || !takes_part(x, token)) return;
      float own = raced(x - top, temperature, min_p, bits);
      if (rank_of(own, token) > rank_of(lead, leader)) lead = own, leader = token;
      if (bar_of(own) < bar) bar = bar_of(own);
    });
    return token_of(block_max(rank_of(lead, leader)));
  }
};

DEVICE int drawn(const Row& row, const float* filters, const unsigned* key) {
  float temperature = filters[0], top_k = filters[1], top_p = filters[2], top = -INFINITE;
  int best = 0;
  row.each([&](float x, int token) {
    if (x > top || x != x) top = x, best = token;
  });
  Wide first = block_max(rank_of(top, best)), least = 0;
  top = number_of(first), best = token_of(first);
  if (!(fabs(top) < INFINITE)) return NO_TOKEN;
  if (!temperature) return best;

  Race race = {top, temperature, filters[3], best, {key[0], key[1]}};
  auto is_kept = [&](float x, int token) { return rank_of(x, token) >= least; };
  if (top_k > 0 && top_k < row.size)
    least = select(row, least, [](float) { return 1u; }, [&](Wide) { return (Wide)top_k; });
  if (top_p < 1) {
    float scale = LOG2_E / temperature;
    auto weigh = [&](float x) { return (unsigned)(power_of_two(fma(x - top, scale, 31.0f)) + 0.5f); };
    auto target = [&](Wide total) { return (Wide)ceil((double)top_p * total); };
    // One pass finds the cut to about 1% in probability. A winner that is clear of it wins with the exact cut too.
    constexpr int BINS_PER_HALVING = BINS / 32;
    float lowest = number_of(least);
    auto bin_of = [&](float x, int token) {
      if (x <= lowest && (x < lowest || !is_kept(x, token))) return -1;
      return BINS - 1 - (int)fminf((top - x) * scale * BINS_PER_HALVING, BINS);
    };
    Place cut = locate(row, bin_of, weigh, target);
    float below_cut = fmaxf(lowest, top - (BINS + 1 - (int)cut.bin) / (scale * BINS_PER_HALVING));
    int token = race.winner(row, below_cut, [&](float x, int token) { return bin_of(x, token) >= (int)cut.bin; });
    float x = row.logits[token * row.stride];
    if (bin_of(x, token) > (int)cut.bin || weigh(x) > cut.excess) return token;
    least = select(row, least, weigh, target);
  }
  return race.winner(row, number_of(least), is_kept);
}

extern "C" __global__ void __launch_bounds__(BLOCK) fused(Given given) {
  AWAIT_LAST_KERNEL();
  float filters[4];
  unsigned key[2];
  EACH(n, 4) filters[n] = given.filters[blockIdx.x * given.filters_strides[0] + n * given.filters_strides[1]];
  EACH(n, 2) key[n] = given.keys[blockIdx.x * given.keys_strides[0] + n * given.keys_strides[1]];
  Row row = {given.logits + blockIdx.x * given.logits_strides[0], (int)given.vocabulary, given.logits_strides[1]};
  int token = drawn(row, filters, key);
  if (!threadIdx.x) given.result[blockIdx.x] = token;
}
