// Many copies in one launch. One end of each is among the arguments, and a table on the card has the other.

struct Given {
  char* const* table;
  char* fixed[COPIES];
  long long sizes[COPIES], first_blocks[COPIES], is_from_table;
};
typedef Pack<unsigned, 4> Chunk;

extern "C" __global__ void fused(const Given given) {
  AWAIT_LAST_KERNEL();
  int copy = 0;
  for (int step = COPIES / 2; step; step /= 2)
    if (given.first_blocks[copy + step] <= blockIdx.x) copy += step;
  long long start = (blockIdx.x - given.first_blocks[copy]) * BLOCK_BYTES, left = given.sizes[copy] - start;
  if (left <= 0) return;
  char *listed = given.table[copy] + start, *fixed = given.fixed[copy] + start;
  const char* from = given.is_from_table ? listed : fixed;
  char* to = given.is_from_table ? fixed : listed;
  int bytes = left < BLOCK_BYTES ? left : BLOCK_BYTES;
  int chunks = ((Wide)from | (Wide)to) % sizeof(Chunk) ? 0 : bytes / sizeof(Chunk);
  _Pragma("unroll 4") for (int n = threadIdx.x; n < chunks; n += BLOCK) ((Chunk*)to)[n] = ((const Chunk*)from)[n];
  for (int n = chunks * sizeof(Chunk) + threadIdx.x; n < bytes; n += BLOCK) to[n] = from[n];
}
