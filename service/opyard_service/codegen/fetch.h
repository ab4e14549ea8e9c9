enum { LINE_BYTES = 64 };

/* Starts to bring a constant number of bytes into the cache. They need not exist. */
INLINE void fetch(const void *first, const int nbytes) {
#pragma GCC unroll 16
  for (int at = 0; at < nbytes; at += LINE_BYTES) __builtin_prefetch((const char *)first + at);
}
