/* Makes a kernel's threads interleave at their stores, so that a race shows on every run, however
   many cores are free. The kernel is compiled with -fsanitize=thread, which puts a call before each
   access, and these functions stand in for the sanitizer's own.

   At its first stores from each place in the code, a thread waits until all the others sleep: at
   such a store, on a lock or a barrier, or at their end. By then it has read what it will store, so
   of two threads that add to one variable, one undoes the other's work. */
#include <dirent.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { PLACES = 4096, WAITS_PER_PLACE = 2, SECONDS = 2 /* in all, since a spin lock never sleeps */ };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t next_turn = PTHREAD_COND_INITIALIZER;
static int64_t tickets, turn;
static time_t deadline;
static _Thread_local unsigned char waits[PLACES];

static int running_threads(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = 0;
  for (struct dirent *task; tasks && (task = readdir(tasks));) {
    char path[300], line[128] = {0};
    snprintf(path, sizeof path, "/proc/self/task/%s/stat", task->d_name);
    FILE *file = task->d_name[0] == '.' ? NULL : fopen(path, "r");
    if (!file) continue;
    const char *name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    count += name_end && name_end[2] != 'S';
    fclose(file);
  }
  if (tasks) closedir(tasks);
  return count;
}

static void let_the_others_run(void) {
  pthread_mutex_lock(&lock);
  for (const int64_t ticket = tickets++; turn != ticket;) pthread_cond_wait(&next_turn, &lock);
  if (!deadline) deadline = time(NULL) + SECONDS;
  pthread_mutex_unlock(&lock);
  while (time(NULL) <= deadline && running_threads() > 1) usleep(100);
  pthread_mutex_lock(&lock);
  turn++;
  pthread_cond_broadcast(&next_turn);
  pthread_mutex_unlock(&lock);
}

#define ACCESSES(read, write) \
  void __tsan_##read(void *address) {} \
  void __tsan_##write(void *address) { \
    unsigned char *count = waits + (uintptr_t)__builtin_return_address(0) % PLACES; \
    if (*count < WAITS_PER_PLACE) ++*count, let_the_others_run(); \
  }
#define OF_BYTES(n) ACCESSES(read##n, write##n) ACCESSES(unaligned_read##n, unaligned_write##n)
OF_BYTES(1) OF_BYTES(2) OF_BYTES(4) OF_BYTES(8) OF_BYTES(16) ACCESSES(read_range, write_range)

#define ORDER __ATOMIC_SEQ_CST
#define UPDATE(n, name, builtin) \
  uint##n##_t __tsan_atomic##n##_##name(uint##n##_t *at, uint##n##_t value) { return __atomic_##builtin(at, value, ORDER); }
#define FETCH(n, name) UPDATE(n, fetch_##name, fetch_##name)
#define SWAP(n, name) \
  int __tsan_atomic##n##_compare_exchange_##name(uint##n##_t *at, uint##n##_t *old, uint##n##_t new) { \
    return __atomic_compare_exchange_n(at, old, new, 0, ORDER, ORDER); \
  }
#define OF_BITS(n) \
  uint##n##_t __tsan_atomic##n##_load(uint##n##_t *at) { return __atomic_load_n(at, ORDER); } \
  void __tsan_atomic##n##_store(uint##n##_t *at, uint##n##_t value) { __atomic_store_n(at, value, ORDER); } \
  uint##n##_t __tsan_atomic##n##_compare_exchange_val(uint##n##_t *at, uint##n##_t old, uint##n##_t new) { \
    return __sync_val_compare_and_swap(at, old, new); \
  } \
  UPDATE(n, exchange, exchange_n) SWAP(n, strong) SWAP(n, weak) \
  FETCH(n, add) FETCH(n, sub) FETCH(n, and) FETCH(n, or) FETCH(n, xor) FETCH(n, nand)
OF_BITS(8) OF_BITS(16) OF_BITS(32) OF_BITS(64)

void __tsan_atomic_thread_fence(void) { __atomic_thread_fence(ORDER); }
void __tsan_atomic_signal_fence(void) {}
void __tsan_init(void) {}
void __tsan_func_entry(void *caller) {}
void __tsan_func_exit(void) {}
void *__tsan_memcpy(void *to, const void *from, size_t bytes) { return memcpy(to, from, bytes); }
void *__tsan_memmove(void *to, const void *from, size_t bytes) { return memmove(to, from, bytes); }
void *__tsan_memset(void *to, int byte, size_t bytes) { return memset(to, byte, bytes); }
