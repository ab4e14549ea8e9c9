/* The sums down a matrix's columns, in doubles. The including source defines `stored` and `total`. */

typedef struct {
  int64_t rows, columns, row_stride, column_stride;
  int64_t height, span; /* the rows and columns that one task sums */
} Table;

enum { BLOCK = 256 }; /* rows; a long sum stays accurate because each block starts from zero */

static void add_block(double *restrict sums, const stored *row, int64_t rows, int64_t width, const Table *t) {
  double block[width];
  for (int64_t j = 0; j < width; j++) block[j] = 0;
  for (int64_t i = 0; i < rows; i++, row += t->row_stride) {
    if (t->column_stride == 1) {
#pragma omp simd
      for (int64_t j = 0; j < width; j++) block[j] += row[j];
    } else {
      for (int64_t j = 0; j < width; j++) block[j] += row[j * t->column_stride];
    }
  }
  for (int64_t j = 0; j < width; j++) sums[j] += block[j];
}

/* The scratch holds a row of sums for each band of `height` rows. */
static int add_band(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Table t = *(const Table *)params;
  const int64_t across = (t.columns + t.span - 1) / t.span, band = task / across, first = task % across * t.span;
  const int64_t width = least(t.span, t.columns - first);
  double *restrict sums = (double *)data[2] + band * t.columns + first;
  for (int64_t j = 0; j < width; j++) sums[j] = 0;
  const stored *corner = (const stored *)data[0] + first * t.column_stride;
  for (int64_t top = band * t.height, end = least(top + t.height, t.rows); top < end; top += BLOCK)
    add_block(sums, corner + top * t.row_stride, least(BLOCK, end - top), width, &t);
  return 0;
}

int kernel(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Table t = *(const Table *)params;
  const int64_t bands = (t.rows + t.height - 1) / t.height;
  double *const partial = (double *)data[2];
  scheduler->share(scheduler, add_band, data, params, bands * ((t.columns + t.span - 1) / t.span));
  for (int64_t band = 1; band < bands; band++)
    for (int64_t j = 0; j < t.columns; j++) partial[j] += partial[band * t.columns + j];
  for (int64_t j = 0; j < t.columns; j++) ((total *)data[1])[j] = partial[j];
  return 0;
}
