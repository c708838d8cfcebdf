// What the kernels for attention over packed tokens or pages share. `segments.py` defines the types and sizes.

struct Strides { long long row, head, element; };
// A page has a row for each token and group, in which the value follows the key.
struct Cache { Factor* pages; unsigned arrivals[1]; };
struct Given {
  Result* result;
#if FILLING
  float* partials;
#endif
  const Factor *query, *key, *value;
#if IS_PAGED
  Cache* cache;
  const int *query_starts, *pasts, *firsts, *table;
#else
  const int *query_starts, *key_starts;
#endif
#if HAS_BIAS
  const Real* bias;
#endif
  Strides query_strides, key_strides, value_strides;
#if IS_PAGED
  long long query_starts_stride, pasts_stride, firsts_stride, table_stride;
#else
  long long query_starts_stride, key_starts_stride;
#endif
#if HAS_BIAS
  long long bias_stride;
#endif
  double scale;
  long long before, after, segments;
  long long blocks, first_task, end_task;  // a block takes every so many of these tasks
};

constexpr int HEADS = GROUPS * GROUP_SIZE;
#define HIDDEN __uint_as_float(0xff800000)
#define LANE (int)(threadIdx.x % 32)
#define WARP (int)(threadIdx.x / 32)
DEVICE int least(int a, int b) { return a < b ? a : b; }
DEVICE int most(int a, int b) { return a > b ? a : b; }

// For a value that all of a warp's lanes have. The compiler then knows that they branch together.
DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// With pages, `first_key` is the place of the segment's first page in the table.
struct Segment { int number, first_query, queries, first_key, keys; Factor* pages; };

DEVICE int query_start(const Given& given, int segment) {
  return given.query_starts[segment * given.query_starts_stride];
}

DEVICE Segment segment_at(const Given& given, int number) {
  int first_query = query_start(given, number), queries = query_start(given, number + 1) - first_query;
#if IS_PAGED
  int first_page = given.firsts[number * given.firsts_stride], past = given.pasts[number * given.pasts_stride];
  return {number, first_query, queries, first_page, past + queries, given.cache->pages};
#else
  const int* key_starts = given.key_starts + number * given.key_starts_stride;
  return {number, first_query, queries, *key_starts, key_starts[given.key_starts_stride] - *key_starts};
#endif
}

DEVICE Segment uniform(Segment x) {
  return {x.number, uniform(x.first_query), uniform(x.queries), uniform(x.first_key), uniform(x.keys), x.pages};
}

// The last segment that passes a test, which the first passes, and none does after one that fails.
// A warp tries 32 at a time, so that a thousand take two reads, one after the other.
template <class Test> DEVICE Segment last_segment(const Given& given, Test passes) {
  if (!given.segments) return {};
  int number = 0;
  for (int count = given.segments; count > 1;) {
    int step = (count + 31) / 32, tried = number + LANE * step;
    bool passed = LANE * step < count && passes(tried, query_start(given, tried));
    int skipped = (__popc(__ballot_sync(~0u, passed)) - 1) * step;
    number += skipped;
    count = least(step, count - skipped);
  }
  return uniform(segment_at(given, number));
}

// The place of a query among its segment's keys.
DEVICE int place_of(const Segment& segment, int query) { return query + segment.keys - segment.queries; }

#if IS_PAGED
DEVICE Factor* cached(const Given& given, const Segment& segment, int group, unsigned place, bool is_value) {
  unsigned page = given.table[(segment.first_key + place / PAGE_TOKENS) * (int)given.table_stride];
  Wide row = page * PAGE_TOKENS + place % PAGE_TOKENS;
  return segment.pages + row * (GROUPS * (DEPTH + WIDTH)) + (group * (DEPTH + WIDTH) + is_value * DEPTH);
}
#endif

// Where a segment's key or value lies. A new one is read from the operands, so no block waits for another.
DEVICE const Factor* key_row(const Given& given, const Segment& segment, int group, int place, bool is_value) {
#if IS_PAGED
  if (place < place_of(segment, 0)) return cached(given, segment, group, place, is_value);
  int row = segment.first_query + place - place_of(segment, 0);
#else
  int row = segment.first_key + place;
#endif
  const Strides& strides = is_value ? given.value_strides : given.key_strides;
  const char* first = (const char*)((is_value ? given.value : given.key) + group * strides.head);
  return (const Factor*)(first + (long long)row * (RowBytes)(strides.row * sizeof(Factor)));
}

#if IS_PAGED
// Copies the keys and values of some queries to the cache, a unit at a time. So many threads share that work.
template <class Unit>
DEVICE void keep(const Given& given, const Segment& segment, int group, int first, int end, int threads) {
  constexpr int PER_UNIT = sizeof(Unit) / sizeof(Factor), OF_KEY = DEPTH / PER_UNIT;
  constexpr int UNITS = (DEPTH + WIDTH) / PER_UNIT;
  _Pragma("unroll 2") for (int n = threadIdx.x % threads; n < (end - first) * UNITS; n += threads) {
    int place = place_of(segment, first + n / UNITS), unit = n % UNITS;
    const Unit* from = unit < OF_KEY ? (const Unit*)key_row(given, segment, group, place, false) + unit
                                     : (const Unit*)key_row(given, segment, group, place, true) + (unit - OF_KEY);
    ((Unit*)cached(given, segment, group, place, false))[unit] = *from;
  }
}
#endif

template <class T> DEVICE T scaled(T score, T scale, T bias) {
  return CAP > 0 ? fma(tanh(score * (scale / (T)CAP)), (T)CAP, bias) : fma(score, scale, bias);
}
