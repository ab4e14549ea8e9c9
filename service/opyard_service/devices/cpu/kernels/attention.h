/* What the kernels of attention share. */

enum { NO_MASK, BOOL_MASK, FLOAT_MASK };
enum { Q, K, V, MASK, OUT };

/* Whose weights are zeros, where softmax would give NaN. */
enum { ZEROS_FOR_NONE, ZEROS_FOR_BLIND, ZEROS_FOR_ALL };

typedef struct { int64_t row, column; } Steps;

/* What their parameters start with. `filler` is the score of a key that a bool mask hides. */
#define OF_ANY_ATTENTION                              \
  Ending ending;                                      \
  int64_t batches, queries, keys, width, value_width; \
  Steps steps[4];                                     \
  int64_t mask, is_causal, zeros;                     \
  double scale, filler;

INLINE vector chosen(mask first, vector a, vector b) { return (vector)(((mask)a & first) | ((mask)b & ~first)); }

INLINE real exponential(real x) { return sizeof(real) == 4 ? exp_of_negativef(x) : inline_exp(x); }

INLINE vector exponentials(vector x) {
  Lanes each = {x};
#pragma omp simd
  for (int j = 0; j < LANES; j++) each.lanes[j] = exponential(each.lanes[j]);
  return each.vector;
}

/* The largest weight: so small that no sum of values overflows before it is divided. */
INLINE real unit_for(int64_t keys) { return (real)0.5 / ((int64_t)1 << (63 - __builtin_clzll(keys))); }

INLINE real mask_at(const char *memory, int64_t at, const int is_bool) { return is_bool ? memory[at] : ((const real *)memory)[at]; }
