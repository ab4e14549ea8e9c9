/* The process in which one C kernel runs. `worker.py` describes the messages. */
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

typedef struct { int64_t block, size, offset, writes; } Place;
typedef struct { int64_t bytes, launch[7]; } Head;
typedef struct { int64_t block, size, used_at, writes, will_write; char *start; } Mapping;

enum { TENSORS = OPYARD_INPUTS + OPYARD_OUTPUTS, MAPPINGS = TENSORS + 32, LINGER_NANOSECONDS = 150000 };

static int server, memory;
static Mapping mappings[MAPPINGS];

/* Blocks stay mapped from call to call, since faulting their pages in again costs more than most
   kernels. A block's place in the file is never used for another. */
static Mapping *mapped(const Place *place, int64_t call) {
  Mapping *found = mappings;
  for (Mapping *each = mappings; each < mappings + MAPPINGS; each++) {
    if (each->start && each->block == place->block) { found = each; break; }
    if (each->used_at < found->used_at) found = each;
  }
  if (!found->start || found->block != place->block) {
    if (found->start) munmap(found->start, found->size);
    *found = (Mapping){place->block, place->size};
    found->start = mmap(0, place->size, PROT_READ, MAP_SHARED, memory, place->block);
    if (found->start == MAP_FAILED) _exit(2);
  }
  found->used_at = call;
  found->will_write |= place->writes;
  return found;
}

/* Only this call's outputs and scratch can be written, so a stray store harms no other array. */
static void protect(void) {
  for (Mapping *each = mappings; each < mappings + MAPPINGS; each++) {
    const int access = each->will_write ? PROT_READ | PROT_WRITE : PROT_READ;
    if (each->writes != each->will_write && mprotect(each->start, each->size, access)) _exit(2);
    each->writes = each->will_write, each->will_write = 0;
  }
}

/* Ends a kernel that hangs, should the server go first. */
static void *watch(void *unused) {
  struct pollfd hangup = {server, 0};
  while (poll(&hangup, 1, -1) < 1) continue;
  _exit(0);
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* Waking takes longer than a short kernel does, so after one the process stays awake for as long as
   a client needs for its next call. Whoever else wants the core gets it. */
static void linger(void) {
  struct pollfd request = {server, POLLIN};
  for (const int64_t end = nanoseconds() + LINGER_NANOSECONDS; !poll(&request, 1, 0) && nanoseconds() < end;) sched_yield();
}

int main(int count, char **arguments) {
  server = atoi(arguments[1]), memory = atoi(arguments[2]);
  const rlim_t limit = strtoull(arguments[3], 0, 10);
  setrlimit(RLIMIT_DATA, &(struct rlimit){limit, limit});
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  prctl(PR_SET_NAME, "opyard-kernel");
  pthread_t watcher;
  pthread_create(&watcher, 0, watch, 0);

  static struct { Head head; Place places[TENSORS + 1]; Tensor tensors[TENSORS]; Attrs attrs; int64_t end[2]; } request;
  int64_t reply[2] = {0, 0};
  for (int64_t call = 1; send(server, reply, sizeof reply, 0) > 0; call++) {
    if (reply[1] < LINGER_NANOSECONDS) linger();
    int64_t received = 0;
    do {
      const ssize_t more = recv(server, (char *)&request + received, sizeof request - received, 0);
      if (more < 1) return 0;
      received += more;
    } while (received < sizeof(Head) || received < request.head.bytes);

    void *data[TENSORS + 1];
    for (int at = 0; at <= TENSORS; at++) {
      const Place *place = request.places + at;
      data[at] = place->size ? mapped(place, call)->start + place->offset : 0;
      if (at < TENSORS) request.tensors[at].data = data[at];
    }
    protect();
    const int64_t start = nanoseconds();
    reply[0] = kernel(request.tensors, request.tensors + OPYARD_INPUTS, &request.attrs, data[TENSORS]);
    reply[1] = nanoseconds() - start;
  }
  return 0;
}
