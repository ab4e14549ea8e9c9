/* Runs a plan's consecutive native steps in one call, with no return to Python between them.

   Several callers may do so at once. Each works on its own steps, and the pool's helpers join them
   if they are awake in time. So no step waits for a helper to wake, or to get a core back from
   Python, unless it holds a task. Only as many helpers work as the callers leave cores for.
   The last steps can be left behind for a helper to lead, while the calling thread replies.
   A long run pauses between steps, so that Python can look whether anyone still wants it. */
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LINE __attribute__((aligned(64)))

/* How long a helper looks for work before it sleeps: long enough for a client's next call. */
static const double LINGER_SECONDS = 1e-3;
enum { OPEN = 1 << 30, LOOKS_PER_YIELD = 16 };
/* A tail's leader is one of these, or else a helper's number, from 1 up. */
enum { NOT_NEEDED = 0, NOBODY = -1, CALLER = -2 };

/* `table` starts with the position of each step in it. A step is the count of its words, the count
   of those that are lengths, the place of each such word, and then the words. These are the count of
   its pointers, a slot and a byte offset for each, and its call: a kernel, its meter, its threads and
   its parameters. A word that is a length holds an index into the call's lengths, which are slot 0. */
typedef struct { _Atomic double runs, seconds, failures; } Meter;
typedef struct {
  const int64_t *table;
  char *const *slots;
  int64_t next, end;
} Steps;

/* The steps that a caller has left behind. */
typedef struct {
  _Atomic int leader LINE, is_awaited;
  Steps steps;
  int64_t status;
} Tail;

/* Each thread starts on a share of its own, and so finds the same data in its cache as last time. */
typedef struct { _Atomic int64_t next LINE; int64_t end; } Share;

typedef struct {
  Task *task;
  char *const *data;
  const int64_t *params;
  const Tail *tail; /* if it is part of one */
  int threads;
} Work;

/* The tasks of one step. A cache line takes up to 100 ns from core to core, which is much of a short
   step. So the work lies in the line that helpers watch, and they ask for the others all at once. */
typedef struct {
  _Atomic int is_taken LINE;
  _Atomic int inside LINE, fault; /* how many helpers are in the job, and OPEN while more may join */
  _Atomic unsigned serial LINE;
  Work work;
  Share shares[];
} Job;

typedef struct {
  int size, capacity; /* the threads of one job, with its caller's; and the most callers at once */
  double slice;       /* the seconds after which a run pauses */
  char *jobs;
  _Atomic double rested; /* helpers that were idle at this time linger no more */
  _Atomic int is_hired, arrived;
  _Atomic int callers, used_jobs; /* no job past the used ones has ever been taken */
  _Atomic int awake, tickets;     /* a sleeping helper wakes by taking a ticket, which counts as awake */
  _Atomic int unled LINE;         /* how many tails have no leader */
  Tail tails[];
} ThreadPool;

/* What one step's kernel is given. */
typedef struct {
  Scheduler scheduler;
  ThreadPool *pool;
  const Tail *tail;
  int threads;
} Caller;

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

static void futex(_Atomic int *word, int operation, int value, const struct timespec *timeout) {
  syscall(SYS_futex, word, operation, value, timeout, NULL, 0);
}

static size_t job_bytes(int size) { return sizeof(Job) + size * sizeof(Share); }
static Job *job_at(const ThreadPool *t, int at) { return (Job *)(t->jobs + at * job_bytes(t->size)); }

/* How many helpers may be awake. Even a pool of one thread has one, to lead a lone caller's tail. */
static int spare(const ThreadPool *t) {
  const int callers = t->callers;
  return most(t->size - callers, callers == 1);
}

static int fair_share(const ThreadPool *t) {
  const int callers = t->callers;
  return (spare(t) + callers - 1) / callers;
}

/* It changes whenever a job other than `own` opens. */
static unsigned news(const ThreadPool *t, const Job *own) {
  unsigned sum = 0;
  for (int at = 0; at < t->used_jobs; at++)
    if (job_at(t, at) != own) sum += job_at(t, at)->serial;
  return sum;
}

/* Between tasks, a helper leaves its core to a new caller, or goes to one who has too few helpers. */
static int is_wanted_elsewhere(const ThreadPool *t, const Job *job, unsigned known) {
  if (t->callers == 1) return 0;
  return t->awake > spare(t) || ((job->inside & ~OPEN) > fair_share(t) && news(t, job) != known);
}

/* Gives 0 if the thread has left while there may be tasks. The caller, who is thread 0, never does. */
static int work(const ThreadPool *t, Job *job, int thread) {
  const Work w = job->work;
  __builtin_prefetch(w.data);
  const unsigned known = thread ? news(t, job) : 0;
  for (int turn = 0; turn < w.threads && (!turn || job->inside & OPEN); turn++) {
    Share *share = &job->shares[(thread + turn) % w.threads];
    for (int64_t task; share->next < share->end && (task = share->next++) < share->end;) {
      const int fault = w.task(w.data, w.params, task, thread);
      for (int worst = 0; fault > worst && !atomic_compare_exchange_weak(&job->fault, &worst, fault);) {}
      if (thread && is_wanted_elsewhere(t, job, known)) return 0;
    }
  }
  return 1;
}

/* Joins, unless `seats` helpers are inside. Gives whether this thread is done with the job. */
static int join(const ThreadPool *t, Job *job, int thread, int seats, const Tail *only) {
  if (thread < t->size) __builtin_prefetch(&job->shares[thread], 1);
  int inside = OPEN;
  while (!atomic_compare_exchange_weak(&job->inside, &inside, inside + 1)) {
    if (!(inside & OPEN)) return 1;
    if (inside - OPEN >= seats) return 0;
  }
  const int is_suited = thread < job->work.threads && (!only || job->work.tail == only);
  const int is_done = !is_suited || work(t, job, thread);
  job->inside--;
  return is_done;
}

/* Works on the jobs that have opened since `seen`, or `only` on those of one tail. Gives whether it
   got to the end of any. */
static int look_for_jobs(const ThreadPool *t, unsigned *seen, int thread, int seats, const Tail *only) {
  int found = 0;
  for (int at = 0; at < t->used_jobs && t->awake <= spare(t); at++) {
    const unsigned serial = job_at(t, at)->serial;
    if (serial != seen[at] && join(t, job_at(t, at), thread, seats, only)) seen[at] = serial, found = 1;
  }
  return found;
}

static int64_t run(ThreadPool *t, const Tail *tail, Steps steps, double *seconds);

/* Runs the tail, unless another thread has taken it. */
static int lead(ThreadPool *t, Tail *tail, int leader) {
  int nobody = NOBODY;
  if (tail->leader != NOBODY || !atomic_compare_exchange_strong(&tail->leader, &nobody, leader)) return 0;
  t->unled--;
  tail->status = run(t, tail, tail->steps, NULL);
  tail->leader = NOT_NEEDED;
  if (tail->is_awaited) futex(&tail->leader, FUTEX_WAKE_PRIVATE, 1, NULL);
  return 1;
}

static int look_for_tails(ThreadPool *t, int thread) {
  for (int at = 0; t->unled && at < t->capacity; at++)
    if (lead(t, &t->tails[at], thread)) return 1;
  return 0;
}

static void wake(ThreadPool *t);

/* The helper has already been taken from those that are awake. */
static void sleep_until_woken(ThreadPool *t, const unsigned *seen) {
  /* Whoever announced work just now may still have counted on this helper. */
  int has_missed = t->unled;
  for (int at = 0; at < t->used_jobs; at++) has_missed |= job_at(t, at)->serial != seen[at];
  if (has_missed) wake(t);
  for (int tickets; !(tickets = t->tickets) || !atomic_compare_exchange_weak(&t->tickets, &tickets, tickets - 1);)
    futex(&t->tickets, FUTEX_WAIT_PRIVATE, 0, NULL);
}

/* A helper takes no more than a fair share of the seats, until it has found nothing else to do. */
static void *help(void *thread_pool) {
  ThreadPool *t = thread_pool;
  const int thread = ++t->arrived;
  unsigned seen[t->capacity];
  for (int at = 0; at < t->capacity; at++) seen[at] = 0;
  sleep_until_woken(t, seen);
  double since = 0;
  for (unsigned looks = 1;; looks++) {
    const int has_lingered = since && looks % LOOKS_PER_YIELD == 0 && (since < t->rested || now() - since > LINGER_SECONDS);
    int awake = t->awake;
    const int is_surplus = awake > spare(t), seats = has_lingered ? t->size : fair_share(t);
    if (!is_surplus && (look_for_tails(t, thread) || look_for_jobs(t, seen, thread, seats, NULL))) {
      since = 0, looks = 0;
    } else if ((is_surplus || has_lingered) && atomic_compare_exchange_strong(&t->awake, &awake, awake - 1)) {
      sleep_until_woken(t, seen);
      since = 0;
    } else {
      since = since ? since : now();
      idle(looks);
    }
  }
  return NULL;
}

/* Helpers start when they are first wanted. If the system refuses one, the others do its share. */
static void hire(ThreadPool *t) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t helper;
  for (int i = 1; i < most(t->size, 2); i++)
    if (!pthread_create(&helper, NULL, help, t)) pthread_detach(helper);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* As many helpers as there are cores to spare. */
static void wake(ThreadPool *t) {
  for (int awake = t->awake, wanted; awake < (wanted = spare(t));) {
    if (!atomic_compare_exchange_weak(&t->awake, &awake, wanted)) continue;
    t->tickets += wanted - awake;
    if (!t->is_hired && !atomic_exchange(&t->is_hired, 1)) hire(t);
    futex(&t->tickets, FUTEX_WAKE_PRIVATE, wanted - awake, NULL);
    return;
  }
}

static Job *take_job(ThreadPool *t) {
  for (int at = 0; at < t->capacity; at++) {
    Job *job = job_at(t, at);
    if (job->is_taken || atomic_exchange(&job->is_taken, 1)) continue;
    for (int used = t->used_jobs; used <= at && !atomic_compare_exchange_weak(&t->used_jobs, &used, at + 1);) {}
    return job;
  }
  return NULL;
}

/* The tasks are the same however many threads take them, and so are the result's bits. */
static int share(Scheduler *scheduler, Task *task, char *const *data, const int64_t *params, int64_t count) {
  const Caller *caller = (const Caller *)scheduler;
  ThreadPool *t = caller->pool;
  const int threads = caller->threads;
  Job *job = threads == 1 || count == 1 ? NULL : take_job(t);
  if (!job) {
    int fault = 0;
    for (int64_t each = 0; each < count; each++) fault = most(fault, task(data, params, each, 0));
    return fault;
  }
  for (int i = 0; i < threads; i++) {
    atomic_store_explicit(&job->shares[i].next, count * i / threads, memory_order_relaxed);
    job->shares[i].end = count * (i + 1) / threads;
  }
  job->work = (Work){task, data, params, caller->tail, threads};
  atomic_store_explicit(&job->fault, 0, memory_order_relaxed);
  atomic_store_explicit(&job->inside, OPEN, memory_order_release);
  job->serial++;
  wake(t);
  work(t, job, 0);
  job->inside -= OPEN;
  for (unsigned looks = 1; job->inside; looks++) idle(looks);
  const int fault = job->fault;
  atomic_store_explicit(&job->is_taken, 0, memory_order_release);
  return fault;
}

/* It lasts as long as the process. Its memory starts as zeros, and most of it is never touched. */
ThreadPool *new_thread_pool(int size, int capacity, int64_t nanoseconds) {
  const size_t own = sizeof(ThreadPool) + capacity * sizeof(Tail);
  ThreadPool *t = mmap(NULL, own + capacity * job_bytes(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (t == MAP_FAILED) return NULL;
  *t = (ThreadPool){.size = size, .capacity = capacity, .slice = nanoseconds * 1e-9, .jobs = (char *)t + own, .callers = 1};
  return t;
}

/* How many calls run on the device, in native steps or not. A core that one frees joins the others. */
void set_callers(ThreadPool *t, int callers) {
  t->callers = most(callers, 1);
  int is_wanted = t->unled;
  for (int at = 0; at < t->used_jobs; at++) is_wanted |= job_at(t, at)->inside & OPEN;
  if (is_wanted) wake(t);
}

/* For threads of another process, which the system would crowd onto the cores that look idle. */
void rest(ThreadPool *t) { t->rested = now(); }

typedef int Kernel(char *const *data, const int64_t *params, Scheduler *scheduler);

static void add(_Atomic double *total, double more) {
  for (double old = *total; !atomic_compare_exchange_weak(total, &old, old + more);) {}
}

static int metered(ThreadPool *t, const Tail *tail, const int64_t *call, char *const *data, double start, double *seconds) {
  Caller caller = {{share}, t, tail, least(call[2], t->size)};
  const int fault = ((Kernel *)call[0])(data, call + 3, &caller.scheduler);
  *seconds = now() - start;
  Meter *meter = (Meter *)call[1];
  add(&meter->runs, 1), add(&meter->seconds, *seconds);
  if (fault) add(&meter->failures, 1);
  return fault;
}

/* These two are for routines, which call their kernels one by one. */
double read_clock(void) { return now(); }

int call_kernel(ThreadPool *t, const int64_t *call, char *const *data, double *seconds) {
  return metered(t, NULL, call, data, now(), seconds);
}

/* A step's words, with a call's lengths in them. */
static const int64_t *bound(const int64_t *step, const int64_t *lengths, int64_t *room) {
  const int64_t count = step[0], open = step[1], *places = step + 2, *words = places + open;
  if (!open) return words;
  __builtin_memcpy(room, words, count * sizeof *words);
  for (int64_t i = 0; i < open; i++) room[places[i]] = lengths[words[places[i]]];
  return room;
}

static int64_t run(ThreadPool *t, const Tail *tail, Steps steps, double *seconds) {
  for (double start = now(), pause = start + t->slice, took; steps.next < steps.end; start += took) {
    const int64_t index = steps.next++;
    if (start > pause) return steps.next << 32;
    const int64_t *step = steps.table + steps.table[index];
    int64_t room[step[1] ? step[0] : 1];
    const int64_t *words = bound(step, (const int64_t *)steps.slots[0], room), pointers = words[0], *places = words + 1;
    char *data[pointers + 1];
    for (int64_t i = 0; i < pointers; i++) data[i] = steps.slots[places[2 * i]] + places[2 * i + 1];
    const int fault = metered(t, tail, places + 2 * pointers, data, start, &took);
    if (seconds) seconds[index] += took;
    if (fault) return steps.next << 32 | fault;
  }
  return 0;
}

/* Runs the steps from `first` to before `end`. The result is 0, or 1 more than the failed step's index
   in the upper half, and its fault in the lower. With no fault it is a pause before that step. */
int64_t launch(ThreadPool *t, const int64_t *table, int64_t first, int64_t end, char *const *slots, double *seconds) {
  return run(t, NULL, (Steps){table, slots, first, end}, seconds);
}

/* Has a helper launch these steps, as the tail `number`, which is in no other use until `finish`. */
void leave_behind(ThreadPool *t, int number, const int64_t *table, int64_t first, int64_t end, char *const *slots) {
  Tail *tail = &t->tails[number];
  tail->steps = (Steps){table, slots, first, end};
  t->unled++;
  tail->leader = NOBODY;
  wake(t);
}

/* Gives what `launch` would. A helper that leads is thread 0 meanwhile, so this thread works under
   that helper's number. With nothing to do, it sleeps, and looks for the tail's jobs now and then. */
int64_t finish(ThreadPool *t, int number) {
  Tail *tail = &t->tails[number];
  lead(t, tail, CALLER);
  unsigned seen[t->capacity];
  for (int at = 0; at < t->capacity; at++) seen[at] = 0;
  double since = now();
  for (int looks = 1, leader; (leader = tail->leader) != NOT_NEEDED; looks++) {
    if (look_for_jobs(t, seen, leader, t->size, tail)) {
      since = now();
    } else if (looks % LOOKS_PER_YIELD || (t->awake <= spare(t) && now() - since < LINGER_SECONDS)) {
      idle(looks);
    } else {
      tail->is_awaited = 1;
      futex(&tail->leader, FUTEX_WAIT_PRIVATE, leader, &(struct timespec){0, LINGER_SECONDS * 1e9});
      tail->is_awaited = 0;
    }
  }
  return tail->status;
}
