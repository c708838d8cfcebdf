// The tasks of attention over packed tokens. Each is a tile, with all of the keys that it sees.

// A segment's first tile. This needs no sum over the earlier segments, and skips at most one number for each.
DEVICE int first_tile(int segment, int start) {
  return ((Wide)start * GROUP_SIZE + (Wide)segment * (ROWS - 1)) / ROWS;
}

extern "C" __global__ void __launch_bounds__(128, RESIDENT) fused(Given given) {
  AWAIT_LAST_KERNEL();
  int turn = 0;
  for (unsigned task = given.first_task + blockIdx.x; task < given.end_task; task += given.blocks) {
    int tile = task / GROUPS, group = task % GROUPS;
    Segment segment = last_segment(given, [&](int number, int start) { return first_tile(number, start) <= tile; });
    int first_row = first_row_of(segment, tile - first_tile(segment.number, segment.first_query));
    if (first_row < 0) {
      if (segment.first_query + segment.queries == query_start(given, given.segments)) return;
      continue;
    }
    Rows rows = attend_to(seen_by(given, segment, group, first_row), given, first_row, turn, [] {});
    if (rows.first < segment.queries * GROUP_SIZE) store(rows, given, segment, group);
  }
}
