// A product of a few rows with a small weight whose depth is contiguous. It waits for memory only once.
//
// A block has OCTETS * 8 of the result's columns, and each warp has a part of the depth. A sum over the depth may
// take any order, so a lane loads whole chunks of both factors, and gives them to the tensor cores as they are.

struct Given {
  Result* result;
  const Factor *rows, *weight;
#if HAS_BIAS
  const Factor* bias;
#endif
  long long last_row, columns, row_stride, weight_stride;  // the strides count chunks
};
typedef Pack<unsigned, 4> Chunk;
constexpr int WARPS = BLOCK / 32;
static_assert(EIGHTS <= 2);  // of rows, since tensor cores take 16

// Past the last row or column, a lane repeats that one, which takes no branch.
DEVICE const Chunk* row_of(const Factor* first, int row, int last, int stride) {
  return (const Chunk*)first + (long long)(row < last ? row : last) * stride;
}

extern "C" __global__ void __launch_bounds__(BLOCK) fused(Given given) {
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, quad = lane / 4;
  int first_column = blockIdx.x * OCTETS * 8, columns = given.columns, last_row = given.last_row;
  const Chunk *weights[OCTETS], *rows[EIGHTS];
  EACH(n, OCTETS) weights[n] = row_of(given.weight, first_column + 8 * n + quad, columns - 1, given.weight_stride);
  EACH(n, EIGHTS) rows[n] = row_of(given.rows, 8 * n + quad, last_row, given.row_stride);
  // The weight sets out for the card's cache while the last kernel is still making the rows.
  for (int chunk = 8 * (4 * warp + lane % 4); chunk < CHUNKS; chunk += 8 * 4 * WARPS)
    EACH(n, OCTETS) prefetch(weights[n] + chunk);
  int own_column = threadIdx.x % (8 * OCTETS), column = first_column + own_column;
  AWAIT_LAST_KERNEL();

#if HAS_BIAS
  float bias = widen(given.bias[column < columns ? column : 0]);
#else
  float bias = 0;
#endif
  int first = 4 * AT_ONCE * warp + lane % 4;
  Chunk right[AT_ONCE][OCTETS] = {}, left[AT_ONCE][EIGHTS] = {};
  EACH(k, AT_ONCE) if (CHUNKS == 4 * AT_ONCE * WARPS || first + 4 * k < CHUNKS) {
    EACH(n, OCTETS) right[k][n] = weights[n][first + 4 * k];
    EACH(n, EIGHTS) left[k][n] = rows[n][first + 4 * k];
  }
  __syncwarp();  // or the compiler may put some loads off until the others have been used
  float sums[OCTETS][4] = {};
  EACH(k, AT_ONCE) EACH(half, 2) {
    Chunk a;
    EACH(n, 4) a.at[n] = left[k][n % EIGHTS].at[2 * half + n / 2];
    EACH(n, OCTETS) mma(Factor(), sums[n], a, right[k][n].at[2 * half], right[k][n].at[2 * half + 1]);
  }

  __shared__ float parts[WARPS][8 * EIGHTS][8 * OCTETS];
  EACH(eight, EIGHTS) EACH(octet, OCTETS) EACH(n, 2)
    parts[warp][8 * eight + quad][8 * octet + lane % 4 * 2 + n] = sums[octet][2 * eight + n];
  __syncthreads();
  if (column >= columns) return;
  _Pragma("unroll 1") for (int row = threadIdx.x / (8 * OCTETS); row <= last_row; row += BLOCK / (8 * OCTETS)) {
    float sum = bias;
    EACH(other, WARPS) sum += parts[other][row][own_column];
    given.result[row * columns + column] = TO_STORE(sum);
  }
}
