/* Runs a loop nest on the results of another kernel, as that finishes them. The renderer gives
   `run_span`, for `count` elements of a row from `start` on. */

/* A loop over bytes has vectors of up to BLOCK lanes, and would take the rest of a short row one
   element at a time. So it runs on whole blocks, the last of which is a copy that zeros fill. */
enum { BLOCK = 64 };

INLINE void *whole_block(const void *from, void *copy, int64_t count, int64_t size, int is_read) {
  if (count == BLOCK) return (void *)from;
  if (is_read) __builtin_memcpy(__builtin_memset(copy, 0, BLOCK * size), from, count * size);
  return copy;
}

INLINE int run_span(char *const *data, const Geometry *g, int64_t row, int64_t start, int64_t count, const Sum *sums);

int epilogue(char *const *data, const int64_t *params, int64_t at, int64_t count, const void *sums) {
  const Geometry *g = (const Geometry *)params;
  int fault = 0;
  for (int64_t done = 0, row = at / g->length, start = at % g->length; done < count; row++, start = 0) {
    const int64_t span = least(count - done, g->length - start);
    fault = most(fault, run_span(data, g, row, start, span, (const Sum *)sums + done));
    done += span;
  }
  return fault;
}
