/* What a routine needs: a function that runs a whole loop, or one plan of a recipe inside a loop. */

#define MAY_ALIAS __attribute__((may_alias))
#define UNLIKELY(x) __builtin_expect(!!(x), 0)
#define IN_HALVES(lanes) _Pragma("GCC unroll 4") for (int half = lanes / 2; half; half /= 2) for (int j = 0; j < half; j++)

/* How a routine ends. If it has STOPPED, Python holds the error. A plan has MISSED if the lengths
   that it measured fail its guards, and it has then changed none of its inputs. */
enum { DONE, STOPPED, MISSED };
/* What a routine may ask of Python. */
enum { LOOK, FAIL, REPLAN, ALLOCATE, RUN };
/* About how many operations, or nanoseconds of kernels, pass between two readings of the clock. */
enum { BUDGET = 20000, MOST_SYMBOLS = 64, LAST_LINES = 16 };

/* One run of an outermost loop. routines.py has the same fields. */
typedef struct {
  void *thread_pool;
  int64_t threads;
  int (*call)(void *thread_pool, const int64_t *call, char *const *data, double *seconds);
  double (*now)(void);
  int (*ask)(void *caller, int64_t request, const int64_t *words, int64_t step, int64_t detail);
  void *caller;
  double *profile; /* the seconds of each step, if they are wanted */
  double next_look, in_kernels;
  int64_t budget;
  char *stack, *top, *end; /* memory for the plans of recipes */
  int64_t measured, known[MOST_SYMBOLS]; /* the symbols' values, the outermost plan's first */
  intptr_t last_lines[LAST_LINES]; /* for `next_line`. Two that share one only guess wrong. */
} Run;

typedef int Routine(Run *run, const int64_t *words, char *const *slots);
typedef struct { int64_t count; struct { Routine *routine; const int64_t *words; } each[]; } Variants;

INLINE int must_stop(Run *run, int64_t *budget) {
  if (!UNLIKELY(*budget < 0)) return 0;
  *budget = BUDGET;
  return run->now() > run->next_look && run->ask(run->caller, LOOK, 0, 0, 0);
}

INLINE int call_kernel(Run *run, const int64_t *call, char *const *data, double *profile, int64_t step, int64_t *budget) {
  double seconds = 0;
  const int fault = run->call(run->thread_pool, call, data, &seconds);
  run->in_kernels += seconds;
  *budget -= seconds * 1e9;
  if (profile) profile[step] += seconds;
  return fault;
}

/* The words of a nest that is a function for `share` steps of its outermost loop. */
typedef struct { int64_t task, share, unit, extent, elements; } MAY_ALIAS Outlined;
enum { TASK_ELEMENTS = 16384, MOST_TASKS = 256 };

static inline int in_tasks(char *const *data, const int64_t *words, Scheduler *scheduler) {
  const Outlined *nest = (const Outlined *)words;
  return scheduler->share(scheduler, (Task *)nest->task, data, words, (nest->extent + nest->share - 1) / nest->share);
}

/* `call` is for `in_tasks`, and lacks only the share. Shares of columns are as wide as they can be,
   since memory is read fastest in long runs. */
INLINE int call_outlined(Run *run, int64_t *call, char *const *data, int64_t *budget) {
  Outlined *nest = (Outlined *)(call + 3);
  const int64_t tasks = least(nest->elements / TASK_ELEMENTS, MOST_TASKS);
  if (tasks < 4) {
    nest->share = nest->extent, *budget -= nest->elements;
    return ((Task *)nest->task)(data, call + 3, 0, 0);
  }
  nest->share = (nest->extent / (nest->unit > 1 ? run->threads : tasks) / nest->unit + 1) * nest->unit;
  return call_kernel(run, call, data, 0, 0, budget);
}

/* A loop mostly reads the rows of a large table at even steps. Gives the address of the one that is
   likely to follow `line`. `last` is that of the one before. */
INLINE intptr_t next_line(const void *line, intptr_t *last) {
  const intptr_t step = (intptr_t)line - *last;
  *last = (intptr_t)line;
  return *last + step;
}

/* It lasts until the routine ends. NULL means that the run has stopped. */
INLINE char *allocate(Run *run, int64_t nbytes) {
  if (UNLIKELY(run->end - run->top <= nbytes) && run->ask(run->caller, ALLOCATE, 0, 0, nbytes)) return 0;
  char *const start = run->top;
  run->top += (nbytes + LINE_BYTES - 1) & -LINE_BYTES;
  return start;
}

INLINE int run_in_python(Run *run, const int64_t *words, int64_t step, char *const *places) {
  return run->ask(run->caller, RUN, words, step, (int64_t)places);
}

/* Runs a recipe by the newest of its plans that suits. If none does, Python finds one. */
INLINE int run_recipe(Run *run, const int64_t *words, int64_t step, const Variants *variants, char *const *places) {
  char *const stack = run->stack, *const top = run->top;
  int status = MISSED;
  for (int64_t at = variants->count; status == MISSED && at >= 0; at--) {
    status = at ? variants->each[at - 1].routine(run, variants->each[at - 1].words, places)
                : run->ask(run->caller, REPLAN, words, step, (int64_t)places);
    run->top = run->stack == stack ? top : run->stack;
  }
  return status;
}

INLINE int64_t length_sum(int64_t a, int64_t b, int *overflow) {
  *overflow |= __builtin_add_overflow(a, b, &a);
  return a;
}

INLINE int64_t length_product(int64_t a, int64_t b, int *overflow) {
  *overflow |= __builtin_mul_overflow(a, b, &a);
  return a;
}

INLINE int64_t length_quotient(int64_t a, int64_t b, int *overflow) {
  if (b == 0 || (b == -1 && a == INT64_MIN)) return *overflow = 1;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
