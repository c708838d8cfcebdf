// Flash attention on tensor cores. A row is one head of one query, and the heads of a group lie together, so they
// share their keys. A task is a tile of one segment's rows, for one group. Each warp has strips of 16 rows in registers,
// and the keys and values pass through shared memory, KEYS at a time, while the next are on their way.
//
// No tile holds anything of two segments, so not even 0 * NaN can cross a boundary. Segment `s` has the tiles from
// number (its first row + s * (ROWS - 1)) / ROWS on. That leaves room for all of them with no sum over the segments
// before it, and leaves at most one number unused.
//
// In a product of 16 rows and 8 columns, the four lanes of quad `q` hold rows q and q + 8 of the sums, two columns each.

#define QUAD (LANE / 4)
#define IN_QUAD (LANE % 4)
typedef Pack<unsigned, 4> Chunk;  // 16 bytes
constexpr bool IS_HALF = sizeof(Factor) == 2;
constexpr int PER_CHUNK = 16 / sizeof(Factor), WARP_ROWS = 16 * STRIPS, ROWS = 4 * WARP_ROWS;
constexpr int SPANS = (DEPTH + 4 * PER_CHUNK - 1) / (4 * PER_CHUNK);  // of four chunks, one for each lane of a quad
constexpr int OCTETS = (WIDTH + 15) / 16 * 2;                         // of the result's columns
constexpr int KEY_CHUNKS = 4 * SPANS, VALUE_CHUNKS = 8 * OCTETS / PER_CHUNK;

// The rows are padded so that lanes that read together meet different banks.
struct Stage { Chunk keys[KEYS][KEY_CHUNKS | 4], values[KEYS][VALUE_CHUNKS + 1]; float bias[KEYS]; };

#ifdef __CUDACC__
#define MMA(kind, sums, a, b0, b1)                                                                            \
  asm("mma.sync.aligned." kind ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                            \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
DEVICE unsigned shared_address(const void* x) { return __cvta_generic_to_shared(x); }
DEVICE float power_of_two(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
// Four matrices of 8 by 8 halves, transposed. Each lane names one of their rows.
DEVICE Chunk load_transposed(const Chunk* row) {
  Chunk x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(shared_address(row)) : "memory");
  return x;
}
#if __CUDA_ARCH__ >= 800
DEVICE void mma(float16, float* sums, Chunk a, unsigned b0, unsigned b1) { MMA("m16n8k16.row.col.f32.f16.f16", sums, a, b0, b1); }
DEVICE void mma(bfloat16, float* sums, Chunk a, unsigned b0, unsigned b1) { MMA("m16n8k16.row.col.f32.bf16.bf16", sums, a, b0, b1); }
DEVICE void mma(float, float* sums, Chunk a, unsigned b0, unsigned b1) { MMA("m16n8k8.row.col.f32.tf32.tf32", sums, a, b0, b1); }
DEVICE unsigned pair(float16, float x, float y) { unsigned z; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(z) : "f"(x), "f"(y)); return z; }
DEVICE unsigned pair(bfloat16, float x, float y) { unsigned z; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(z) : "f"(x), "f"(y)); return z; }
// These write zeros, and read nothing, unless `is_real`.
DEVICE void start_copy(Chunk* to, const Chunk* from, bool is_real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(shared_address(to)), "l"(from), "r"(16 * is_real) : "memory");
}
DEVICE void start_copy(float* to, const float* from, bool is_real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" :: "r"(shared_address(to)), "l"(from), "r"(4 * is_real) : "memory");
}
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
// sm_75 has only float16, in products of half the depth, and a thread waits for its copies.
DEVICE void mma(float16, float* sums, Chunk a, unsigned b0, unsigned b1) {
  EACH(n, 2)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a.at[2 * n]), "r"(a.at[2 * n + 1]), "r"(n ? b1 : b0));
}
DEVICE unsigned pair(float16, float x, float y) { return to_float16(x).bits | (unsigned)to_float16(y).bits << 16; }
template <class T> DEVICE void start_copy(T* to, const T* from, bool is_real) { *to = is_real ? *from : T{}; }
DEVICE void finish_copies() {}
#endif
#endif

// Sums of products. Tensor cores keep 11 bits of a float, so the exact ones cut each factor in two, and take three
// products. What the small parts add is kept apart, since it is NaN where a factor is infinite.
struct Sums {
  float large[4], small[4];

  DEVICE unsigned head(unsigned x) { return x & 0xffffe000; }
  DEVICE unsigned tail(unsigned x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(head(x))) + 0x1000; }

  __device__ void add(Chunk a, unsigned b0, unsigned b1) {
    if (!IS_EXACT) return mma(Factor(), large, a, b0, b1);
    Chunk heads, tails;
    EACH(n, 4) heads.at[n] = head(a.at[n]), tails.at[n] = tail(a.at[n]);
    mma(Factor(), large, heads, head(b0), head(b1));
    mma(Factor(), small, heads, tail(b0), tail(b1));
    mma(Factor(), small, tails, head(b0), head(b1));
  }
  __device__ float operator[](int n) const { return IS_EXACT && fabs(large[n]) < -HIDDEN ? large[n] + small[n] : large[n]; }
};

// A chunk of a row of this length. It has zeros past the row's end, or unless `is_real`.
DEVICE Chunk read_chunk(const Factor* row, long long stride, int length, int chunk, bool is_real) {
  if (IS_ALIGNED) return is_real && chunk * PER_CHUNK < length ? ((const Chunk*)row)[chunk] : Chunk{};
  union { Chunk whole; Factor at[PER_CHUNK]; } x = {};
  EACH(n, PER_CHUNK) if (is_real && chunk * PER_CHUNK + n < length) x.at[n] = row[(chunk * PER_CHUNK + n) * stride];
  return x.whole;
}

template <int LENGTH, int CHUNKS, int PITCH>
DEVICE void fetch_rows(Chunk (*to)[PITCH], const Factor* from, Strides strides, const Segment& segment, int first, int end) {
  constexpr int AT_ONCE = 128 / CHUNKS;
  int chunk = threadIdx.x % CHUNKS, row_bytes = strides.row * sizeof(Factor);
  if (threadIdx.x >= AT_ONCE * CHUNKS && 128 % CHUNKS) return;
  EACH(turn, (KEYS + AT_ONCE - 1) / AT_ONCE) {
    int key = turn * AT_ONCE + threadIdx.x / CHUNKS;
    if (KEYS % AT_ONCE && key >= KEYS) break;
    bool is_real = first + key < end && chunk * PER_CHUNK < LENGTH;
    long long offset = (long long)key_row(segment, first + key) * row_bytes;
    if (IS_ALIGNED) start_copy(&to[key][chunk], (const Chunk*)((const char*)((const Chunk*)from + chunk) + offset), is_real);
    else to[key][chunk] = read_chunk((const Factor*)((const char*)from + offset), strides.element, LENGTH, chunk, is_real);
  }
}

// Start to fetch the keys from place `first` on. Those from `end` on are hidden, and their values are zeros.
DEVICE void fetch(Stage& stage, const Given& given, const Segment& segment, int group, int first, int end) {
  fetch_rows<DEPTH, KEY_CHUNKS>(stage.keys, given.key + group * given.key_strides.head, given.key_strides, segment, first, end);
  fetch_rows<WIDTH, VALUE_CHUNKS>(stage.values, given.value + group * given.value_strides.head, given.value_strides, segment, first, end);
  if (int key = threadIdx.x; key < KEYS) {
    if (first + key >= end) stage.bias[key] = HIDDEN;
#if HAS_BIAS
    else start_copy(&stage.bias[key], given.bias + (long long)key_row(segment, first + key) * (int)given.bias_stride, true);
#else
    else stage.bias[key] = 0;
#endif
  }
}

// What a lane holds of its warp's rows. Its row `r` is half `r % 2` of strip `r / 2`.
struct Rows {
  Chunk query[STRIPS][2 * SPANS];
  float mixed[STRIPS][OCTETS][4];
  float top[2 * STRIPS], total[2 * STRIPS];  // the highest score so far, and this lane's part of the weights' sum
  int first;                                 // the warp's first row in its segment

  __device__ int number(int r) const { return first + 8 * r + QUAD; }
};

// A sum over the depth may take any order, so a lane gives the tensor cores a whole chunk of each factor.
template <int COUNT> DEVICE void find_scores(float (*scores)[COUNT / 8][4], const Rows& rows, const Stage& stage, float scale) {
  Sums sums[STRIPS][COUNT / 8] = {};
  EACH(span, SPANS) EACH(octet, COUNT / 8) {
    Chunk key = stage.keys[8 * octet + QUAD][4 * span + IN_QUAD];
    EACH(strip, STRIPS) EACH(n, 2) sums[strip][octet].add(rows.query[strip][2 * span + n], key.at[2 * n], key.at[2 * n + 1]);
  }
  EACH(octet, COUNT / 8) {
    Pack<float, 2> bias = ((const Pack<float, 2>*)stage.bias)[4 * octet + IN_QUAD];
    EACH(strip, STRIPS) EACH(n, 4)
      scores[strip][octet][n] = bias.at[n % 2] == HIDDEN ? HIDDEN : fma(sums[strip][octet][n], scale, bias.at[n % 2]);
  }
}

// Turns scores into weights, and gives the factor for what was summed before. The highest score is taken off before
// the change of base, which would make the least float -inf.
template <int COUNT> DEVICE void weigh(float (*scores)[COUNT / 8][4], float* kept, Rows& rows) {
  const float LOG2_E = 1.44269504f;
  EACH(r, 2 * STRIPS) {
    float top = rows.top[r], total = 0;
    EACH(n, COUNT / 4) top = fmaxf(top, scores[r / 2][n / 2][r % 2 * 2 + n % 2]);
    EACH(n, 2) top = fmaxf(top, across(top, 1 << n));
    float base = top == HIDDEN ? 0 : top;
    EACH(n, COUNT / 4) {
      float& score = scores[r / 2][n / 2][r % 2 * 2 + n % 2];
      score = power_of_two((score - base) * LOG2_E);
      total = n ? total + score : score;
    }
    kept[r] = power_of_two((rows.top[r] - base) * LOG2_E);
    rows.top[r] = top;
    rows.total[r] = fma(rows.total[r], kept[r], total);
  }
}

// The weights are already where the next product wants its first factor. Tensor cores round their sums toward zero,
// so the exact ones start afresh at each stage, and take few columns at a time for want of registers.
template <int COUNT, class T>
DEVICE void mix(T factor, const float (*weights)[COUNT / 8][4], const float* kept, Rows& rows, const Stage& stage) {
  constexpr int BAND = IS_EXACT ? 2 : OCTETS;
  EACH(band, OCTETS / BAND) {
    Sums sums[STRIPS][BAND] = {};
    EACH(strip, STRIPS) EACH(octet, BAND) EACH(n, 4)
      if (!IS_EXACT) sums[strip][octet].large[n] = rows.mixed[strip][octet][n] * kept[2 * strip + n / 2];
    EACH(step, COUNT / (2 * PER_CHUNK)) {
      Chunk a[STRIPS];
      EACH(strip, STRIPS) EACH(n, 4) {
        if constexpr (IS_HALF) {
          const float* two = weights[strip][2 * step + n / 2] + n % 2 * 2;
          a[strip].at[n] = pair(factor, two[0], two[1]);
        } else {
          a[strip].at[n] = __float_as_uint(weights[strip][step][n % 2 * 2 + n / 2]);
        }
      }
      EACH(two, BAND / 2) {
        int octet = band * BAND + 2 * two;
        Chunk b;
        if (IS_HALF) b = load_transposed(&stage.values[16 * step + LANE % 16][octet + LANE / 16]);
        else EACH(n, 4) b.at[n] = ((const unsigned*)stage.values[8 * step + 2 * IN_QUAD + n % 2])[8 * (octet + n / 2) + QUAD];
        EACH(strip, STRIPS) EACH(n, 2) sums[strip][2 * two + n].add(a[strip], b.at[2 * n], b.at[2 * n + 1]);
      }
    }
    EACH(strip, STRIPS) EACH(octet, BAND) EACH(n, 4) {
      float &mixed = rows.mixed[strip][band * BAND + octet][n], sum = sums[strip][octet][n];
      mixed = IS_EXACT ? fma(mixed, kept[2 * strip + n / 2], sum) : sum;
    }
  }
}

// A warp's rows meet the first so many keys of a stage, which begins at place `first`.
template <int COUNT> DEVICE void attend(Rows& rows, const Stage& stage, const Given& given, const Segment& segment, int first) {
  int before = given.before, after = given.after;
  int earliest = place_of(segment, rows.first / GROUP_SIZE), latest = place_of(segment, (rows.first + WARP_ROWS - 1) / GROUP_SIZE);
  if (HAS_WINDOW && (first > latest + after || first + COUNT <= earliest - before)) return;
  float scores[STRIPS][COUNT / 8][4], kept[2 * STRIPS];
  find_scores<COUNT>(scores, rows, stage, given.scale);
  if (HAS_WINDOW && (first < latest - before || first + COUNT - 1 > earliest + after)) {
    EACH(r, 2 * STRIPS) EACH(n, COUNT / 4) {
      int distance = first + n / 2 * 8 + 2 * IN_QUAD + n % 2 - place_of(segment, rows.number(r) / GROUP_SIZE);
      if (distance < -before || distance > after) scores[r / 2][n / 2][r % 2 * 2 + n % 2] = HIDDEN;
    }
  }
  weigh<COUNT>(scores, kept, rows);
  mix<COUNT>(Factor(), scores, kept, rows, stage);
}

DEVICE void store(const Rows& rows, const Given& given, const Segment& segment, int group) {
  EACH(r, 2 * STRIPS) {
    float total = rows.total[r];
    EACH(n, 2) total += across(total, 1 << n);
    int query = rows.number(r) / GROUP_SIZE, head = group * GROUP_SIZE + rows.number(r) % GROUP_SIZE;
    if (query >= segment.queries) continue;
    Result* row = given.result + ((long long)(segment.first_query + query) * (GROUPS * GROUP_SIZE) + head) * WIDTH;
    float scale = __fdividef(1, total);
    EACH(octet, OCTETS) {
      int column = 8 * octet + 2 * IN_QUAD;
      Pack<Result, 2> two;
      EACH(n, 2) two.at[n] = TO_STORE(total == 0 ? 0 : rows.mixed[r / 2][octet][r % 2 * 2 + n] * scale);
      if (WIDTH % 2 == 0 && column < WIDTH) *(Pack<Result, 2>*)(row + column) = two;
      if (WIDTH % 2) EACH(n, 2) if (column + n < WIDTH) row[column + n] = two.at[n];
    }
  }
}

extern "C" __global__ void __launch_bounds__(128, RESIDENT) fused(Given given) {
  __shared__ Stage stages[2];
  int turn = 0;  // it goes on from task to task, since some warps may still be reading the last stage
  for (unsigned task = given.first_task + blockIdx.x; task < given.end_task; task += given.blocks) {
    int tile = task / GROUPS, group = task % GROUPS;
    auto first_tile = [](int number, int start) { return (int)(((Wide)start * GROUP_SIZE + (Wide)number * (ROWS - 1)) / ROWS); };
    Segment segment = last_segment(given, [&](int number, int start) { return first_tile(number, start) <= tile; });
    // The last tile comes first, since under a causal mask it has the most keys.
    int count = segment.queries * GROUP_SIZE;
    int first_row = ((count + ROWS - 1) / ROWS - 1 - (tile - first_tile(segment.number, segment.first_query))) * ROWS;
    if (first_row < 0) {
      if (segment.first_query + segment.queries == query_start(given, given.segments)) return;
      continue;
    }
    int first = 0, end = segment.keys;
    if (HAS_WINDOW) {
      first = most(0, place_of(segment, first_row / GROUP_SIZE) - (int)given.before);
      end = least(end, place_of(segment, (first_row + ROWS - 1) / GROUP_SIZE) + (int)given.after + 1);
    }
    if (first < end) fetch(stages[turn], given, segment, group, first, end);

    Rows rows = {};
    rows.first = first_row + WARP * WARP_ROWS;
    EACH(r, 2 * STRIPS) {
      int number = rows.number(r), row = segment.first_query + number / GROUP_SIZE, head = group * GROUP_SIZE + number % GROUP_SIZE;
      const Factor* query = given.query + row * given.query_strides.row + head * given.query_strides.head;
      EACH(span, SPANS) {
        Chunk chunk = read_chunk(query, given.query_strides.element, DEPTH, 4 * span + IN_QUAD, number < count);
        // The shuffle moves each word once. Without it, the compiler reorders the registers before every product.
        EACH(n, 4) rows.query[r / 2][2 * span + n / 2].at[n % 2 * 2 + r % 2] = __shfl_sync(~0u, chunk.at[n], LANE);
      }
      rows.top[r] = HIDDEN;
    }
    for (; first < end; first += KEYS, turn ^= 1) {
      finish_copies();
      __syncthreads();
      if (first + KEYS < end) fetch(stages[turn ^ 1], given, segment, group, first + KEYS, end);
      if (rows.first >= count) continue;
      if (end - first <= FEW_KEYS) attend<FEW_KEYS>(rows, stages[turn], given, segment, first);
      else attend<KEYS>(rows, stages[turn], given, segment, first);
    }
    if (rows.first < count) store(rows, given, segment, group);
  }
}
