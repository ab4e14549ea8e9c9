/* Packs the windows of a convolution into panels. A column is one window, in any image. */

enum { AXES = 3, CHANNELS = 8 };

/* Where a word holds several factors, x has been interleaved, and a channel here is one of words. */
#if GROUP > 1
typedef real source;
#define LOAD_SOURCE(x) (x)
#else
typedef stored source;
#define LOAD_SOURCE LOAD
#endif

typedef struct { int64_t length, size, stride, dilation, before, count, step; } Axis;

typedef struct {
  Axis axes[AXES];
  int64_t image_step, channel_step;
  int64_t lowest, highest; /* the offsets between which all of x lies */
} Windows;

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

static int64_t find_segments(const Windows *w, int64_t first, int64_t width, Segment *segments) {
  const Axis *axes = w->axes, *last = axes + AXES - 1;
  Segment *s = segments;
  for (int64_t column = 0; column < width; column += s++->count) {
    int64_t rest = first + column;
    s->from = -(column % LANES) * last->stride * last->step;
    for (int a = AXES; a--; rest /= axes[a].count) {
      s->at[a] = rest % axes[a].count;
      s->from += (s->at[a] * axes[a].stride - axes[a].before) * axes[a].step;
    }
    s->from += rest * w->image_step;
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
static int64_t find_pieces(const Windows *w, const Segment *segments, int64_t count, int64_t tap,
                           int64_t taps, int64_t panel_size, Piece *pieces) {
  Piece *next = pieces;
  for (int64_t t = 0; t < taps; t++) {
    int64_t shift = 0, start[AXES], stop[AXES], rest = tap + t;
    for (int a = AXES; a--; rest /= w->axes[a].size) {
      const Axis *axis = w->axes + a;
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
INLINE vector load_lanes(const source *from, const int step) {
  Lanes loaded[2];
  for (int half = 0; half < step; half++) {
    if (sizeof(source) == sizeof(real)) {
      loaded[half].vector = ((const vector *)from)[half];
    } else {
#pragma omp simd
      for (int j = 0; j < LANES; j++) loaded[half].lanes[j] = LOAD_SOURCE(from[half * LANES + j]);
    }
  }
  return step == 1 ? loaded[0].vector : SHUFFLED(loaded[0].vector, loaded[1].vector, TIMES, 2);
}

static void __attribute__((noinline)) copy_lanes(real *to, const source *x, bits padding, int64_t from, int64_t step, Piece piece) {
  if (piece.is_first) *(vector *)to = (vector)(padding + (mask){0});
  for (int lanes = piece.lanes; lanes; lanes &= lanes - 1) {
    const int j = __builtin_ctz(lanes);
    to[j] = LOAD_SOURCE(x[from + j * step]);
  }
}

/* `step` is from lane to lane in x. With a constant 1 or 2 it loads whole vectors, wherever they
   lie within x, and masks them. */
INLINE void pack_pieces(const Windows *w, const source *x, bits padding, int64_t channel, int64_t channels, int64_t taps,
                        const Piece *pieces, int64_t count, real *panels, const int64_t step, const int by_vectors) {
  const int64_t channel_step = w->channel_step, lowest = w->lowest, highest = w->highest - step * LANES + 1;
  for (int64_t index = 0; index < count; index++) {
    const Piece piece = pieces[index];
    const mask kept = ((bits)piece.lanes & 1 << LANE_NUMBERS) != 0;
    int64_t from = piece.from + channel * channel_step;
    real *to = panels + piece.to;
    const int64_t last = from + (channels - 1) * channel_step;
    if (__builtin_expect(!by_vectors || least(from, last) < lowest || most(from, last) > highest, 0)) {
      for (int64_t c = 0; c < channels; c++) copy_lanes(to + c * taps * PANEL, x, padding, from + c * channel_step, step, piece);
    } else if (piece.is_first) {
      for (int64_t c = 0; c < channels; c++, from += channel_step, to += taps * PANEL) {
        __builtin_prefetch(x + from + CHANNELS * channel_step);
        *(vector *)to = (vector)((mask)load_lanes(x + from, step) & kept | padding & ~kept);
      }
    } else {
      for (int64_t c = 0; c < channels; c++, from += channel_step, to += taps * PANEL)
        *(vector *)to = (vector)((mask)load_lanes(x + from, step) & kept | (mask)*(vector *)to & (ARE_INTEGERS ? ~kept : ~(mask){0}));
    }
  }
}

/* `padding` is the word outside x, which is not zero for integers that have a zero point. */
static void pack_patches(const Windows *w, const source *x, bits padding, int64_t channel, int64_t channels, int64_t taps,
                         const Piece *pieces, int64_t count, real *panels) {
  const Axis *last = w->axes + AXES - 1;
  const int64_t step = last->stride * last->step;
  if (!ARE_INTEGERS) padding = 0;
  /* So few channels at a time that their lines stay in the cache, and the next ones are on their way. */
  for (int64_t done = 0; done < channels; done += CHANNELS, panels += CHANNELS * taps * PANEL) {
    const int64_t some = least(CHANNELS, channels - done);
    switch (step) {
      case 1: pack_pieces(w, x, padding, channel + done, some, taps, pieces, count, panels, 1, 1); break;
      case 2: pack_pieces(w, x, padding, channel + done, some, taps, pieces, count, panels, 2, 1); break;
      default: pack_pieces(w, x, padding, channel + done, some, taps, pieces, count, panels, step, 0);
    }
  }
}
