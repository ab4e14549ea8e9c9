/* A thread makes one element of the result, so no two write to one place. A `place` is unsigned, and
   one before an axis wraps around to far beyond it. */

enum { AXES = 3 };

struct Axis { int64_t length, size, stride, dilation, before, count; };
struct Arguments { const stored *x; stored *out; char *scratch; int *status; int64_t size; Axis axes[AXES]; };

/* Takes the last digit off `index`. */
INLINE place digit(place &index, place base) {
  const place last = index % base;
  index /= base;
  return last;
}

INLINE stored unfolded(const Arguments &a, place index) {
  place at[AXES];
  UNROLLED (int i = AXES - 1; i >= 0; i--) at[i] = digit(index, a.axes[i].count) * a.axes[i].stride - a.axes[i].before;
  UNROLLED (int i = AXES - 1; i >= 0; i--) at[i] += digit(index, a.axes[i].size) * a.axes[i].dilation;
  UNROLLED (int i = 0; i < AXES; i++) {
    if (at[i] >= (place)a.axes[i].length) return 0;
    index = index * a.axes[i].length + at[i];
  }
  return a.x[index];
}

/* Whether some window has element `tap` at `at`, and which. */
INLINE bool reaches(const Axis &axis, place at, place tap, place &window) {
  const place lead = tap * axis.dilation;
  window = at - lead;
  return at >= lead && digit(window, axis.stride) == 0 && window < (place)axis.count;
}

INLINE stored folded(const Arguments &a, place index) {
  const Axis &d = a.axes[0], &h = a.axes[1], &w = a.axes[2];
  place at[AXES], window[AXES];
  UNROLLED (int i = AXES - 1; i >= 0; i--) at[i] = digit(index, a.axes[i].length) + a.axes[i].before;
  total sum = 0;
  for (place i = 0; i < (place)d.size; i++) {
    if (!reaches(d, at[0], i, window[0])) continue;
    for (place j = 0; j < (place)h.size; j++) {
      if (!reaches(h, at[1], j, window[1])) continue;
      for (place k = 0; k < (place)w.size; k++) {
        if (!reaches(w, at[2], k, window[2])) continue;
        const place row = ((index * d.size + i) * h.size + j) * w.size + k;
        sum += LOAD(a.x[((row * d.count + window[0]) * h.count + window[1]) * w.count + window[2]]);
      }
    }
  }
  return STORE(sum);
}

extern "C" __global__ void kernel(const Arguments a) {
  const int64_t index = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (index < a.size) a.out[index] = ELEMENT(a, index);
}
