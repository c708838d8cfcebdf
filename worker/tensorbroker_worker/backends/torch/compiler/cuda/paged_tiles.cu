// The tasks of attention over pages, one for each block. A few sequences with long pasts would leave most of the
// card idle, so a tile's keys are split between blocks, and the last of those to finish merges the partial results.
//
// Each warp works the plan out from the tables. A share is at least one in FILLING of all the keys that tiles see.
// So there are at most FILLING more tasks than tiles, and fewer than 2 * FILLING of them have partial results.

struct alignas(16) Partial { float mixed[8 * OCTETS], top, total; };

DEVICE int ceiling(int x, int divisor) { return (unsigned)(x + divisor - 1) / (unsigned)divisor; }

// No tile of the segment sees more keys.
DEVICE int reach_of(const Given& given, const Segment& segment) { return least(segment.keys, given.before + ROWS); }

// A partial result must be far smaller than the keys that it is made of.
DEVICE int splits_of(const Given& given, const Segment& segment, int share) {
  int fewest = most(64, 8 * least(ROWS, segment.queries * GROUP_SIZE));
  return least(MOST_SPLITS, ceiling(reach_of(given, segment), most(share, fewest)));
}

// A segment's tasks, and in the upper half those of them that have partial results.
DEVICE Wide counts_of(const Given& given, const Segment& segment, int share) {
  int splits = splits_of(given, segment, share);
  Wide tasks = tiles_of(segment) * GROUPS * splits;
  return splits > 1 ? tasks << 32 | tasks : tasks;
}

struct Task { Segment segment; int splits, number, first_partial; };  // the number counts within the segment

DEVICE Task find_task(const Given& given, int task) {
  Wide work = 0, earlier = 0;
  int tiles = 0;
  _Pragma("unroll 8") for (int n = LANE; n < (int)given.segments; n += 32) {
    Segment segment = segment_at(given, n);
    work += (Wide)tiles_of(segment) * reach_of(given, segment);
    tiles += tiles_of(segment);
  }
  // If the tiles leave room, all tasks run at once, since a second wave of a few would take as long as the first.
  int spare = WAVE - team_sum(tiles) * GROUPS, shares = 2 * spare > WAVE ? spare : FILLING;
  float keys = __fdividef((float)(team_sum(work) * GROUPS), shares) * 1.001f + 1;
  int share = keys < 1 << 30 ? keys : 1 << 30, number = 0;
  // Each lane counts a run of the segments, and the run that has the task is then shared out again.
  for (int count = given.segments; count > 1;) {
    int step = (count + 31) / 32;
    Wide own = 0;
    _Pragma("unroll 4") for (int n = LANE * step; n < least(count, (LANE + 1) * step); n++)
      own += counts_of(given, segment_at(given, number + n), share);
    Wide before = earlier + team_scan(own);
    int lane = __popc(__ballot_sync(~0u, LANE * step < count && (int)before <= task)) - 1;
    earlier = __shfl_sync(~0u, before, lane);
    number += lane * step;
    count = least(step, count - lane * step);
  }
  Segment segment = uniform(segment_at(given, number));
  return {segment, uniform(splits_of(given, segment, share)), uniform(task - (int)earlier), (int)(earlier >> 32)};
}

DEVICE void store_partials(Partial* partials, const Rows& rows, int first_row, int count) {
  EACH(row, 2) {
    float total = rows.whole_total(row);
    if (rows.number(row) - first_row >= count) continue;
    Partial& to = partials[rows.number(row) - first_row];
    Pack<float, 2>* twos = (Pack<float, 2>*)to.mixed + IN_QUAD;
    EACH(octet, OCTETS) twos[4 * octet] = {{rows.mixed[octet][2 * row], rows.mixed[octet][2 * row + 1]}};
    if (!IN_QUAD) to.top = rows.top[row], to.total = total;
  }
}

// True in the last of so many blocks to come, which can then read what the others wrote. It resets the count.
DEVICE bool arrives_last(unsigned* arrivals, int count) {
  __shared__ bool is_last;
  __syncthreads();
  if (!threadIdx.x) is_last = count_in_order(arrivals, count - 1) == count - 1;
  __syncthreads();
  return is_last;
}

// A thread has four columns of a row, and takes the splits in their order, so that the bits of the sum repeat.
DEVICE void merge(const Partial* partials, int splits, const Given& given, Seen seen, int first_row, int count) {
  constexpr int FOURS = (WIDTH + 3) / 4, AT_ONCE = 8;
  for (int n = threadIdx.x; n < count * FOURS; n += 128) {
    int row = n / FOURS, column = n % FOURS * 4;
    float top = HIDDEN, total = 0, mixed[4] = {};
    for (int first = 0; first < splits; first += AT_ONCE) {
      Pack<float, 4> parts[AT_ONCE], weights[AT_ONCE];
      EACH(k, AT_ONCE) {
        const Partial& from = partials[least(first + k, splits - 1) * ROWS + row];
        parts[k] = load_coherent(from.mixed + column), weights[k] = load_coherent(&from.top);
      }
      EACH(k, AT_ONCE) if (first + k < splits) {
        float highest = fmaxf(top, weights[k].at[0]), base = highest == HIDDEN ? 0 : highest;
        float kept = power_of_two((top - base) * LOG2_E), own = power_of_two((weights[k].at[0] - base) * LOG2_E);
        top = highest;
        total = fma(total, kept, weights[k].at[1] * own);
        EACH(c, 4) mixed[c] = fma(mixed[c], kept, parts[k].at[c] * own);
      }
    }
    Result* to = result_row(given, seen.segment, seen.group, first_row + row) + column;
    EACH(c, 4) if (column + c < WIDTH) to[c] = TO_STORE(total == 0 ? 0 : __fdividef(mixed[c], total));
  }
}

// The next kernel waits only for this one, so this one must not end before the last.
DEVICE void end_idly() {
  if (!blockIdx.x) AWAIT_LAST_KERNEL();
}

extern "C" __global__ void __launch_bounds__(128, RESIDENT) fused(Given given) {
  // Where no kernel makes the tables, the plan is made while the last kernel is still running.
  if (!TABLES_ARE_INPUTS) AWAIT_LAST_KERNEL();
  auto [segment, splits, number, first_partial] = find_task(given, blockIdx.x);
  if (number >= tiles_of(segment) * GROUPS * splits) return end_idly();
  int split = number % splits, group = number / splits % GROUPS, turn = 0;
  int first_row = first_row_of(segment, number / splits / GROUPS);
  int count = least(ROWS, segment.queries * GROUP_SIZE - first_row);
  Seen seen = seen_by(given, segment, group, first_row);
  // A prompt's early tiles see few keys, and so use fewer splits.
  int each = ceiling(ceiling(reach_of(given, segment), splits), KEYS) * KEYS;
  int used = ceiling(seen.end - seen.first, each);
  if (split >= used) return end_idly();
  seen.first += split * each;
  seen.end = least(seen.end, seen.first + each);
  AWAIT_LAST_KERNEL();

  Rows rows = attend_to(seen, given, first_row, turn, [&] {
    if (split < used - 1) return;
    int first = ceiling(first_row, GROUP_SIZE), end = ceiling(first_row + count, GROUP_SIZE);
    if (IS_ALIGNED) keep<Chunk>(given, seen.segment, group, first, end, 128);
    else keep<Factor>(given, seen.segment, group, first, end, 128);
  });
  bool has_rows = rows.first < first_row + count;
  if (used == 1) {
    if (has_rows) store(rows, given, segment, group);
    return;
  }
  first_partial += number - split;
  Partial* partials = (Partial*)given.partials + first_partial * ROWS;
  if (has_rows) store_partials(partials + split * ROWS, rows, first_row, count);
  if (arrives_last(given.cache->arrivals + first_partial, used))
    merge(partials, used, given, seen, first_row, count);
}
