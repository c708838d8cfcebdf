// A thread reduces one window. PyTorch's kernel for a maximum also stores where it found each, as 64 bits.

struct Given {
  Stored* result;
  const Stored* x;
  long long image_stride, channel_stride, row_stride, column_stride;
  long long threads, channels, height, width, top, left, rows, columns;
};

// Takes the innermost coordinate off a number.
DEVICE int inner(unsigned& number, unsigned size) {
  unsigned whole = number;
  number /= size;
  return whole - number * size;
}

extern "C" __global__ void fused(Given given) {
  AWAIT_LAST_KERNEL();
  unsigned unit = blockIdx.x * BLOCK + threadIdx.x, rest = unit;
  if (unit >= given.threads) return;
  int channel = CHANNELS_LAST ? inner(rest, given.channels) : 0;
  int left = inner(rest, given.columns) * STEP_ACROSS - given.left;
  int top = inner(rest, given.rows) * STEP_DOWN - given.top;
  if (!CHANNELS_LAST) channel = inner(rest, given.channels);
  int plane = rest * (int)given.image_stride + channel * (int)given.channel_stride;
  float total = IS_MAX ? __uint_as_float(0xff800000) : 0;
  EACH(i, DOWN) EACH(j, ACROSS) {
    unsigned y = top + i * GAP_DOWN, x = left + j * GAP_ACROSS;
    if (y >= (unsigned)given.height || x >= (unsigned)given.width) continue;
    float value = LOADED(given.x[plane + (int)y * (int)given.row_stride + (int)x * (int)given.column_stride]);
    total = !IS_MAX ? total + value : value > total || value != value ? value : total;
  }
  given.result[unit] = TO_STORE(total);
}
