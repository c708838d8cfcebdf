// For kernels whose threads work together. Each of a block's threads has a stack of its own, and runs until it must
// wait for another. A warp goes as far ahead of the others as it can. This stands in for `tensor_cores.cu` too.
#include <setjmp.h>
#include <ucontext.h>

#define __shared__ static
#define __launch_bounds__(...)
#define __syncwarp()
#define __popc __builtin_popcount
#define __fdividef(x, y) ((x) / (y))
#define __noinline__
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define TEAM 32

struct Barrier { int arrived, round; };
struct Copy { void* to; const void* from; int size, read; };
static struct Thread { jmp_buf place; Copy copies[256]; int pending; char stack[1 << 17]; } threads[BLOCK_THREADS];
static Barrier warp_barriers[BLOCK_THREADS / 32], block_barrier, end_of_block;
static jmp_buf launcher;

// Between these threads, which are a warp or the block.
static void meet(Barrier& barrier, unsigned count) {
  int round = barrier.round;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  for (volatile int turns = 0; barrier.round == round; turns++) {
    if (turns > 1 << 24) __builtin_trap();  // some thread will never come
    unsigned own = threadIdx.x;
    threadIdx.x = own / count * count + (own + 1) % count;
    if (!_setjmp(threads[own].place)) _longjmp(threads[threadIdx.x].place, 1);
  }
}
static void __syncthreads() { meet(block_barrier, BLOCK_THREADS); }

// Threads give way only when they meet, so nothing comes between a read and a write.
static unsigned count_in_order(unsigned* to, unsigned last) {
  unsigned old = *to;
  *to = old >= last ? 0 : old + 1;
  return old;
}

// What each lane of the warp has given.
template <class T> static const T* gathered(T x) {
  static T given[BLOCK_THREADS / 32][2][32];
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  T* all = given[threadIdx.x / 32][barrier.round % 2];
  all[threadIdx.x % 32] = x;
  meet(barrier, 32);
  return all;
}
template <class T> T __shfl_sync(unsigned, T x, int lane) { return gathered(x)[lane]; }
template <class T> T across(T x, int distance) { return gathered(x)[threadIdx.x % 32 ^ distance]; }
static unsigned __ballot_sync(unsigned, bool x) {
  const bool* all = gathered(x);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= (unsigned)all[lane] << lane;
  return bits;
}

// Until a copy is finished, its target holds NaN.
template <class T> void start_copy(T* to, const T* from, bool is_real) {
  if ((unsigned long)from % sizeof(T) && is_real) __builtin_trap();
  __builtin_memset(to, 0xff, sizeof(T));
  Thread& own = threads[threadIdx.x];
  own.copies[own.pending++] = {to, from, sizeof(T), is_real * (int)sizeof(T)};
}
static void finish_copies() {
  for (Thread& own = threads[threadIdx.x]; own.pending;) {
    Copy copy = own.copies[--own.pending];
    __builtin_memcpy(__builtin_memset(copy.to, 0, copy.size), copy.from, copy.read);
  }
}

template <class Chunk> Chunk load_transposed(const Chunk* row) {
  const Chunk* rows = gathered(*row);
  Chunk x;
  for (int matrix = 0, lane = threadIdx.x % 32; matrix < 4; matrix++) {
    auto half = [&](int n) {
      return rows[8 * matrix + lane % 4 * 2 + n].at[lane / 8] >> lane / 4 % 2 * 16 & 0xffff;
    };
    x.at[matrix] = half(0) | half(1) << 16;
  }
  return x;
}

// A register holds one float, of which 11 bits count, or two halves.
template <class T, class Chunk> void mma(T, float* sums, Chunk a, unsigned b0, unsigned b1) {
  constexpr int PARTS = 4 / sizeof(T);
  struct Factors { float at[6][PARTS]; } own;
  unsigned registers[6] = {a.at[0], a.at[1], a.at[2], a.at[3], b0, b1};
  for (int n = 0; n < 6; n++)
    for (int part = 0; part < PARTS; part++) {
      if constexpr (PARTS == 2) own.at[n][part] = widen(T{(unsigned short)(registers[n] >> 16 * part)});
      else own.at[n][part] = __uint_as_float(registers[n] & 0xffffe000);
    }
  const Factors* all = gathered(own);
  for (int n = 0, lane = threadIdx.x % 32; n < 4; n++) {
    const Factors *row = all + lane / 4 * 4, *column = all + (lane % 4 * 2 + n % 2) * 4;
    double sum = sums[n];
    for (int k = 0; k < 8; k++)
      for (int part = 0; part < PARTS; part++)
        sum += (double)row[k % 4].at[k / 4 * 2 + n / 2][part] * column[k % 4].at[4 + k / 4][part];
    sums[n] = sum;
  }
}

static void (*run_thread)();
static long block_count;

static void thread_main() {
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(launcher, 1);
  for (long block = 0;; block++) {
    if (block == block_count) _longjmp(launcher, 1);
    blockIdx.x = block;
    run_thread();
    meet(end_of_block, BLOCK_THREADS);
  }
}

template <class Given> static void each(void (*kernel)(Given), long blocks, void* given) {
  static void (*own_kernel)(Given);
  static Given* own_given;
  static ucontext_t context;
  own_kernel = kernel, own_given = (Given*)given, block_count = blocks;
  run_thread = [] { own_kernel(*own_given); };
  for (threadIdx.x = 0; threadIdx.x < BLOCK_THREADS; threadIdx.x++) {
    getcontext(&context);
    context.uc_stack.ss_sp = threads[threadIdx.x].stack, context.uc_stack.ss_size = sizeof(Thread::stack);
    makecontext(&context, thread_main, 0);
    if (!_setjmp(launcher)) setcontext(&context);
  }
  if (!_setjmp(launcher)) _longjmp(threads[threadIdx.x = 0].place, 1);
}
