/* A convolution as a product of its filters and its patches. A column is one position of the
   output, in any image, and a task packs only the patches that it is about to multiply. */

enum { AXES = 3 };

typedef struct {
  int64_t length, size, stride, dilation, before, count;
  int64_t step, weight_step; /* of x, and of the filters */
} Axis;

/* A pass takes whole channels, or some taps of one. Counts of rows and channels are per group. */
typedef struct {
  int64_t groups, rows, channels, taps, pass_channels, pass_taps, row_step, channel_step;
  Axis axes[AXES];
} Filters;

/* Lays the filters out as [group][pass][tile of rows][channel][tap][ROWS], padded by zeros. */
static int pack_tile(char *const *data, const int64_t *params, int64_t task, int thread) {
  const Filters *f = (const Filters *)params;
  const int64_t tiles = (f->rows + ROWS - 1) / ROWS;
  const int64_t group = task / tiles, top = task % tiles * ROWS, rows = least(ROWS, f->rows - top);
  const stored *filters = (const stored *)data[0] + (group * f->rows + top) * f->row_step;
  real *pass = (real *)data[1] + group * tiles * ROWS * f->channels * f->taps;
  for (int64_t tap = 0; tap < f->taps; tap += f->pass_taps) {
    const int64_t taps = least(f->pass_taps, f->taps - tap);
    for (int64_t channel = 0; channel < f->channels; channel += f->pass_channels) {
      const int64_t channels = least(f->pass_channels, f->channels - channel);
      for (int64_t t = 0; t < taps; t++) {
        const stored *from = filters + channel * f->channel_step;
        for (int64_t a = AXES, rest = tap + t; a--; rest /= f->axes[a].size)
          from += rest % f->axes[a].size * f->axes[a].weight_step;
        real *to = pass + top * channels * taps + t * ROWS;
        for (int64_t c = 0; c < channels; c++, from += f->channel_step, to += taps * ROWS)
          for (int r = 0; r < ROWS; r++) to[r] = r < rows ? LOAD(from[r * f->row_step]) : 0;
      }
      pass += tiles * ROWS * channels * taps;
    }
  }
  return 0;
}

int pack(char *const *data, const int64_t *params, Crew *crew) {
  const Filters *f = (const Filters *)params;
  return crew->share(crew, pack_tile, data, params, f->groups * ((f->rows + ROWS - 1) / ROWS));
}

typedef struct {
  Ending ending;
  Filters filters;
  int64_t columns, positions, image_step, channel_step;
  int64_t lowest, highest; /* the offsets between which all of x lies */
  int64_t has_bias, bias_step;
  int64_t span, height, task_groups; /* what one task makes */
  int64_t pass_groups;               /* small groups are packed several at a time */
  int64_t pitch, scratch_bytes, sums_at, segments_at, pieces_at;
} Convolution;

/* Columns that lie in one vector, and along one line of the output. */
typedef struct {
  int64_t at[AXES]; /* the first one's position */
  int64_t from;     /* in x, where the window of the vector's lane 0 would start */
  int32_t column, count;
} Segment;

/* Lanes of a vector of patches, which one strided load from a channel of x fills. */
typedef struct {
  int64_t from;
  int32_t to;
  uint16_t lanes, is_first;
} Piece;

static int64_t find_segments(const Convolution *p, int64_t first, int64_t width, Segment *segments) {
  const Axis *axes = p->filters.axes, *last = axes + AXES - 1;
  Segment *s = segments;
  for (int64_t column = 0; column < width; column += s++->count) {
    int64_t rest = first + column;
    s->from = -(column % LANES) * last->stride * last->step;
    for (int a = AXES; a--; rest /= axes[a].count) {
      s->at[a] = rest % axes[a].count;
      s->from += (s->at[a] * axes[a].stride - axes[a].before) * axes[a].step;
    }
    s->from += rest * p->image_step;
    s->column = column;
    s->count = least(least(LANES - column % LANES, width - column), last->count - s->at[AXES - 1]);
  }
  return s - segments;
}

/* How many windows have a place that is before `bound`, given that of the first window. */
INLINE int64_t windows_before(const Axis *axis, int64_t place, int64_t bound) {
  return place < bound ? (bound - place + axis->stride - 1) / axis->stride : 0;
}

/* The pieces are the same for every channel. Padding is the lanes that no piece fills. */
static int64_t find_pieces(const Convolution *p, const Segment *segments, int64_t count, int64_t tap,
                           int64_t taps, int64_t panel_size, Piece *pieces) {
  Piece *next = pieces;
  for (int64_t t = 0; t < taps; t++) {
    int64_t shift = 0, start[AXES], stop[AXES], rest = tap + t;
    for (int a = AXES; a--; rest /= p->filters.axes[a].size) {
      const Axis *axis = p->filters.axes + a;
      const int64_t place = rest % axis->size * axis->dilation;
      shift += place * axis->step;
      start[a] = windows_before(axis, place, axis->before);
      stop[a] = windows_before(axis, place, axis->before + axis->length);
    }
    for (const Segment *s = segments; s < segments + count; s++) {
      const int64_t lane = s->column % LANES, from = s->from + shift;
      const int64_t low = most(start[2] - s->at[2], 0), high = least(stop[2] - s->at[2], s->count);
      const int is_inside = s->at[0] >= start[0] && s->at[0] < stop[0] && s->at[1] >= start[1] && s->at[1] < stop[1];
      const int lanes = is_inside && low < high ? ((1 << high) - (1 << low)) << lane : 0;
      const int32_t to = s->column / PANEL * panel_size + t * PANEL + s->column % PANEL - lane;
      if (!lane || (lanes && next[-1].lanes && next[-1].from != from)) {
        *next++ = (Piece){from, to, lanes, !lane};
      } else if (lanes) {
        next[-1].from = from, next[-1].lanes |= lanes;
      }
    }
  }
  return next - pieces;
}

/* Every element from `from` on, or every other one. */
INLINE vector load_lanes(const stored *from, const int step) {
  Lanes loaded[2];
  for (int half = 0; half < step; half++) {
    if (sizeof(stored) == sizeof(real)) {
      loaded[half].vector = ((const vector *)from)[half];
    } else {
#pragma omp simd
      for (int j = 0; j < LANES; j++) loaded[half].lanes[j] = LOAD(from[half * LANES + j]);
    }
  }
  return step == 1 ? loaded[0].vector : SHUFFLED(loaded[0].vector, loaded[1].vector, TIMES, 2);
}

static void __attribute__((noinline)) copy_lanes(real *to, const stored *x, int64_t from, int64_t step, Piece piece) {
  if (piece.is_first) *(vector *)to = (vector){0};
  for (int lanes = piece.lanes; lanes; lanes &= lanes - 1) {
    const int j = __builtin_ctz(lanes);
    to[j] = LOAD(x[from + j * step]);
  }
}

/* `step` is from lane to lane in x. With a constant 1 or 2 it loads whole vectors, wherever they
   lie within x, and masks them. */
INLINE void pack_pieces(const Convolution *p, const stored *x, int64_t channel, int64_t channels, int64_t taps,
                        const Piece *pieces, int64_t count, real *panels, const int64_t step, const int by_vectors) {
  const int64_t channel_step = p->channel_step, lowest = p->lowest, highest = p->highest - step * LANES + 1;
  for (int64_t index = 0; index < count; index++) {
    const Piece piece = pieces[index];
    const mask kept = ((bits)piece.lanes & 1 << LANE_NUMBERS) != 0;
    int64_t from = piece.from + channel * channel_step;
    real *to = panels + piece.to;
    for (int64_t c = 0; c < channels; c++, from += channel_step, to += taps * PANEL) {
      if (__builtin_expect(by_vectors && from >= lowest && from <= highest, 1)) {
        const mask loaded = (mask)load_lanes(x + from, step) & kept;
        *(vector *)to = (vector)(piece.is_first ? loaded : loaded | (mask)*(vector *)to);
      } else {
        copy_lanes(to, x, from, step, piece);
      }
    }
  }
}

static void pack_patches(const Convolution *p, const stored *x, int64_t channel, int64_t channels, int64_t taps,
                         const Piece *pieces, int64_t count, real *panels) {
  const Axis *last = p->filters.axes + AXES - 1;
  const int64_t step = last->stride * last->step;
  switch (step) {
    case 1: pack_pieces(p, x, channel, channels, taps, pieces, count, panels, 1, 1); break;
    case 2: pack_pieces(p, x, channel, channels, taps, pieces, count, panels, 2, 1); break;
    default: pack_pieces(p, x, channel, channels, taps, pieces, count, panels, step, 0);
  }
}

typedef struct {
  const real *filters, *panel;
  int64_t depth;
  real *sums;
  int64_t pitch;
  const real *bias; /* in the first pass, which does not read `sums` */
} Tile;

INLINE void multiply_tile(const Tile *t, const int rows, const int vectors) {
  vector sums[ROWS][VECTORS] = {0};
#pragma GCC unroll 2
  for (int64_t i = 0; i < t->depth; i++) {
    __builtin_prefetch(t->filters + (i + 128) * ROWS);
    add_products(sums, t->filters + i * ROWS, 1, (const vector *)(t->panel + i * PANEL), rows, vectors);
  }
  const real *bias = t->bias;
  real *to = t->sums;
  const int64_t pitch = t->pitch;
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++, to += pitch)
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) ((vector *)to)[v] = bias ? sums[r][v] + bias[r] : sums[r][v] + ((vector *)to)[v];
}

INLINE void multiply_vectors(const Tile *t, const int rows, int64_t width) {
  if (width <= LANES) multiply_tile(t, rows, 1);
  else if (VECTORS > 2 && width <= 2 * LANES) multiply_tile(t, rows, 2);
  else if (VECTORS > 3 && width <= 3 * LANES) multiply_tile(t, rows, 3);
  else multiply_tile(t, rows, VECTORS);
}

/* A count of rows that has no code of its own takes in some of the padding. */
static void __attribute__((noinline)) multiply_rows(const Tile *t, int64_t rows, int64_t width) {
  if (rows > 4) multiply_vectors(t, ROWS, width);
  else if (rows > 1) multiply_vectors(t, 4, width);
  else multiply_vectors(t, 1, width);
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

static int multiply_group(char *const *data, const Convolution *p, const Block *b, const Pass *pass,
                          int64_t group, const real *panels, real *sums) {
  const Filters *f = &p->filters;
  const int64_t padded_rows = (f->rows + ROWS - 1) / ROWS * ROWS;
  const real *filters = (const real *)data[p->ending.scratch + 1] + (group * f->channels * f->taps + pass->done) * padded_rows;
  int fault = 0;
  for (int64_t top = b->top; top < b->bottom; top += ROWS) {
    const int64_t rows = least(ROWS, b->bottom - top), row = group * f->rows + top;
    real bias[ROWS] = {0};
    for (int r = 0; r < rows && p->has_bias && !pass->done; r++) bias[r] = LOAD(((const stored *)data[2])[(row + r) * p->bias_step]);
    Tile tile = {filters + top * pass->depth, panels, pass->depth, sums, p->pitch, pass->done ? 0 : bias};
    for (int64_t column = 0; column < b->width; column += PANEL, tile.panel += pass->panel_size, tile.sums += PANEL)
      multiply_rows(&tile, rows, b->width - column);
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
  const int64_t segment_count = find_segments(p, b->first, b->width, segments);
  int64_t piece_count = 0;
  int fault = 0;
  for (; group < end; group += p->pass_groups) {
    const int64_t groups = least(p->pass_groups, end - group);
    Pass pass = {.panel_size = p->pass_groups * f->pass_channels * f->pass_taps * PANEL};
    for (int64_t tap = 0, number = 0; tap < f->taps; tap += f->pass_taps) {
      const int64_t taps = least(f->pass_taps, f->taps - tap);
      if (!piece_count || taps < f->taps) piece_count = find_pieces(p, segments, segment_count, tap, taps, pass.panel_size, pieces);
      for (int64_t channel = 0; channel < f->channels; channel += f->pass_channels, pass.done += pass.depth) {
        const int64_t channels = least(f->pass_channels, f->channels - channel);
        pass.depth = channels * taps;
        pass.is_last = pass.done + pass.depth == f->channels * f->taps;
        carry(sums, p->height * p->pitch, number++, pass.is_last);
        pack_patches(p, (const stored *)data[0], group * f->channels + channel, groups * channels, taps, pieces, piece_count, panels);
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

int convolve(char *const *data, const int64_t *params, Crew *crew) {
  const Convolution *p = (const Convolution *)params;
  const int64_t groups = (p->filters.groups + p->task_groups - 1) / p->task_groups;
  return crew->share(crew, convolve_task, data, params, tasks_across(p) * tasks_down(p) * groups);
}
