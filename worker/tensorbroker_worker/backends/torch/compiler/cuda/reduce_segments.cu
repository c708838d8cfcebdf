// A block reduces a band of one segment's columns. Each thread has LANES of them in every so many rows, and the
// threads' results meet in a tree. Other segments have no say in that order, and every run gives the same bits.

struct Given {
  Stored* result;
  const Stored* x;
  const int* starts;
  long long width, bands, row_stride, column_stride, starts_stride;
};

constexpr int DOWN = 128 / ACROSS, AT_ONCE = 8;
typedef Pack<Stored, LANES> Piece;

extern "C" __global__ void fused(Given given) {
  AWAIT_LAST_KERNEL();
  __shared__ Total totals[LANES][128];
  int segment = blockIdx.x / (unsigned)given.bands, down = threadIdx.x / ACROSS;
  long long column = ((long long)(blockIdx.x % (unsigned)given.bands) * ACROSS + threadIdx.x % ACROSS) * LANES;
  int start = given.starts[segment * given.starts_stride];
  int count = given.starts[(segment + 1) * given.starts_stride] - start;
  const Stored* x = given.x + start * given.row_stride + column * given.column_stride;
  Total total[LANES];
  EACH(n, LANES) total[n] = IDENTITY;
  for (long long first = down; first < count && column < given.width; first += DOWN * AT_ONCE) {
    // All of these reads are under way before the first is needed.
    Piece pieces[AT_ONCE];
    EACH(k, AT_ONCE)
      if (first + k * DOWN < count) pieces[k] = *(const Piece*)(x + (first + k * DOWN) * given.row_stride);
    EACH(n, LANES) {
      Computed part = LOADED(pieces[0].at[n]);
      EACH(k, AT_ONCE) if (k && first + k * DOWN < count) part = COMBINED(part, LOADED(pieces[k].at[n]));
      total[n] = COMBINED(total[n], part);
    }
  }
  for (int distance = DOWN / 2; distance; distance /= 2) {
    if (distance >= count) continue;
    if (down >= distance && down < 2 * distance) EACH(n, LANES) totals[n][threadIdx.x] = total[n];
    __syncthreads();
    if (down < distance) EACH(n, LANES) total[n] = COMBINED(total[n], totals[n][threadIdx.x + distance * ACROSS]);
  }
  if (down || column >= given.width) return;
  Piece result;
  EACH(n, LANES) result.at[n] = TO_STORE((Computed)total[n]);
  *(Piece*)(given.result + segment * given.width + column) = result;
}
