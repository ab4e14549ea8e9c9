/* What a team of threads does with a row. The renderer gives WIDTH and TEAM. */

/* Neighbours in a row, which one instruction moves if they are aligned and side by side. */
template <class T> struct alignas(WIDTH * sizeof(T)) Pack { T at[WIDTH]; };

template <class T> INLINE Pack<T> load(const T *from) { return *(const Pack<T> *)from; }
template <class T> INLINE void store(Pack<T> pack, T *to) { *(Pack<T> *)to = pack; }

template <class T> INLINE Pack<T> load(const T *from, int64_t step) {
  Pack<T> pack;
  UNROLLED (int e = 0; e < WIDTH; e++) pack.at[e] = from[e * step];
  return pack;
}

template <class T> INLINE void store(Pack<T> pack, T *to, int64_t step) {
  UNROLLED (int e = 0; e < WIDTH; e++) to[e * step] = pack.at[e];
}

/* NaN wins an extreme. */
struct Sum { template <class T> INLINE T of(T a, T b) { return a + b; } };
struct Max { template <class T> INLINE T of(T a, T b) { return (a > b) | (a != a) ? a : b; } };
struct Min { template <class T> INLINE T of(T a, T b) { return (a < b) | (a != a) ? a : b; } };

/* Gives each thread the fold of its team's values. A team is part of a warp, or a whole block. */
template <class Fold, class T> INLINE T across_team(T value) {
  UNROLLED (int other = (TEAM < 32 ? TEAM : 32) / 2; other; other /= 2)
    value = Fold::of(value, (T)__shfl_xor_sync(0xffffffff, +value, other));
  if constexpr (TEAM > 32) {
    __shared__ T of_warp[(TEAM + 31) / 32];
    __syncthreads(); /* the last fold has been read */
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    UNROLLED (int warp = 1; warp < TEAM / 32; warp++) value = Fold::of(value, of_warp[warp]);
  }
  return value;
}
