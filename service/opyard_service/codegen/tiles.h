/* A transposed operand goes by way of an array of its own, a tile at a time. Where it lies, each
   lane would take a cache line, and a stride of a power of two would put them all in one set. */

#ifdef __clang__
#define PICKED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICKED(a, b, ...) __builtin_shuffle(a, b, (Words){__VA_ARGS__})
#endif

typedef uint32_t Words __attribute__((vector_size(32), aligned(1), may_alias));

/* Turns a square whose side is 32 bytes, of elements of 4 or 8. Pitches are in bytes. */
INLINE void turn_square(char *to, int64_t to_pitch, const char *from, int64_t from_pitch, const int size) {
  const int side = 32 / size;
  Words rows[8];
#pragma GCC unroll 8
  for (int r = 0; r < side; r++) rows[r] = *(const Words *)(from + r * from_pitch);
#define TRADE(run, upper, lower)                                                  \
  _Pragma("GCC unroll 8") for (int r = 0; r < side; r++) if (run && !(r & run)) { \
    const Words a = rows[r], b = rows[r + run];                                   \
    rows[r] = upper, rows[r + run] = lower;                                       \
  }
  TRADE(16 / size, PICKED(a, b, 0, 1, 2, 3, 8, 9, 10, 11), PICKED(a, b, 4, 5, 6, 7, 12, 13, 14, 15))
  TRADE(8 / size, PICKED(a, b, 0, 1, 8, 9, 4, 5, 12, 13), PICKED(a, b, 2, 3, 10, 11, 6, 7, 14, 15))
  TRADE(4 / size, PICKED(a, b, 0, 8, 2, 10, 4, 12, 6, 14), PICKED(a, b, 1, 9, 3, 11, 5, 13, 7, 15))
#pragma GCC unroll 8
  for (int r = 0; r < side; r++) *(Words *)(to + r * to_pitch) = rows[r];
}

/* `from` has these rows and columns. Pitches are in elements. */
INLINE void turn(void *to, int64_t to_pitch, const void *from, int64_t from_pitch, int64_t rows, int64_t columns, const int size) {
  const int side = 32 / size;
  const int64_t square_rows = size < 4 ? 0 : rows & -side, square_columns = columns & -side;
#define TO(r, c) ((char *)to + (c * to_pitch + r) * size)
#define FROM(r, c) ((const char *)from + (r * from_pitch + c) * size)
  for (int64_t r = 0; r < square_rows; r += side)
    for (int64_t c = 0; c < square_columns; c += side)
      turn_square(TO(r, c), to_pitch * size, FROM(r, c), from_pitch * size, size < 4 ? 4 : size);
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = r < square_rows ? square_columns : 0; c < columns; c++) __builtin_memcpy(TO(r, c), FROM(r, c), size);
}
