/* How a CPU kernel shares its work among threads. */

/* One part of the work. `thread` tells apart those that run at once. Gives 0, or a fault. */
typedef int Task(char *const *data, const int64_t *params, int64_t task, int thread);

typedef struct Scheduler Scheduler;
struct Scheduler {
  /* Runs tasks 0 to `count` - 1, in any order and on any threads. Gives the highest fault. */
  int (*share)(Scheduler *scheduler, Task *task, char *const *data, const int64_t *params, int64_t count);
};
