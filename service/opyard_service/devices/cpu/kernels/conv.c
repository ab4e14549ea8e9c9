/* A convolution as a product of its filters and its patches. A column is one position of the
   output, in any image, and a task packs only the patches that it is about to multiply. */

/* A pass takes whole channels, or some taps of one. Counts of rows and channels are per group,
   and each of these channels is a word of GROUP of the `inputs`. */
typedef struct {
  int64_t groups, rows, channels, taps, pass_channels, pass_taps, inputs, row_step, channel_step;
  struct { int64_t size, step; } axes[AXES];
} Filters;

INLINE int64_t words_of_a_group(const Filters *f) { return (f->rows + ROWS - 1) / ROWS * ROWS * f->channels * f->taps; }

/* Lays the filters out as [group][pass][tile of rows][channel][tap][ROWS], padded by zeros. For
   integers, the sum of each filter follows. */
static int pack_tile(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Filters *f = (const Filters *)params;
  const int64_t tiles = (f->rows + ROWS - 1) / ROWS;
  const int64_t group = task / tiles, top = task % tiles * ROWS, rows = least(ROWS, f->rows - top);
  const stored_weight *filters = (const stored_weight *)data[0] + (group * f->rows + top) * f->row_step;
  weight_factor *pass = (weight_factor *)data[1] + group * words_of_a_group(f) * GROUP;
  real totals[ROWS] = {0};
  for (int64_t tap = 0; tap < f->taps; tap += f->pass_taps) {
    const int64_t taps = least(f->pass_taps, f->taps - tap);
    for (int64_t channel = 0; channel < f->channels; channel += f->pass_channels) {
      const int64_t channels = least(f->pass_channels, f->channels - channel);
      for (int64_t t = 0; t < taps; t++) {
        const stored_weight *from = filters + channel * GROUP * f->channel_step;
        for (int64_t a = AXES, rest = tap + t; a--; rest /= f->axes[a].size)
          from += rest % f->axes[a].size * f->axes[a].step;
        weight_factor *to = pass + (top * channels * taps + t * ROWS) * GROUP;
        for (int64_t c = 0; c < channels; c++, from += GROUP * f->channel_step, to += taps * ROWS * GROUP) {
          pack_line(to, from, rows, f->row_step, f->inputs - (channel + c) * GROUP, f->channel_step, ROWS);
          for (int j = 0; ARE_INTEGERS && j < ROWS * GROUP; j++) totals[j / GROUP] += to[j];
        }
      }
      pass += tiles * ROWS * channels * taps * GROUP;
    }
  }
  for (int r = 0; ARE_INTEGERS && r < rows; r++) ((real *)data[1])[f->groups * words_of_a_group(f) + group * f->rows + top + r] = totals[r];
  return 0;
}

int pack(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Filters *f = (const Filters *)params;
  return scheduler->share(scheduler, pack_tile, data, params, f->groups * ((f->rows + ROWS - 1) / ROWS));
}

/* x, whose spatial axes are one run of memory, and where its words go in the scratch. */
typedef struct { int64_t images, size, image_step, channel_step, at; } Planes;

typedef struct {
  Ending ending;
  ZeroPoints zero_points;
  Planes planes;
  Filters filters;
  Windows windows;
  int64_t columns, positions;
  int64_t has_bias, bias_step;
  int64_t span, height, task_groups; /* what one task makes */
  int64_t pass_groups;               /* small groups are packed several at a time */
  int64_t pitch, scratch_bytes, sums_at, segments_at, pieces_at;
} Convolution;

/* Lays one channel of words out, of [image][group][channel][position]. */
static int interleave_plane(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Convolution *p = (const Convolution *)params;
  const Filters *f = &p->filters;
  const Planes *x = &p->planes;
  const int64_t input = task % f->channels * GROUP, group = task / f->channels % f->groups, image = task / f->channels / f->groups;
  const stored *from = (const stored *)data[0] + image * x->image_step + (group * f->inputs + input) * x->channel_step;
  x_factor *to = (x_factor *)(data[p->ending.scratch] + x->at) + task * x->size * GROUP;
  interleave_x(to, from, x->size, 1, f->inputs - input, x->channel_step, zero_of_x(data, &p->zero_points));
  return 0;
}

/* The part of the result that a task makes, in each of its groups. */
typedef struct {
  int64_t first, width, top, bottom;
  int64_t image, position; /* of the first column */
} Block;

typedef struct {
  int64_t done, depth, panel_size; /* `done` is the depth of the passes before */
  int is_last;
} Pass;

static int finish_row(char *const *data, const Convolution *p, const Block *b, int64_t row, const real *sums) {
  const int64_t rows = p->filters.groups * p->filters.rows;
  int fault = 0;
  for (int64_t done = 0, image = b->image, position = b->position; done < b->width; image++, position = 0) {
    const int64_t count = least(b->width - done, p->positions - position);
    const int64_t at = (image * rows + row) * p->positions + position;
    fault = most(fault, finish(data, &p->ending, at, count, sums + done));
    done += count;
  }
  return fault;
}

enum { IN_HALVES = GROUP * sizeof(weight_factor) < sizeof(real) };

/* A tile broadcasts its filters one by one, so halves are first widened for all its panels. */
INLINE const real *as_words(const weight_factor *filters, int64_t count, real *wide) {
  for (int64_t i = 0; IN_HALVES && i < count; i += LANES) *(vector *)(wide + i) = load_weights(filters + i);
  return IN_HALVES ? wide : (const real *)filters;
}

/* For each column, the sum of a pass's factors less their zero point. */
static void sum_patches(real *totals, const real *panels, const Pass *pass, int64_t width, real x0) {
  for (int64_t column = 0; column < width; column += LANES) {
    const real *words = panels + column / PANEL * pass->panel_size + column % PANEL;
    vector sums = (vector){0} - x0 * (real)(pass->depth * GROUP);
    for (int64_t i = 0; i < pass->depth; i++) sums = add_dots(sums, *(const vector *)(words + i * PANEL), word_of(1));
    *(vector *)(totals + column) = sums;
  }
}

static int multiply_group(char *const *data, const Convolution *p, const Block *b, const Pass *pass,
                          int64_t group, const real *panels, real *sums) {
  const Filters *f = &p->filters;
  const int64_t padded_rows = (f->rows + ROWS - 1) / ROWS * ROWS;
  const weight_factor *packed = (const weight_factor *)data[p->ending.scratch + 1];
  const weight_factor *filters = packed + (group * words_of_a_group(f) + pass->done * padded_rows) * GROUP;
  const real *filter_totals = (const real *)(packed + f->groups * words_of_a_group(f) * GROUP);
  real wide[IN_HALVES ? ROWS * DEPTH : 1];
  const real x0 = zero_of_x(data, &p->zero_points);
  real zeros[ARE_INTEGERS ? b->bottom - b->top : 1], patch_totals[ARE_INTEGERS ? p->span : 1];
  const int has_zeros = ARE_INTEGERS && load_zeros_of_weights(zeros, data, &p->zero_points, group * f->rows + b->top, b->bottom - b->top);
  if (has_zeros) sum_patches(patch_totals, panels, pass, b->width, x0);
  int fault = 0;
  for (int64_t top = b->top; top < b->bottom; top += ROWS) {
    const int64_t rows = least(ROWS, b->bottom - top), row = group * f->rows + top;
    real bias[ROWS] = {0};
    for (int r = 0; r < rows && p->has_bias && !pass->done; r++) bias[r] = LOAD(((const stored *)data[2])[(row + r) * p->bias_step]);
    for (int r = 0; r < rows && ARE_INTEGERS; r++) bias[r] = -x0 * filter_totals[row + r];
    Tile tile = {as_words(filters + top * pass->depth * GROUP, ROWS * pass->depth, wide), panels, pass->depth, sums, p->pitch, pass->done ? 0 : bias};
    int64_t image = b->image, position = b->position;
    for (int64_t column = 0; column < b->width; column += PANEL, tile.panel += pass->panel_size, tile.sums += PANEL) {
      if (pass->is_last) expect_tile(data, &p->ending, (image * f->groups * f->rows + row) * p->positions + position, p->positions);
      multiply_rows(&tile, rows, b->width - column);
      for (position += PANEL; position >= p->positions; position -= p->positions) image++;
    }
    for (int r = 0; r < rows && has_zeros; r++)
      for (int64_t j = 0; j < b->width; j++) sums[r * p->pitch + j] -= zeros[top - b->top + r] * patch_totals[j];
    for (int r = 0; r < rows && pass->is_last; r++) fault = most(fault, finish_row(data, p, b, row + r, sums + r * p->pitch));
    /* After a lone pass, the next rows can have the same scratch. */
    if (pass->done || !pass->is_last) sums += ROWS * p->pitch;
  }
  return fault;
}

static int convolve_block(char *const *data, const Convolution *p, const Block *b, int64_t group, int64_t end, char *scratch) {
  const Filters *f = &p->filters;
  real *panels = (real *)scratch, *sums = (real *)(scratch + p->sums_at);
  Segment *segments = (Segment *)(scratch + p->segments_at);
  Piece *pieces = (Piece *)(scratch + p->pieces_at);
  const int64_t segment_count = find_segments(&p->windows, b->first, b->width, segments);
  const source *x = (const source *)(GROUP > 1 ? data[p->ending.scratch] + p->planes.at : data[0]);
  const bits padding = ((mask)word_of(zero_of_x(data, &p->zero_points)))[0];
  int64_t piece_count = 0;
  int fault = 0;
  for (; group < end; group += p->pass_groups) {
    const int64_t groups = least(p->pass_groups, end - group);
    Pass pass = {.panel_size = p->pass_groups * f->pass_channels * f->pass_taps * PANEL};
    for (int64_t tap = 0, number = 0; tap < f->taps; tap += f->pass_taps) {
      const int64_t taps = least(f->pass_taps, f->taps - tap);
      if (!piece_count || taps < f->taps) piece_count = find_pieces(&p->windows, segments, segment_count, tap, taps, pass.panel_size, pieces);
      for (int64_t channel = 0; channel < f->channels; channel += f->pass_channels, pass.done += pass.depth) {
        const int64_t channels = least(f->pass_channels, f->channels - channel);
        pass.depth = channels * taps;
        pass.is_last = pass.done + pass.depth == f->channels * f->taps;
        carry(sums, p->height * p->pitch, number++, pass.is_last);
        pack_patches(&p->windows, x, padding, group * f->channels + channel, groups * channels, taps, pieces, piece_count, panels);
        for (int64_t g = 0; g < groups; g++)
          fault = most(fault, multiply_group(data, p, b, &pass, group + g, panels + g * pass.depth * PANEL, sums));
      }
    }
  }
  return fault;
}

INLINE int64_t tasks_across(const Convolution *p) { return (p->columns + p->span - 1) / p->span; }
INLINE int64_t tasks_down(const Convolution *p) { return (p->filters.rows + p->height - 1) / p->height; }

static int convolve_task(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Convolution *p = (const Convolution *)params;
  const Filters *f = &p->filters;
  const int64_t across = tasks_across(p), down = tasks_down(p);
  const int64_t first = task % across * p->span, top = task / across % down * p->height;
  const int64_t group = task / across / down * p->task_groups;
  const Block block = {
      .first = first,
      .width = least(p->span, p->columns - first),
      .top = top,
      .bottom = least(top + p->height, f->rows),
      .image = first / p->positions,
      .position = first % p->positions,
  };
  char *scratch = data[p->ending.scratch] + thread * p->scratch_bytes;
  return convolve_block(data, p, &block, group, least(group + p->task_groups, f->groups), scratch);
}

int convolve(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const Convolution *p = (const Convolution *)params;
  const int64_t groups = (p->filters.groups + p->task_groups - 1) / p->task_groups;
  if (GROUP > 1) scheduler->share(scheduler, interleave_plane, data, params, p->planes.images * p->filters.groups * p->filters.channels);
  return scheduler->share(scheduler, convolve_task, data, params, tasks_across(p) * tasks_down(p) * groups);
}
