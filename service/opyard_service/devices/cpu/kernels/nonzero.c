/* The positions of the elements that are not zero. Each block is counted, and then knows where to write. */

enum { BLOCK = 65536, CHUNK = 1024, STRETCH = 32 };

typedef struct { int64_t size, count, rank, shape[]; } Mask;

/* Where each block's positions start, and then where the last one's end. */
INLINE int64_t *starts(char *const *data, const Mask *m) { return (int64_t *)data[1 + m->rank]; }

INLINE int count_true(const stored *mask, int64_t length) {
  int count = 0;
#pragma omp simd reduction(+ : count)
  for (int64_t i = 0; i < length; i++) count += mask[i] != 0;
  return count;
}

static int count_block(char *const *data, const int64_t *params, int64_t block, int thread) {
  const Mask *m = (const Mask *)params;
  starts(data, m)[block + 1] = count_true((const stored *)data[0] + block * BLOCK, least(BLOCK, m->size - block * BLOCK));
  return 0;
}

INLINE int is_blank(const stored *mask) {
  bits any = 0;
#pragma omp simd reduction(| : any)
  for (int i = 0; i < STRETCH; i++) any |= mask[i] != 0;
  return !any;
}

/* Every position is written, and the next overwrites it unless it counts. So there is no branch. */
INLINE int64_t gather_true(const stored *mask, int64_t at, int64_t end, int64_t *found) {
  int64_t count = 0;
  for (; at + STRETCH <= end; at += STRETCH) {
    if (is_blank(mask + at)) continue;
#pragma GCC unroll 32
    for (int i = 0; i < STRETCH; i++) found[count] = at + i, count += mask[at + i] != 0;
  }
  for (; at < end; at++) found[count] = at, count += mask[at] != 0;
  return count;
}

static int write_block(char *const *data, const int64_t *params, int64_t block, int thread) {
  const Mask *m = (const Mask *)params;
  const int64_t end = least((block + 1) * BLOCK, m->size), stop = starts(data, m)[block + 1];
  int64_t found[CHUNK];
  for (int64_t at = block * BLOCK, next = starts(data, m)[block]; at < end && next < stop; at += CHUNK) {
    const int64_t count = least(gather_true((const stored *)data[0], at, least(at + CHUNK, end), found), stop - next);
    for (int64_t axis = m->rank - 1; axis > 0; axis--) {
      int64_t *out = (int64_t *)data[1 + axis] + next;
      const uint64_t length = m->shape[axis];
      for (int64_t i = 0; i < count; i++) {
        const uint64_t position = found[i];
        out[i] = position % length, found[i] = position / length;
      }
    }
    __builtin_memcpy((int64_t *)data[1] + next, found, count * sizeof *found);
    next += count;
  }
  return 0;
}

int nonzero(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Mask *m = (const Mask *)params;
  const int64_t blocks = (m->size + BLOCK - 1) / BLOCK;
  int64_t *start = starts(data, m);
  scheduler->share(scheduler, count_block, data, params, blocks);
  start[0] = 0;
  for (int64_t block = 0; block < blocks; block++) start[block + 1] += start[block];
  return start[blocks] != m->count ? 1 : scheduler->share(scheduler, write_block, data, params, blocks);
}
