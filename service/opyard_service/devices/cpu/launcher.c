/* Runs a plan's consecutive native steps in one call, with no return to Python between them. */
#include <omp.h>
#include <stdint.h>

typedef int Kernel(char *const *data, const int64_t *params, int threads);

/* A step in `table` is its kernel, its threads, the counts of its pointers and of its parameters,
   a slot and a byte offset for each pointer, and the parameters. The result is 0, or the failed
   step's index in the upper half and its fault in the lower. */
int64_t launch(const int64_t *table, int64_t steps, char *const *slots, double *seconds) {
  for (int64_t step = 0; step < steps; step++) {
    const int64_t pointers = table[2], *places = table + 4, *params = places + 2 * pointers;
    char *data[pointers];
    for (int64_t i = 0; i < pointers; i++) data[i] = slots[places[2 * i]] + places[2 * i + 1];
    const double start = seconds ? omp_get_wtime() : 0;
    const int fault = ((Kernel *)table[0])(data, params, table[1]);
    if (seconds) seconds[step] = omp_get_wtime() - start;
    if (fault) return step << 32 | fault;
    table = params + table[3];
  }
  return 0;
}
