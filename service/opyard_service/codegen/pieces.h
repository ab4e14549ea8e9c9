/* A nest that is too large for the caches takes each line in pieces. The CPU's own prefetcher starts
   anew with each line, and keeps too few reads in flight, so each piece fetches one that is AHEAD
   lanes later in the walk. The renderer gives that constant, and PIECE. */

enum { FEW_LINES = 32 };

/* `line` and `next` are where two of an operand's lines start, and `count` is their lanes. After a few
   lines comes the next task, which goes on along them. `size` is the bytes from lane to lane. Lines
   that are walked `together` share the lanes of a piece, and the distance. */
INLINE void fetch_piece(const Geometry *g, const void *line, const void *next, int64_t from, int64_t count, const int size, const int together) {
  const int64_t lane = from + least(AHEAD / together, count);
  const char *later = lane < count || g->lines < FEW_LINES ? (const char *)line + lane * size : (const char *)next + (lane - count) * size;
  fetch(later, (together > 1 ? JAMMED_PIECE : PIECE) * size);
}

/* Stores of 64 bytes were slower. */
#ifdef __AVX__
typedef long long Chunk __attribute__((vector_size(32), may_alias));
#else
typedef long long Chunk __attribute__((vector_size(16), may_alias));
#endif
typedef Chunk UnalignedChunk __attribute__((aligned(1)));

#if defined __clang__
#define PAST_THE_CACHE(to, value) __builtin_nontemporal_store(value, to)
#elif defined __AVX__
#define PAST_THE_CACHE(to, value) __builtin_ia32_movntdq256(to, value)
#elif defined __x86_64__
#define PAST_THE_CACHE(to, value) __builtin_ia32_movntdq(to, value)
#else
#define PAST_THE_CACHE(to, value) (*(to) = (value))
#endif

/* The lanes by which `place` is past the start of a cache line. A piece that is so much shorter ends with one. */
INLINE int64_t past_line(const void *place, const int size) { return (uintptr_t)place % LINE_BYTES / size; }

/* An ordinary store fills part of a cache line, and until that line comes, all later stores wait. */
INLINE void fetch_ends(const void *first, const void *end) {
  if (past_line(first, 1)) __builtin_prefetch(first, 1);
  if (past_line(end, 1)) __builtin_prefetch(end, 1);
}

static __attribute__((noinline, unused)) void stream_ragged(char *to, const char *piece, int64_t nbytes) {
  const int64_t head = least(-(uintptr_t)to % LINE_BYTES, nbytes), tail = nbytes - (nbytes - head) % LINE_BYTES;
  if (head) __builtin_memcpy(to, piece, head);
  for (int64_t at = head; at < tail; at += sizeof(Chunk)) PAST_THE_CACHE((Chunk *)(to + at), *(const UnalignedChunk *)(piece + at));
  if (tail < nbytes) __builtin_memcpy(to + tail, piece + tail, nbytes - tail);
}

/* Stores a piece of a result. An ordinary store would first read the cache line that it fills.
   Other threads see these stores only after a fence. */
INLINE void stream(void *to, const void *piece, int64_t lanes, const int size) {
  if (lanes < PIECE || past_line(to, 1)) {
    stream_ragged(to, piece, lanes * size);
    return;
  }
#pragma GCC unroll 32
  for (int at = 0; at < PIECE * size / sizeof(Chunk); at++) PAST_THE_CACHE((Chunk *)to + at, ((const Chunk *)piece)[at]);
}
