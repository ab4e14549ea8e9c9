/* Binary searches. All take the same steps with no branch, so several wait for memory together. */

enum { TOGETHER = 32, BLOCK = 4096 };

typedef struct { int64_t length, count, is_right; } Searches;

/* NaN sorts last. */
INLINE int64_t is_past(stored x, stored edge, const int is_right) {
  return is_right ? (edge <= x) | (x != x) : !(edge >= x) & (edge == edge);
}

INLINE void search(const stored *edges, int64_t length, const stored *x, int64_t *restrict out, int64_t count, const int is_right) {
  for (int64_t i = 0; i < count; i++) out[i] = 0;
  for (int64_t half; (half = length / 2); length -= half)
    for (int64_t i = 0; i < count; i++) out[i] += half & -is_past(x[i], edges[out[i] + half - 1], is_right);
  for (int64_t i = 0; i < count; i++) out[i] += is_past(x[i], edges[out[i]], is_right);
}

static int search_block(char *const *data, const int64_t *params, int64_t block, int thread) {
  const Searches s = *(const Searches *)params;
  for (int64_t at = block * BLOCK, end = least(at + BLOCK, s.count); at < end; at += TOGETHER) {
    const stored *edges = (const stored *)data[0], *x = (const stored *)data[1] + at;
    if (s.is_right) search(edges, s.length, x, (int64_t *)data[2] + at, least(TOGETHER, end - at), 1);
    else search(edges, s.length, x, (int64_t *)data[2] + at, least(TOGETHER, end - at), 0);
  }
  return 0;
}

int searchsorted(char *const *data, const int64_t *params, Scheduler *scheduler) {
  return scheduler->share(scheduler, search_block, data, params, (((const Searches *)params)->count + BLOCK - 1) / BLOCK);
}
