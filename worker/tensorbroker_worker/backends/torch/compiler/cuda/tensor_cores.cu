// The instructions of a kernel on tensor cores. A first argument that has no name only chooses the dtype.

#ifdef __CUDACC__
typedef Pack<unsigned, 4> Chunk;

DEVICE unsigned shared_address(const void* x) { return __cvta_generic_to_shared(x); }

// Four matrices of 8 by 8 halves, transposed. Each lane names one of their rows.
DEVICE Chunk load_transposed(const Chunk* row) {
  Chunk x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(shared_address(row)) : "memory");
  return x;
}

DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" :: "l"(line)); }

// Gives a count and adds one, or after `last` starts again. Whoever counts later sees this block's earlier writes.
DEVICE unsigned count_in_order(unsigned* count, unsigned last) {
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %0;" : "+r"(last) : "l"(count) : "memory");
  return last;
}

// Four floats that another block has written, which the multiprocessor's own cache must not answer for.
DEVICE Pack<float, 4> load_coherent(const float* from) {
  Pack<float, 4> x;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.at[0]), "=f"(x.at[1]), "=f"(x.at[2]), "=f"(x.at[3]) : "l"(from) : "memory");
  return x;
}

#if __CUDA_ARCH__ >= 800

// A warp adds a product of 16 rows and 8 columns to its sums. The depth is 32 bytes.
#define MMA(type, shape, name)                                                                         \
  DEVICE void mma(type, float* sums, Chunk a, unsigned b0, unsigned b1) {                              \
    asm("mma.sync.aligned." shape ".row.col.f32." name "." name ".f32 "                                \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                              \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                   \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));                   \
  }
MMA(float16, "m16n8k16", "f16")
MMA(bfloat16, "m16n8k16", "bf16")
MMA(float, "m16n8k8", "tf32")

// Two floats as the halves of one word.
#define PAIR(type, name)                                                                               \
  DEVICE unsigned pair(type, const float* x) {                                                         \
    unsigned both;                                                                                     \
    asm("cvt.rn." name "x2.f32 %0, %2, %1;" : "=r"(both) : "f"(x[0]), "f"(x[1]));                      \
    return both;                                                                                       \
  }
PAIR(float16, "f16")
PAIR(bfloat16, "bf16")

// A copy to shared memory. Unless `is_real`, it reads nothing, and writes zeros.
DEVICE void start_copy(Chunk* to, const Chunk* from, bool is_real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(16 * is_real) : "memory");
}
DEVICE void start_copy(float* to, const float* from, bool is_real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(4 * is_real) : "memory");
}
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else  // sm_75 has only float16, in products of half the depth, and a thread waits for each of its copies.

DEVICE void mma(float16, float* sums, Chunk a, unsigned b0, unsigned b1) {
  EACH(n, 2)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[2 * n]), "r"(a.at[2 * n + 1]), "r"(n ? b1 : b0));
}
DEVICE unsigned pair(float16, const float* x) {
  return to_float16(x[0]).bits | (unsigned)to_float16(x[1]).bits << 16;
}
template <class T> DEVICE void start_copy(T* to, const T* from, bool is_real) { *to = is_real ? *from : T{}; }
DEVICE void finish_copies() {}

#endif
#endif
