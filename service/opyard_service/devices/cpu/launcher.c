/* Runs a plan's consecutive native steps in one call, with no return to Python between them.

   The calling thread works on each step itself, and helpers join it if they are awake in time. So
   no step waits for a helper to wake, or to get a core back from Python, unless it holds a task.
   The last steps can be left behind for a helper to lead, while the calling thread replies.
   A long run pauses between steps, so that Python can look whether anyone still wants it. */
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LINE __attribute__((aligned(64)))

/* How long a helper looks for work before it sleeps: long enough for a client's next call. */
static const double LINGER_SECONDS = 1e-3;
enum { OPEN = 1 << 30, LOOKS_PER_YIELD = 16, NOBODY = -1, NOT_NEEDED = -2 };

/* `table` starts with the position of each step in it. A step is the count of its pointers, a slot
   and a byte offset for each, and then its call: a kernel, its meter, its threads and its parameters. */
typedef struct { double runs, seconds, failures; } Meter;
typedef struct {
  const int64_t *table;
  char *const *slots;
  int64_t next, count;
} Steps;

/* Each thread starts on a share of its own, and so finds the same data in its cache as last time. */
typedef struct { _Atomic int64_t next LINE; int64_t end; } Share;

typedef struct {
  Task *task;
  char *const *data;
  const int64_t *params;
  int threads;
} Work;

/* A cache line takes up to 100 ns from core to core, which is much of a short step. So the work lies
   in the line that helpers watch, and they ask for the others all at once. */
typedef struct {
  Scheduler scheduler;
  int size, threads; /* with the caller's: the most, and for the current step */
  int is_hired;
  double slice; /* the seconds after which a run pauses */
  _Atomic int arrived;
  _Atomic int inside LINE, fault; /* how many helpers are in the job, and OPEN while more may join */
  _Atomic int job LINE, sleepers, leader;
  Work work;
  Steps behind LINE;
  int64_t status;
  Share shares[];
} ThreadPool;

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

/* Whoever else wants this core gets it. */
static void idle(unsigned looks) {
  if (looks % LOOKS_PER_YIELD == 0) sched_yield();
#if defined __x86_64__
  __builtin_ia32_pause();
#elif defined __aarch64__
  __asm__ volatile("yield");
#endif
}

static void work(ThreadPool *t, int thread) {
  const Work w = t->work;
  __builtin_prefetch(w.data);
  for (int turn = 0; turn < w.threads && (!turn || t->inside & OPEN); turn++) {
    Share *share = &t->shares[(thread + turn) % w.threads];
    for (int64_t task; share->next < share->end && (task = share->next++) < share->end;) {
      const int fault = w.task(w.data, w.params, task, thread);
      for (int worst = 0; fault > worst && !atomic_compare_exchange_weak(&t->fault, &worst, fault);) {}
    }
  }
}

static int next_job(ThreadPool *t, int last) {
  const double start = now();
  for (unsigned looks = 1; t->job == last; looks++) {
    idle(looks);
    if (looks % LOOKS_PER_YIELD || now() - start < LINGER_SECONDS) continue;
    t->sleepers++;
    syscall(SYS_futex, &t->job, FUTEX_WAIT_PRIVATE, last, NULL, NULL, 0);
    t->sleepers--;
  }
  return t->job;
}

static void join(ThreadPool *t, int thread) {
  if (thread < t->size) __builtin_prefetch(&t->shares[thread], 1);
  int inside = OPEN;
  while (inside & OPEN && !atomic_compare_exchange_weak(&t->inside, &inside, inside + 1)) {}
  if (!(inside & OPEN)) return;
  if (thread < t->work.threads) work(t, thread);
  t->inside--;
}

static void announce(ThreadPool *t);
static int64_t run(ThreadPool *t, Steps *steps, int64_t end, double *seconds);

/* Runs the steps that were left behind, if there are any and no other thread has taken them. */
static void lead(ThreadPool *t, int thread) {
  int nobody = NOBODY;
  if (t->leader != NOBODY || !atomic_compare_exchange_strong(&t->leader, &nobody, thread)) return;
  t->status = run(t, &t->behind, t->behind.count, NULL);
  t->leader = NOT_NEEDED;
  announce(t);
}

static void *help(void *thread_pool) {
  ThreadPool *t = thread_pool;
  const int thread = ++t->arrived;
  for (int job = 0;;) {
    job = next_job(t, job);
    lead(t, thread);
    join(t, thread);
  }
  return NULL;
}

/* Helpers start when they are first wanted. If the system refuses one, the others do its share. */
static void hire(ThreadPool *t) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  t->is_hired = 1;
  pthread_t helper;
  for (int i = 1; i < most(t->size, 2); i++)
    if (!pthread_create(&helper, NULL, help, t)) pthread_detach(helper);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void announce(ThreadPool *t) {
  if (!t->is_hired) hire(t);
  t->job++;
  if (t->sleepers) syscall(SYS_futex, &t->job, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

static int share(Scheduler *scheduler, Task *task, char *const *data, const int64_t *params, int64_t count) {
  ThreadPool *t = (ThreadPool *)scheduler;
  if (t->threads == 1 || count == 1) {
    int fault = 0;
    for (int64_t each = 0; each < count; each++) fault = most(fault, task(data, params, each, 0));
    return fault;
  }
  for (int i = 0; i < t->threads; i++) {
    atomic_store_explicit(&t->shares[i].next, count * i / t->threads, memory_order_relaxed);
    t->shares[i].end = count * (i + 1) / t->threads;
  }
  t->work = (Work){task, data, params, t->threads};
  atomic_store_explicit(&t->fault, 0, memory_order_relaxed);
  atomic_store_explicit(&t->inside, OPEN, memory_order_release);
  announce(t);
  work(t, 0);
  t->inside -= OPEN;
  for (unsigned looks = 1; t->inside; looks++) idle(looks);
  return t->fault;
}

/* It lasts as long as the process, and serves one `launch` at a time. */
ThreadPool *new_thread_pool(int size, int64_t nanoseconds) {
  ThreadPool *t = aligned_alloc(_Alignof(ThreadPool), sizeof(ThreadPool) + size * sizeof(Share));
  if (t) *t = (ThreadPool){.scheduler = {share}, .size = size, .slice = nanoseconds * 1e-9, .leader = NOT_NEEDED};
  return t;
}

typedef int Kernel(char *const *data, const int64_t *params, Scheduler *scheduler);

static int metered(ThreadPool *t, const int64_t *call, char *const *data, double start, double *seconds) {
  t->threads = least(call[2], t->size);
  const int fault = ((Kernel *)call[0])(data, call + 3, &t->scheduler);
  *seconds = now() - start;
  Meter *meter = (Meter *)call[1];
  meter->runs++, meter->seconds += *seconds, meter->failures += fault != 0;
  return fault;
}

/* These two are for routines, which call their kernels one by one. */
double read_clock(void) { return now(); }

int call_kernel(ThreadPool *t, const int64_t *call, char *const *data, double *seconds) {
  return metered(t, call, data, now(), seconds);
}

static int64_t run(ThreadPool *t, Steps *steps, int64_t end, double *seconds) {
  for (double start = now(), pause = start + t->slice, took; steps->next < end; start += took) {
    const int64_t index = steps->next++;
    if (start > pause) return steps->next << 32;
    const int64_t *step = steps->table + steps->table[index], pointers = step[0], *places = step + 1;
    char *data[pointers + 1];
    for (int64_t i = 0; i < pointers; i++) data[i] = steps->slots[places[2 * i]] + places[2 * i + 1];
    const int fault = metered(t, places + 2 * pointers, data, start, &took);
    if (seconds) seconds[index] += took;
    if (fault) return steps->next << 32 | fault;
  }
  return 0;
}

/* Runs from step `first` until only the last `behind` are left. If there are such, `finish` must
   follow. The result is 0, or 1 more than the failed step's index in the upper half, and its fault in
   the lower. With no fault it is a pause before that step, and then no `finish` follows. */
int64_t launch(ThreadPool *t, const int64_t *table, int64_t first, int64_t count, int64_t behind, char *const *slots, double *seconds) {
  Steps steps = {table, slots, first, count};
  const int64_t status = run(t, &steps, count - behind, seconds);
  if (status || !behind) return status;
  t->behind = steps;
  t->leader = NOBODY;
  announce(t);
  return 0;
}

/* The helper that leads is thread 0 meanwhile, so the caller works under that helper's number. */
int64_t finish(ThreadPool *t) {
  lead(t, 0);
  for (int job = t->job, leader; (leader = t->leader) != NOT_NEEDED; job = next_job(t, job)) join(t, leader);
  return t->status;
}
