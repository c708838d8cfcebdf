// Attention with no tensor cores, for any dtype and size. A warp has one head of one query, and a task is four of
// those. Its lanes share each product along the depth or the width, and hold the scores of 32 keys at a time.

constexpr int DEPTHS = DEPTH / 32 + 1, WIDTHS = (WIDTH + 31) / 32;

DEVICE void attend(const Given& given, int row, int head) {
  Segment segment = last_segment(given, [&](int, int start) { return start <= row; });
  if (row >= segment.first_query + segment.queries) return;
  const Factor* query = given.query + row * given.query_strides.row + head * given.query_strides.head;
  int group = head / GROUP_SIZE, own_query = row - segment.first_query;
#if IS_PAGED
  if (head % GROUP_SIZE == 0) keep<Factor>(given, segment, group, own_query, own_query + 1, 32);
#endif
  Real own[DEPTHS], mixed[WIDTHS] = {}, top = HIDDEN, total = 0;
  for (int n = 0, at = LANE; n < DEPTHS; n++, at += 32)
    own[n] = at < DEPTH ? LOADED(query[at * given.query_strides.element]) : 0;

  int place = place_of(segment, own_query), end = least(segment.keys, place + given.after + 1);
  for (int first = most(0, place - given.before); first < end; first += 32) {
    int count = least(32, end - first);
    Real score = 0, bias = LANE < count ? 0 : HIDDEN;
#if HAS_BIAS
    if (LANE < count) bias = given.bias[(segment.first_key + first + LANE) * given.bias_stride];
#endif
    _Pragma("unroll 4") for (int k = 0; k < count; k++) {
      const Factor* key = key_row(given, segment, group, first + k, false);
      Real sum = 0;
      for (int n = 0, at = LANE; n < DEPTHS; n++, at += 32)
        if (at < DEPTH) sum = fma(own[n], LOADED(key[at * given.key_strides.element]), sum);
      sum = team_sum(sum);
      if (k == LANE) score = sum;
    }
    score = bias == HIDDEN ? HIDDEN : scaled(score, (Real)given.scale, bias);
    Real highest = team_max(score > top ? score : top), base = highest == HIDDEN ? 0 : highest;
    Real weight = exp(score - base), kept = exp(top - base), added[WIDTHS] = {};
    top = highest;
    total = fma(total, kept, team_sum(weight));
    _Pragma("unroll 4") for (int k = 0; k < count; k++) {
      const Factor* value = key_row(given, segment, group, first + k, true);
      Real its_weight = __shfl_sync(~0u, weight, k);
      for (int n = 0, at = LANE; n < WIDTHS; n++, at += 32)
        if (at < WIDTH) added[n] = fma(its_weight, LOADED(value[at * given.value_strides.element]), added[n]);
    }
    for (int n = 0; n < WIDTHS; n++) mixed[n] = fma(mixed[n], kept, added[n]);
  }
  Result* result = given.result + ((long long)row * HEADS + head) * WIDTH;
  for (int n = 0, at = LANE; n < WIDTHS; n++, at += 32)
    if (at < WIDTH) result[at] = TO_STORE(total == 0 ? 0 : mixed[n] / total);
}

extern "C" __global__ void fused(Given given) {
  AWAIT_LAST_KERNEL();
  for (long long task = given.first_task + blockIdx.x; task < given.end_task; task += given.blocks)
    attend(given, (task * 4 + WARP) / HEADS, (task * 4 + WARP) % HEADS);
}
