/* Runs a loop nest on the CPU's threads. The renderer gives `run_task`. */

INLINE int run_task(char *const *data, const Geometry *g, int64_t task, char *scratch);

static int run_grain(char *const *data, const int64_t *params, int64_t grain, int thread) {
  const Geometry *g = (const Geometry *)params;
  char *scratch = data[SCRATCH] + thread * g->scratch_bytes;
  int fault = 0;
  for (int64_t task = grain * g->grain; task < least((grain + 1) * g->grain, g->tasks); task++)
    fault = most(fault, run_task(data, g, task, scratch));
  return fault;
}

int kernel(char *const *data, const int64_t *params, Crew *crew) {
  const Geometry *g = (const Geometry *)params;
  return crew->share(crew, run_grain, data, params, (g->tasks + g->grain - 1) / g->grain);
}
