// What both kernels for attention over packed tokens have in common. `segments.py` defines the types and sizes.

struct Strides { long long row, head, element; };
struct Given {
  Result* result;
  const Factor *query, *key, *value;
  const int *query_starts, *key_starts;
#if HAS_BIAS
  const Real* bias;
#endif
  Strides query_strides, key_strides, value_strides;
  long long query_starts_stride, key_starts_stride;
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

struct Segment { int number, first_query, queries, first_key, keys; };

DEVICE int query_start(const Given& given, int segment) {
  return given.query_starts[segment * given.query_starts_stride];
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
  const int* key_starts = given.key_starts + number * given.key_starts_stride;
  int first_query = query_start(given, number), first_key = *key_starts;
  int queries = query_start(given, number + 1) - first_query;
  int keys = key_starts[given.key_starts_stride] - first_key;
  return {number, uniform(first_query), uniform(queries), uniform(first_key), uniform(keys)};
}

// Where a segment's key, its value and its bias are stored. Nothing else assumes that its keys lie together.
DEVICE int key_row(const Segment& segment, int place) { return segment.first_key + place; }

// The place of a query among its segment's keys.
DEVICE int place_of(const Segment& segment, int query) { return query + segment.keys - segment.queries; }
