/* What a group of threads does with a row. The renderer gives WIDTH and GROUP. */

template <class T, bool shared> struct WordOf { typedef T type; };
template <class T> struct WordOf<T, true> { typedef uint32_t type; };

/* Neighbours in a row, which one instruction moves if they are aligned and side by side. Narrow ones
   share a word until they are used, since taking it apart would wait for its load before the next. */
template <class T> struct alignas(WIDTH * sizeof(T)) Pack {
  typedef typename WordOf<T, sizeof(T) < 4 && WIDTH * sizeof(T) >= 4>::type Word;
  enum { SHARING = sizeof(Word) / sizeof(T), BITS = 8 * sizeof(T) };
  Word words[WIDTH / SHARING];

  __device__ T get(int e) const {
    if constexpr (SHARING == 1) return words[e];
    else return words[e / SHARING] >> e % SHARING * BITS;
  }

  /* In order, from the first. */
  __device__ void set(int e, T value) {
    if constexpr (SHARING == 1) words[e] = value;
    else words[e / SHARING] = (e % SHARING ? words[e / SHARING] : 0) | (value & ((1u << BITS) - 1)) << e % SHARING * BITS;
  }
};

template <class T> INLINE Pack<T> load(const T *from) { return *(const Pack<T> *)from; }
template <class T> INLINE void store(Pack<T> pack, T *to) { *(Pack<T> *)to = pack; }

template <class T> INLINE Pack<T> load(const T *from, int64_t step) {
  Pack<T> pack;
  UNROLLED (int e = 0; e < WIDTH; e++) pack.set(e, from[e * step]);
  return pack;
}

template <class T> INLINE void store(Pack<T> pack, T *to, int64_t step) {
  UNROLLED (int e = 0; e < WIDTH; e++) to[e * step] = pack.get(e);
}

struct Sum { template <class T> INLINE T of(T a, T b) { return a + b; } };
struct Product { template <class T> INLINE T of(T a, T b) { return a * b; } };

/* NaN wins an extreme. */
struct Max {
  template <class T> INLINE bool beats(T a, T b) { return (a > b) | ((a != a) & (b == b)); }
  template <class T> INLINE T of(T a, T b) { return (a > b) | (a != a) ? a : b; }
};
struct Min {
  template <class T> INLINE bool beats(T a, T b) { return (a < b) | ((a != a) & (b == b)); }
  template <class T> INLINE T of(T a, T b) { return (a < b) | (a != a) ? a : b; }
};

/* An element and its place in the row. Of equal ones, the first wins. */
template <class T> struct Placed { T value; int64_t place; };
template <class Extreme> struct First {
  template <class T> INLINE T of(T a, T b) {
    return Extreme::beats(a.value, b.value) | (!Extreme::beats(b.value, a.value) & (a.place < b.place)) ? a : b;
  }
};

template <class T> INLINE T of_other_lane(T value, int other) { return (T)__shfl_xor_sync(0xffffffff, +value, other); }
template <class T> INLINE Placed<T> of_other_lane(Placed<T> x, int other) { return {of_other_lane(x.value, other), of_other_lane(x.place, other)}; }

#if __CUDA_ARCH__ >= 800
template <> __device__ __forceinline__ float Max::of(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
template <> __device__ __forceinline__ float Min::of(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif

template <class Fold, int COUNT = WIDTH, class T> INLINE T by_halves(const T *terms) {
  if constexpr (COUNT == 1) return *terms;
  else return Fold::of(by_halves<Fold, COUNT / 2>(terms), by_halves<Fold, COUNT / 2>(terms + COUNT / 2));
}

/* Gives each thread the fold of its group's values. A group is part of a warp, or a whole block. */
template <class Fold, class T> INLINE T across_group(T value) {
  UNROLLED (int other = (GROUP < 32 ? GROUP : 32) / 2; other; other /= 2)
    value = Fold::of(value, of_other_lane(value, other));
  if constexpr (GROUP > 32) {
    __shared__ T of_warp[(GROUP + 31) / 32];
    __syncthreads(); /* the last fold has been read */
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    UNROLLED (int warp = 1; warp < GROUP / 32; warp++) value = Fold::of(value, of_warp[warp]);
  }
  return value;
}

/* Gives each thread the fold of `carried` and of the values of the lanes before its own, and then
   takes all of the group's into `carried`. */
template <class Fold, class T> INLINE T before_lane(T value, T before, T *carried) {
  UNROLLED (int other = 1; other < (GROUP < 32 ? GROUP : 32); other *= 2) {
    const T theirs = of_other_lane(value, other);
    if (threadIdx.x & other) before = Fold::of(theirs, before);
    value = Fold::of(value, theirs);
  }
  if constexpr (GROUP > 32) {
    __shared__ T of_warp[(GROUP + 31) / 32];
    __syncthreads(); /* the last scan has been read */
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    UNROLLED (int warp = 0; warp < GROUP / 32; warp++) {
      if (warp == threadIdx.x / 32) before = Fold::of(*carried, before);
      *carried = Fold::of(*carried, of_warp[warp]);
    }
  } else {
    before = Fold::of(*carried, before);
    *carried = Fold::of(*carried, value);
  }
  return before;
}
