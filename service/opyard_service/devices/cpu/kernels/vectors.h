/* Vectors, and moving a matrix through them. The including source defines `real`, the type of the
   sums; LOAD from the type `stored` to it, and STORE from it to the type `result`; the integer `bits`
   that is as wide; VECTOR_BYTES; and EACH_LANE(f, x), which lists f(lane, x). */

typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef bits mask __attribute__((vector_size(VECTOR_BYTES)));

enum { LANES = VECTOR_BYTES / sizeof(real) };

typedef union { vector vector; real lanes[LANES]; } Lanes;

/* Lane j of the result is lane f(j, x) of a and b, laid end to end. */
#ifdef __clang__
#define SHUFFLED(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLED(a, b, f, x) __builtin_shuffle(a, b, (mask){EACH_LANE(f, x)})
#endif

#define TIMES(lane, step) (lane * step)
#define LANE_NUMBERS (mask){EACH_LANE(TIMES, 1)}

/* Two rows trade their off-diagonal runs of `run` lanes. */
#define UPPER(lane, run) ((lane & run ? LANES + lane - run : lane) % (2 * LANES))
#define LOWER(lane, run) ((lane & run ? LANES + lane : lane + run) % (2 * LANES))
#define TRADE(run)                                                   \
  _Pragma("GCC unroll 16") for (int r = 0; r < LANES; r++) {         \
    if (run >= LANES || r & run) continue;                           \
    const vector a = square[r], b = square[(r + run) % LANES];       \
    square[r] = SHUFFLED(a, b, UPPER, run);                          \
    square[(r + run) % LANES] = SHUFFLED(a, b, LOWER, run);          \
  }

/* `from` has these rows and columns. Both sides must have room for them in whole vectors. */
static void transpose(real *to, int64_t to_pitch, const real *from, int64_t from_pitch, int64_t rows, int64_t columns) {
  for (int64_t top = 0; top < rows; top += LANES) {
    for (int64_t first = 0; first < columns; first += LANES) {
      vector square[LANES];
#pragma GCC unroll 16
      for (int r = 0; r < LANES; r++) square[r] = *(const vector *)(from + (top + r) * from_pitch + first);
      TRADE(8) TRADE(4) TRADE(2) TRADE(1)
#pragma GCC unroll 16
      for (int r = 0; r < LANES; r++) *(vector *)(to + (first + r) * to_pitch + top) = square[r];
    }
  }
}
