// The three transforms of `backends/winograd.py`. A thread has one square of one channel, or one filter. TRANSFORM
// takes `x` to `y`.

struct Strides { long long outer, channel, row, column; };
struct Given {
  float* result;
#if OF_SUMS
  const float *sums, *pixels, *filters;
  Strides pixel_strides, filter_strides;
#elif OF_PIXELS
  const float* pixels;
  Strides pixel_strides;
#else
  const float* filters;
  Strides filter_strides;
#endif
  long long threads, channels;
#if OF_SUMS || OF_PIXELS
  // The sides of an image, the padding before those, and the sides of a result.
  long long images, squares, height, width, top, left, rows, columns;
#endif
};

#if OF_SUMS || OF_PIXELS
struct Square { int channel, image, top, left; bool is_spare; };

DEVICE Square square_at(const Given& given, unsigned unit) {
  unsigned down = (given.rows + 3) / 4, across = (given.columns + 3) / 4, last = given.images * down * across - 1;
  unsigned channel = unit / (unsigned)given.squares, own = unit - channel * (unsigned)given.squares;
  unsigned number = own < last ? own : last, band = number / across;
  return {(int)channel, (int)(band / down), (int)(band % down * 4), (int)(number % across * 4), own > last};
}

// The row and the column are counted in the padded image.
DEVICE float pixel(const Given& given, int image, int channel, int row, int column) {
  const Strides& strides = given.pixel_strides;
  unsigned y = row - (int)given.top, x = column - (int)given.left;
  const float* plane = given.pixels + image * strides.outer + channel * strides.channel;
  return y < (unsigned)given.height && x < (unsigned)given.width ? plane[y * strides.row + x * strides.column] : 0;
}
#endif

#if !OF_PIXELS
DEVICE float tap(const Given& given, int output, int channel, int row, int column) {
  const Strides& strides = given.filter_strides;
  return given.filters[output * strides.outer + channel * strides.channel + row * strides.row + column * strides.column];
}
#endif

extern "C" __global__ void fused(Given given) {
  AWAIT_LAST_KERNEL();
  unsigned unit = blockIdx.x * BLOCK + threadIdx.x, threads = given.threads;
  if (unit >= threads) return;
  float x[6][6], y[6][6];
#if OF_SUMS
  Square square = square_at(given, unit);
  if (square.is_spare) return;
  EACH(n, 36) x[n / 6][n % 6] = given.sums[unit + n * threads];
  TRANSFORM
  int rows = given.rows, columns = given.columns, outputs = threads / (unsigned)given.squares;
  float* result = given.result + ((square.image * outputs + square.channel) * rows + square.top) * columns + square.left;
  float check = 0;
  EACH(n, 16) check = fma(y[n / 4][n % 4], 0.f, check);
  if (check == 0) {
    EACH(i, 4) if (square.top + i < rows) {
      if (columns % 4 == 0) *(Pack<float, 4>*)(result + i * columns) = {{y[i][0], y[i][1], y[i][2], y[i][3]}};
      else EACH(j, 4) if (square.left + j < columns) result[i * columns + j] = y[i][j];
    }
    return;
  }
  // A transform would spread an infinity or a NaN over its whole square, so such a square is summed plainly.
  for (int i = 0; i < 4 && square.top + i < rows; i++) {
    for (int j = 0; j < 4 && square.left + j < columns; j++) {
      float total = 0;
      _Pragma("unroll 1") for (int k = 0; k < given.channels && total == total; k++) EACH(n, 9) {
        float value = pixel(given, square.image, k, square.top + i + n / 3, square.left + j + n % 3);
        total = fma(tap(given, square.channel, k, n / 3, n % 3), value, total);
      }
      result[i * columns + j] = total;
    }
  }
#else
#if OF_PIXELS
  Square square = square_at(given, unit);
  EACH(n, 36) x[n / 6][n % 6] = pixel(given, square.image, square.channel, square.top + n / 6, square.left + n % 6);
#else
  unsigned channels = given.channels;
  EACH(n, 9) x[n / 3][n % 3] = tap(given, unit / channels, unit % channels, n / 3, n % 3);
#endif
  TRANSFORM
  EACH(n, 36) given.result[unit + n * threads] = y[n / 6][n % 6];
#endif
}
