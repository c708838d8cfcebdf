// Flash attention on tensor cores. A row is one head of one query, and the heads of a group lie together, so they
// share their keys. A task is a tile of one segment's rows, for one group. Each warp has 16 rows in registers. Keys
// and values pass through shared memory in stages of KEYS, and the next stage is on its way while one is read.
//
// No tile holds anything of two segments, so not even 0 * NaN can cross a boundary.
//
// A product has 16 rows and an octet of columns. The four lanes of quad `q` hold its rows q and q + 8, and each of
// them two neighbouring columns. So a lane's sum number `n` is in its row n / 2, and its column n % 2.

#define QUAD (LANE / 4)
#define IN_QUAD (LANE % 4)
typedef Pack<unsigned, 4> Chunk;
constexpr bool IS_HALF = sizeof(Factor) == 2;
constexpr int ROWS = 64, PER_CHUNK = sizeof(Chunk) / sizeof(Factor);
constexpr int SPANS = (DEPTH + 4 * PER_CHUNK - 1) / (4 * PER_CHUNK);  // a span is a chunk for each lane of a quad
constexpr int OCTETS = (WIDTH + 15) / 16 * 2;                         // of the result's columns
constexpr int KEY_CHUNKS = 4 * SPANS, VALUE_CHUNKS = 8 * OCTETS / PER_CHUNK;

// The rows are padded so that lanes that read together meet different banks.
struct Stage { Chunk keys[KEYS][KEY_CHUNKS | 4], values[KEYS][VALUE_CHUNKS + 1]; float bias[KEYS]; };

// What a lane holds of its warp's rows.
struct Rows {
  Chunk query[2 * SPANS];
  float mixed[OCTETS][4];
  float top[2], total[2];  // the highest score so far, and this lane's part of the weights' sum
  int first;               // the warp's first row, counted in its segment

  __device__ int number(int row) const { return first + 8 * row + QUAD; }
  __device__ float whole_total(int row) const {
    float sum = total[row];
    EACH(n, 2) sum += across(sum, 1 << n);
    return sum;
  }
};

// Tensor cores keep 11 bits of a float, so an exact product cuts each factor into a head and a tail, and multiplies
// three times. What the tails add is kept apart, since it is NaN where a factor is infinite.
struct Sums {
  float large[4], small[4];

  // Tensor cores cut the other bits off. Adding about half a unit first makes that a rounding.
  DEVICE unsigned head(unsigned x) {
    return IS_EXACT ? x & 0xffffe000 : __float_as_uint(__uint_as_float(x) * 1.00035f);
  }
  DEVICE unsigned tail(unsigned x) {
    return __float_as_uint(__uint_as_float(x) - __uint_as_float(head(x))) + 0x1000;
  }

  __device__ void add(Chunk a, unsigned b0, unsigned b1) {
    if (IS_HALF) return mma(Factor(), large, a, b0, b1);
    Chunk heads, tails;
    EACH(n, 4) heads.at[n] = head(a.at[n]), tails.at[n] = tail(a.at[n]);
    mma(Factor(), large, heads, head(b0), head(b1));
    if (!IS_EXACT) return;
    mma(Factor(), small, heads, tail(b0), tail(b1));
    mma(Factor(), small, tails, head(b0), head(b1));
  }
  __device__ float operator[](int n) const {
    return IS_EXACT && fabs(large[n]) < -HIDDEN ? large[n] + small[n] : large[n];
  }
};

// A chunk of a row of this length. It has zeros past the row's end, and only zeros unless `is_real`.
DEVICE Chunk read_chunk(const Factor* row, long long stride, int length, int chunk, bool is_real) {
  if (IS_ALIGNED) return is_real && chunk * PER_CHUNK < length ? ((const Chunk*)row)[chunk] : Chunk{};
  union { Chunk whole; Factor at[PER_CHUNK]; } x = {};
  EACH(n, PER_CHUNK) if (is_real && chunk * PER_CHUNK + n < length) x.at[n] = row[(chunk * PER_CHUNK + n) * stride];
  return x.whole;
}

// The keys that a tile sees and has yet to fetch, by their places in its segment.
struct Seen { Segment segment; int group, first, end; };

template <bool IS_VALUE, int CHUNKS, int PITCH>
DEVICE void fetch_rows(Chunk (*to)[PITCH], const Given& given, const Seen& seen) {
  constexpr int AT_ONCE = 128 / CHUNKS, TURNS = (KEYS + AT_ONCE - 1) / AT_ONCE, LENGTH = IS_VALUE ? WIDTH : DEPTH;
  if (128 % CHUNKS && threadIdx.x >= AT_ONCE * CHUNKS) return;
  int chunk = threadIdx.x % CHUNKS;
  // All rows are found first, so that the reads of a page table overlap.
  const Factor* rows[TURNS];
  int place = seen.first + threadIdx.x / CHUNKS;
  EACH(turn, TURNS) rows[turn] = key_row(given, seen.segment, seen.group, place + turn * AT_ONCE, IS_VALUE);
  EACH(turn, TURNS) {
    int key = turn * AT_ONCE + threadIdx.x / CHUNKS;
    if (KEYS % AT_ONCE && key >= KEYS) break;
    bool is_real = seen.first + key < seen.end && chunk * PER_CHUNK < LENGTH;
    long long stride = (IS_VALUE ? given.value_strides : given.key_strides).element;
    if (IS_ALIGNED) start_copy(&to[key][chunk], (const Chunk*)rows[turn] + chunk, is_real);
    else to[key][chunk] = read_chunk(rows[turn], stride, LENGTH, chunk, is_real);
  }
}

// Starts to fetch the next stage, if there is one. Keys past the end are hidden, and their values are zeros.
DEVICE void fetch(Stage& stage, const Given& given, Seen& seen) {
  if (seen.first >= seen.end) return;
  fetch_rows<false, KEY_CHUNKS>(stage.keys, given, seen);
  fetch_rows<true, VALUE_CHUNKS>(stage.values, given, seen);
  if (threadIdx.x >= KEYS) return;
  float* bias = &stage.bias[threadIdx.x];
  int place = seen.first + threadIdx.x;
  if (place >= seen.end) *bias = HIDDEN;
#if HAS_BIAS
  else start_copy(bias, given.bias + (long long)(seen.segment.first_key + place) * (int)given.bias_stride, true);
#else
  else *bias = 0;
#endif
}

DEVICE Rows read_rows(const Given& given, const Segment& segment, int group, int first) {
  Rows rows = {};
  rows.first = first;
  EACH(row, 2) {
    int query = rows.number(row) / GROUP_SIZE, head = group * GROUP_SIZE + rows.number(row) % GROUP_SIZE;
    const Strides& strides = given.query_strides;
    const Factor* at = given.query + (segment.first_query + query) * strides.row + head * strides.head;
    EACH(span, SPANS) {
      Chunk chunk = read_chunk(at, strides.element, DEPTH, 4 * span + IN_QUAD, query < segment.queries);
      // The shuffle moves each word once. Without it, the compiler reorders the registers before every product.
      EACH(n, 4) rows.query[2 * span + n / 2].at[n % 2 * 2 + row] = __shfl_sync(~0u, chunk.at[n], LANE);
    }
    rows.top[row] = HIDDEN;
  }
  return rows;
}

// A sum over the depth may take any order, so a lane gives the tensor cores a whole chunk of each factor.
template <int COUNT>
DEVICE void find_scores(float (*scores)[4], const Rows& rows, const Stage& stage, float scale) {
  Sums sums[COUNT / 8] = {};
  EACH(span, SPANS) EACH(octet, COUNT / 8) {
    Chunk key = stage.keys[8 * octet + QUAD][4 * span + IN_QUAD];
    EACH(n, 2) sums[octet].add(rows.query[2 * span + n], key.at[2 * n], key.at[2 * n + 1]);
  }
  EACH(octet, COUNT / 8) {
    Pack<float, 2> bias = ((const Pack<float, 2>*)stage.bias)[4 * octet + IN_QUAD];
    EACH(n, 4) scores[octet][n] = bias.at[n % 2] == HIDDEN ? HIDDEN : scaled(sums[octet][n], scale, bias.at[n % 2]);
  }
}

// Turns scores into weights, and gives each row's factor for what was summed before. The highest score is taken off
// before the change of base, which would make the least float -inf.
template <int COUNT> DEVICE void weigh(float (*scores)[4], float* kept, Rows& rows) {
  EACH(row, 2) {
    float top = rows.top[row], total = 0;
    EACH(n, COUNT / 4) top = fmaxf(top, scores[n / 2][2 * row + n % 2]);
    EACH(n, 2) top = fmaxf(top, across(top, 1 << n));
    float base = top == HIDDEN ? 0 : top;
    EACH(n, COUNT / 4) {
      float& score = scores[n / 2][2 * row + n % 2];
      score = power_of_two((score - base) * LOG2_E);
      total = n ? total + score : score;
    }
    kept[row] = power_of_two((rows.top[row] - base) * LOG2_E);
    rows.top[row] = top;
    rows.total[row] = fma(rows.total[row], kept[row], total);
  }
}

// Each lane already has the weights that it must give the next product. Tensor cores round their sums toward zero,
// so exact ones start afresh at each stage, and take a few columns at a time for want of registers.
template <int COUNT, class T>
DEVICE void mix(T factor, const float (*weights)[4], const float* kept, Rows& rows, const Stage& stage) {
  constexpr int BAND = IS_EXACT ? 2 : OCTETS;
  EACH(band, OCTETS / BAND) {
    Sums sums[BAND] = {};
    if (!IS_EXACT) EACH(octet, BAND) EACH(n, 4) sums[octet].large[n] = rows.mixed[octet][n] * kept[n / 2];
    EACH(step, COUNT / (2 * PER_CHUNK)) EACH(two, BAND / 2) {
      int octet = band * BAND + 2 * two;
      Chunk a, b;
      if constexpr (IS_HALF) {
        EACH(n, 4) a.at[n] = pair(factor, weights[2 * step + n / 2] + n % 2 * 2);
        b = load_transposed(&stage.values[16 * step + LANE % 16][octet + LANE / 16]);
      } else {
        EACH(n, 4) a.at[n] = __float_as_uint(weights[step][n % 2 * 2 + n / 2]);
        int key = 8 * step + 2 * IN_QUAD;
        EACH(n, 4) b.at[n] = ((const unsigned*)stage.values[key + n % 2])[8 * (octet + n / 2) + QUAD];
      }
      EACH(n, 2) sums[2 * two + n].add(a, b.at[2 * n], b.at[2 * n + 1]);
    }
    EACH(octet, BAND) EACH(n, 4) {
      float& mixed = rows.mixed[band * BAND + octet][n];
      mixed = IS_EXACT ? fma(mixed, kept[n / 2], sums[octet][n]) : sums[octet][n];
    }
  }
}

// A warp's rows meet the first so many keys of a stage, which begins at place `first`.
template <int COUNT>
DEVICE void attend(Rows& rows, const Stage& stage, const Given& given, const Segment& segment, int first) {
  int before = given.before, after = given.after;
  int earliest = place_of(segment, rows.first / GROUP_SIZE);
  int latest = place_of(segment, (rows.first + 15) / GROUP_SIZE);
  if (HAS_WINDOW && (first > latest + after || first + COUNT <= earliest - before)) return;
  float scores[COUNT / 8][4], kept[2];
  find_scores<COUNT>(scores, rows, stage, given.scale);
  if (HAS_WINDOW && (first < latest - before || first + COUNT - 1 > earliest + after)) {
    EACH(octet, COUNT / 8) EACH(n, 4) {
      int distance = first + 8 * octet + 2 * IN_QUAD + n % 2 - place_of(segment, rows.number(n / 2) / GROUP_SIZE);
      if (distance < -before || distance > after) scores[octet][n] = HIDDEN;
    }
  }
  weigh<COUNT>(scores, kept, rows);
  mix<COUNT>(Factor(), scores, kept, rows, stage);
}

// Two octets of a row, of which this lane has `x`. A row that has seen no key is zeros, whatever the values are.
template <class T> DEVICE void store_octets(T* row, int first, const float (*x)[2], bool has_keys, bool is_real) {
  if constexpr (sizeof(T) == 2 && WIDTH % 4 == 0) {
    // Neighbours swap halves, so that a quad writes a whole sector of 32 bytes at once.
    unsigned left = has_keys ? pair(T(), x[0]) : 0, right = has_keys ? pair(T(), x[1]) : 0;
    int is_odd = LANE % 2, own = 8 * is_odd + IN_QUAD / 2 * 4;
    Wide other = across(is_odd ? left : right, 1), four = is_odd ? other | (Wide)right << 32 : left | other << 32;
    if (is_real && (WIDTH % 16 == 0 || first + own < WIDTH)) *(Wide*)(row + own + first) = four;
  } else EACH(octet, 2) {
    int column = first + 8 * octet + 2 * IN_QUAD;
    Pack<T, 2> two = {{TO_STORE(has_keys ? x[octet][0] : 0), TO_STORE(has_keys ? x[octet][1] : 0)}};
    if (WIDTH % 2 == 0 && is_real && column < WIDTH) *(Pack<T, 2>*)(row + column) = two;
    if (WIDTH % 2) EACH(n, 2) if (is_real && column + n < WIDTH) row[column + n] = two.at[n];
  }
}

DEVICE Result* result_row(const Given& given, const Segment& segment, int group, int row) {
  int query = row / GROUP_SIZE, head = group * GROUP_SIZE + row % GROUP_SIZE;
  return given.result + ((long long)(segment.first_query + query) * HEADS + head) * WIDTH;
}

DEVICE void store(const Rows& rows, const Given& given, const Segment& segment, int group) {
  EACH(row, 2) {
    float total = rows.whole_total(row), scale = __fdividef(1, total);
    Result* to = result_row(given, segment, group, rows.number(row));
    EACH(two, OCTETS / 2) {
      float x[2][2];
      EACH(n, 4) x[n / 2][n % 2] = rows.mixed[2 * two + n / 2][2 * row + n % 2] * scale;
      store_octets(to, 16 * two, x, total != 0, rows.number(row) < segment.queries * GROUP_SIZE);
    }
  }
}

DEVICE int tiles_of(const Segment& segment) { return (segment.queries * GROUP_SIZE + ROWS - 1) / ROWS; }

// The last rows come first, since under a causal mask they have the most keys.
DEVICE int first_row_of(const Segment& segment, int tile) { return (tiles_of(segment) - 1 - tile) * ROWS; }

DEVICE Seen seen_by(const Given& given, const Segment& segment, int group, int first_row) {
  Seen seen = {segment, group, 0, segment.keys};
  if (HAS_WINDOW) {
    seen.first = most(0, place_of(segment, first_row / GROUP_SIZE) - (int)given.before);
    seen.end = least(seen.end, place_of(segment, (first_row + ROWS - 1) / GROUP_SIZE) + (int)given.after + 1);
  }
  return seen;
}

// A tile meets these keys. `turn` goes on from task to task, since some warps may still be reading the last stage.
template <class Meanwhile>
DEVICE Rows attend_to(Seen seen, const Given& given, int first_row, int& turn, Meanwhile meanwhile) {
  __shared__ Stage stages[2];
  fetch(stages[turn], given, seen);
  Rows rows = read_rows(given, seen.segment, seen.group, first_row + 16 * uniform(WARP));
  meanwhile();
  for (; seen.first < seen.end; turn ^= 1) {
    int first = seen.first;
    seen.first += KEYS;
    finish_copies();
    __syncthreads();
    fetch(stages[turn ^ 1], given, seen);
    if (rows.first >= seen.segment.queries * GROUP_SIZE) continue;
    if (seen.end - first <= FEW_KEYS) attend<FEW_KEYS>(rows, stages[turn], given, seen.segment, first);
    else attend<KEYS>(rows, stages[turn], given, seen.segment, first);
  }
  return rows;
}
