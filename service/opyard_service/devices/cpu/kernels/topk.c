/* The best few of long rows. They lie in the k chunks whose own best are best, so one vector pass
   finds those, and only their elements are looked at one by one. */

enum { CHUNK = 32, TASK_ELEMENTS = 16384 };

typedef struct { int64_t rows, length, stride, k, largest, scratch_bytes; } Rows;
typedef struct { int64_t key, position; } Entry;

#define HIGHEST ((bits)(UINT64_MAX >> (65 - 8 * sizeof(bits))))

/* An integer that is larger the better `x` is. `flip` has all its bits set if small is good. */
INLINE bits key_of(stored x, bits flip) {
  const union { stored value; bits word; } as = {x + 0}; /* so that -0 ties with 0 */
  return (!IS_FLOAT ? as.word : x != x ? HIGHEST : as.word < 0 ? as.word ^ HIGHEST : as.word) ^ flip;
}

INLINE int beats(Entry a, Entry b) { return (a.key > b.key) | ((a.key == b.key) & (a.position < b.position)); }

/* A heap has its worst entry first, and this replaces it. */
static void sift(Entry *heap, int64_t count, Entry entry) {
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < count; at = child) {
    child += child + 1 < count && beats(heap[child], heap[child + 1]);
    if (!beats(entry, heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

static void sort_heap(Entry *heap, int64_t count) {
  while (--count > 0) {
    const Entry worst = heap[0];
    sift(heap, count, heap[count]);
    heap[count] = worst;
  }
}

INLINE bits best_of(const stored *x, int64_t count, bits flip) {
  bits best = ~HIGHEST;
#pragma omp simd reduction(max : best)
  for (int64_t i = 0; i < count; i++) best = key_of(x[i], flip) > best ? key_of(x[i], flip) : best;
  return best;
}

static void select_row(const stored *x, int64_t length, int64_t k, bits flip, Entry *best, Entry *chunks) {
  for (int64_t i = 0; i < k; i++) best[i] = chunks[i] = (Entry){INT64_MIN, INT64_MAX};
  for (int64_t at = 0; at < length; at += CHUNK) {
    const Entry chunk = {at + CHUNK <= length ? best_of(x + at, CHUNK, flip) : best_of(x + at, length - at, flip), at};
    if (beats(chunk, chunks[0])) sift(chunks, k, chunk);
  }
  const Entry bar = chunks[0];
  for (int64_t i = 0; i < k; i++) {
    for (int64_t at = chunks[i].position, end = least(at + CHUNK, length); at < end; at++) {
      const Entry element = {key_of(x[at], flip), at};
      if (element.key >= bar.key && beats(element, best[0])) sift(best, k, element);
    }
  }
  sort_heap(best, k);
}

INLINE int64_t rows_per_task(const Rows *r) { return most(TASK_ELEMENTS / r->length, 1); }

/* A thread's scratch holds its two heaps, and then a copy of a strided row. */
static int select_rows(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Rows *r = (const Rows *)params;
  Entry *best = (Entry *)(data[3] + thread * r->scratch_bytes);
  stored *copy = (stored *)(best + 2 * r->k);
  for (int64_t row = task * rows_per_task(r); row < least((task + 1) * rows_per_task(r), r->rows); row++) {
    const int64_t column = row % r->stride, first = (row - column) * r->k + column;
    const stored *x = (const stored *)data[0] + (row - column) * r->length + column;
    if (r->stride > 1) {
      for (int64_t i = 0; i < r->length; i++) copy[i] = x[i * r->stride];
      x = copy;
    }
    select_row(x, r->length, r->k, r->largest - 1, best, best + r->k);
    for (int64_t i = 0; i < r->k; i++) {
      const int64_t position = least(best[i].position, r->length - 1); /* even if `x` has changed */
      ((stored *)data[1])[first + i * r->stride] = x[position];
      ((int64_t *)data[2])[first + i * r->stride] = position;
    }
  }
  return 0;
}

int topk(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Rows *r = (const Rows *)params;
  return scheduler->share(scheduler, select_rows, data, params, (r->rows + rows_per_task(r) - 1) / rows_per_task(r));
}
