/* A nest that is too large for the caches takes each line in pieces. The CPU's own prefetcher starts
   anew with each line, and falls behind a loop that also stores, so each piece fetches one that is
   AHEAD lanes later in the walk. The renderer gives that constant, and PIECE. */

enum { LINE_BYTES = 64, FEW_LINES = 32 };

/* `line` and `next` are where two of an operand's lines start, and `count` is their lanes. After a few
   lines comes the next task, which goes on along them. `size` is the bytes from lane to lane. */
INLINE void fetch(const Geometry *g, const void *line, const void *next, int64_t from, int64_t count, const int size) {
  const int64_t lane = from + least(AHEAD, count);
  const char *later = lane < count || g->lines < FEW_LINES ? (const char *)line + lane * size : (const char *)next + (lane - count) * size;
#pragma GCC unroll 8
  for (int at = 0; at < PIECE * size; at += LINE_BYTES) __builtin_prefetch(later + at);
}

typedef long long Sixteen __attribute__((vector_size(16), may_alias));

#if defined __clang__
#define PAST_THE_CACHE(to, value) __builtin_nontemporal_store(value, to)
#elif defined __x86_64__
#define PAST_THE_CACHE(to, value) __builtin_ia32_movntdq(to, value)
#else
#define PAST_THE_CACHE(to, value) (*(to) = (value))
#endif

/* The lanes by which `place` is past the start of a cache line. A piece that is so much shorter ends with one. */
INLINE int64_t past_line(const void *place, const int size) { return (uintptr_t)place % LINE_BYTES / size; }

/* Stores a piece of a result. An ordinary store would first read the cache line that it fills.
   Other threads see these stores only after a fence. */
INLINE void stream(void *to, const void *piece, int64_t lanes, const int size) {
  if (lanes < PIECE || past_line(to, 1)) {
    __builtin_memcpy(to, piece, lanes * size);
    return;
  }
#pragma GCC unroll 32
  for (int at = 0; at < PIECE * size / 16; at++) PAST_THE_CACHE((Sixteen *)to + at, ((const Sixteen *)piece)[at]);
}
