/* A 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3). A column is a square of four outputs. Sums of
   its 4 x 4 inputs meet sums of the filter's weights in 16 products, where the definition has 36. */

enum { PLANES = 16, BIASED = 5 }; /* that plane is added to all four outputs */

typedef struct { int64_t rows, channels, steps[4]; } Filters;

INLINE real weight_at(const stored *weights, const Filters *f, int64_t row, int64_t channel, int i, int j) {
  return LOAD(weights[row * f->steps[0] + channel * f->steps[1] + i * f->steps[2] + j * f->steps[3]]);
}

INLINE void spread_weights(double *g, const int step) {
  const double a = g[0], b = g[step], c = g[2 * step];
  g[step] = (a + b + c) / 2, g[2 * step] = (a - b + c) / 2, g[3 * step] = c;
}

/* Lays the filters out as [tile of rows][plane][channel][ROWS], padded by zeros. */
static int pack_tile(char *const *data, const int64_t *params, int64_t tile, int thread) {
  const Filters *f = (const Filters *)params;
  real *to = (real *)data[1] + tile * PLANES * f->channels * ROWS;
  for (int64_t channel = 0; channel < f->channels; channel++) {
    for (int64_t row = tile * ROWS; row < (tile + 1) * ROWS; row++, to++) {
      double g[PLANES] = {0};
      for (int tap = 0; tap < 9 && row < f->rows; tap++)
        g[tap / 3 * 4 + tap % 3] = weight_at((const stored *)data[0], f, row, channel, tap / 3, tap % 3);
      for (int i = 0; i < 3; i++) spread_weights(g + 4 * i, 1);
      for (int j = 0; j < 4; j++) spread_weights(g + j, 4);
      for (int plane = 0; plane < PLANES; plane++) to[plane * f->channels * ROWS] = g[plane];
    }
  }
  return 0;
}

int pack(char *const *data, const int64_t *params, Scheduler *scheduler) {
  return scheduler->share(scheduler, pack_tile, data, params, (((const Filters *)params)->rows + ROWS - 1) / ROWS);
}

typedef struct {
  Ending ending;
  Filters filters;
  Windows windows; /* those of the squares */
  int64_t columns, lines, length; /* the last two are of an image of the result */
  int64_t has_bias, bias_step;
  int64_t span, height, block; /* what one task makes, and how many rows at a time */
  int64_t input_plane, sum_plane;
  int64_t patches_at, sums_at, outputs_at, segments_at, pieces_at, scratch_bytes;
} Convolution;

INLINE void spread_inputs(vector *d, const int step) {
  const vector a = d[0], b = d[step], c = d[2 * step], e = d[3 * step];
  d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - e;
}

/* From [panel][channel][tap][PANEL] to each plane's [panel][channel][PANEL]. */
static void transform_inputs(const Convolution *p, real *planes, const real *patches, int64_t channels, int64_t width) {
  for (int64_t column = 0; column < width; column += LANES) {
    const int64_t panel = column / PANEL, lane = column % PANEL;
    for (int64_t c = 0; c < channels; c++) {
      const real *from = patches + (panel * CHANNELS + c) * PLANES * PANEL + lane;
      real *to = planes + (panel * p->filters.channels + c) * PANEL + lane;
      vector d[PLANES];
      for (int tap = 0; tap < PLANES; tap++) d[tap] = *(const vector *)(from + tap * PANEL);
      for (int i = 0; i < 4; i++) spread_inputs(d + 4 * i, 1);
      for (int j = 0; j < 4; j++) spread_inputs(d + j, 4);
      for (int plane = 0; plane < PLANES; plane++) *(vector *)(to + plane * p->input_plane) = d[plane];
    }
  }
}

INLINE void gather_sums(vector *m, const int step) {
  m[0] += m[step] + m[2 * step];
  m[step] -= m[2 * step] + m[3 * step];
}

#define ZIPPED(lane, half) (half * LANES / 2 + lane / 2 + lane % 2 * LANES)

/* Gives whether all are finite. The squares' upper lines go to `outputs`, and then their lower ones. */
static int transform_sums(const Convolution *p, real *outputs, const real *sums, int64_t width) {
  Lanes spoilt = {0};
  for (int64_t column = 0; column < width; column += LANES) {
    vector m[PLANES];
    for (int plane = 0; plane < PLANES; plane++) m[plane] = *(const vector *)(sums + plane * p->sum_plane + column);
    for (int j = 0; j < 4; j++) gather_sums(m + j, 4);
    for (int i = 0; i < 2; i++) {
      vector *line = m + 4 * i, *to = (vector *)(outputs + 2 * (i * p->span + column));
      gather_sums(line, 1);
      spoilt.vector += (line[0] + line[1]) * 0;
      to[0] = SHUFFLED(line[0], line[1], ZIPPED, 0), to[1] = SHUFFLED(line[0], line[1], ZIPPED, 1);
    }
  }
  int are_finite = 1;
  for (int j = 0; j < LANES; j++) are_finite &= spoilt.lanes[j] == 0;
  return are_finite;
}

INLINE real bias_of(char *const *data, const Convolution *p, int64_t row) {
  return p->has_bias ? LOAD(((const stored *)data[2])[row * p->bias_step]) : 0;
}

/* Element `at` of the result, by the definition. The transforms would turn an infinity into NaN. */
static real direct_sum(char *const *data, const Convolution *p, int64_t at) {
  const Axis *down = p->windows.axes + 1, *across = down + 1;
  const int64_t left = at % p->length - across->before, top = at / p->length % p->lines - down->before;
  const int64_t row = at / p->length / p->lines % p->filters.rows, image = at / p->length / p->lines / p->filters.rows;
  double sum = bias_of(data, p, row);
  for (int64_t channel = 0; channel < p->filters.channels && sum == sum; channel++) {
    for (int tap = 0; tap < 9; tap++) {
      const int64_t i = top + tap / 3, j = left + tap % 3;
      const int64_t from = image * p->windows.image_step + channel * p->windows.channel_step + i * down->step + j * across->step;
      const double x = i >= 0 && i < down->length && j >= 0 && j < across->length ? LOAD(((const stored *)data[0])[from]) : 0;
      sum += x * weight_at((const stored *)data[1], &p->filters, row, channel, tap / 3, tap % 3);
    }
  }
  return sum;
}

/* Squares that lie side by side in an image. */
typedef struct { int64_t at, column, count, lines; } Strip;

static int64_t find_strips(const Convolution *p, int64_t first, int64_t width, Strip *strips) {
  const int64_t down = p->windows.axes[1].count, across = p->windows.axes[2].count;
  Strip *s = strips;
  for (int64_t column = 0, squares; column < width; column += squares) {
    const int64_t at = first + column, left = at % across * 2, top = at / across % down * 2;
    squares = least(width - column, across - left / 2);
    *s++ = (Strip){(at / across / down * p->filters.rows * p->lines + top) * p->length + left, column,
                   least(2 * squares, p->length - left), least(2, p->lines - top)};
  }
  return s - strips;
}

static int finish_run(char *const *data, const Convolution *p, int64_t at, int64_t count, real *run, int are_finite) {
  for (int64_t i = 0; i < count && !are_finite; i++)
    if (run[i] * 0 != 0) run[i] = direct_sum(data, p, at + i);
  return count ? finish(data, &p->ending, at, count, run) : 0;
}

/* Lines that follow each other in the result are joined into one run for the epilogue. */
static int finish_row(char *const *data, const Convolution *p, int64_t row, const Strip *strips, int64_t count,
                      real *outputs, int are_finite) {
  real *run = outputs + 4 * p->span;
  int64_t start = 0, filled = 0;
  int fault = 0;
  for (const Strip *s = strips; s < strips + count; s++) {
    for (int64_t line = 0; line < s->lines; line++, filled += s->count) {
      const int64_t at = s->at + (row * p->lines + line) * p->length;
      if (at != start + filled) fault = most(fault, finish_run(data, p, start, filled, run, are_finite)), start = at, filled = 0;
      const real *from = outputs + 2 * (line * p->span + s->column);
      for (int64_t i = 0; i < s->count; i += LANES) *(vector *)(run + filled + i) = *(const vector *)(from + i);
    }
  }
  return most(fault, finish_run(data, p, start, filled, run, are_finite));
}

static void multiply_plane(char *const *data, const Convolution *p, int plane, int64_t top, int64_t bottom,
                           int64_t width, const real *panels, real *sums) {
  const int64_t channels = p->filters.channels;
  for (int64_t row = top; row < bottom; row += ROWS, sums += ROWS * p->span) {
    const real *filters = (const real *)data[p->ending.scratch + 1] + (row * PLANES + plane * ROWS) * channels;
    real bias[ROWS] = {0};
    for (int r = 0; plane == BIASED && r < least(ROWS, bottom - row); r++) bias[r] = bias_of(data, p, row + r);
    for (int64_t done = 0; done < channels; done += DEPTH) {
      for (int64_t column = 0; column < width; column += PANEL) {
        const real *panel = panels + column * channels + done * PANEL;
        const Tile tile = {filters + done * ROWS, panel, least(DEPTH, channels - done), sums + column, p->span, done ? 0 : bias};
        multiply_rows(&tile, bottom - row, width - column);
      }
    }
  }
}

static int convolve_task(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Convolution *p = (const Convolution *)params;
  const int64_t across = (p->columns + p->span - 1) / p->span, first = task % across * p->span;
  const int64_t width = least(p->span, p->columns - first);
  const int64_t start = task / across * p->height, end = least(start + p->height, p->filters.rows);
  char *scratch = data[p->ending.scratch] + thread * p->scratch_bytes;
  real *inputs = (real *)scratch, *patches = (real *)(scratch + p->patches_at);
  real *sums = (real *)(scratch + p->sums_at), *outputs = (real *)(scratch + p->outputs_at);
  Segment *segments = (Segment *)(scratch + p->segments_at);
  Piece *pieces = (Piece *)(scratch + p->pieces_at);

  const int64_t segment_count = find_segments(&p->windows, first, width, segments);
  const int64_t piece_count = find_pieces(&p->windows, segments, segment_count, 0, PLANES, CHANNELS * PLANES * PANEL, pieces);
  for (int64_t channel = 0; channel < p->filters.channels; channel += CHANNELS) {
    const int64_t channels = least(CHANNELS, p->filters.channels - channel);
    pack_patches(&p->windows, (const source *)data[0], 0, channel, channels, PLANES, pieces, piece_count, patches);
    transform_inputs(p, inputs + channel * PANEL, patches, channels, width);
  }

  Strip strips[width];
  const int64_t strip_count = find_strips(p, first, width, strips);
  int fault = 0;
  for (int64_t top = start; top < end; top += p->block) {
    const int64_t bottom = least(top + p->block, end);
    for (int plane = 0; plane < PLANES; plane++)
      multiply_plane(data, p, plane, top, bottom, width, inputs + plane * p->input_plane, sums + plane * p->sum_plane);
    for (int64_t row = top; row < bottom; row++) {
      const int are_finite = transform_sums(p, outputs, sums + (row - top) * p->span, width);
      fault = most(fault, finish_row(data, p, row, strips, strip_count, outputs, are_finite));
    }
  }
  return fault;
}

int convolve(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Convolution *p = (const Convolution *)params;
  const int64_t tasks = (p->columns + p->span - 1) / p->span * ((p->filters.rows + p->height - 1) / p->height);
  return scheduler->share(scheduler, convolve_task, data, params, tasks);
}
