/* Runs one kernel at a time: its blocks in turn, and the threads of a block as coroutines. */

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "kernel.h"

enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };
enum { WARP = 32, MAX_THREADS = 1024, SHARED_START = 1024, MAX_SHARED = 228 * 1024 };
enum { STACK_BYTES = 256 * 1024 + 320 }; /* Not a power of two, which would thrash the cache. */
#define GARBAGE 0x7fff7fffu

typedef struct { u64 start, size, host; } Region;
typedef struct {
    enum { NEW, READY, AT_BARRIER, IN_WARP, EXITED } state;
    Dim tid;
    u8 *stack;
    void *resume;
    u32 site, mask, value, source, result;
} Thread;

struct Running sim;
char sim_cause[512];

static void (*kernel)(void);
static const Region *regions;
static Region recent[4];
static u32 region_count, parameter_bytes, shared_bytes, thread_count, stacks_taken;
static Thread threads[MAX_THREADS], *self;
static void *scheduler;
static jmp_buf on_fault;
static u32 shared[MAX_SHARED / 4] __attribute__((aligned(64)));
static u8 stacks[MAX_THREADS][STACK_BYTES] __attribute__((aligned(64)));

void sim_fault(int code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int used = sprintf(sim_cause, "block (%u, %u, %u), thread (%u, %u, %u): ", sim.ctaid.x,
                       sim.ctaid.y, sim.ctaid.z, sim.tid.x, sim.tid.y, sim.tid.z);
    vsnprintf(sim_cause + used, sizeof sim_cause - used, format, arguments);
    va_end(arguments);
    _longjmp(on_fault, code);
}

/* Memory */

static int inside(u64 address, u64 size, u64 start, u64 length) {
    return address - start < length && size <= length - (address - start);
}

static void check_alignment(u64 address, u32 size) {
    if (address & (size - 1))
        sim_fault(MISALIGNED_ADDRESS, "misaligned access of %u bytes at %#lx", size, address);
}

void *sim_global(u64 address, u32 size) {
    static u32 next;
    check_alignment(address, size);
    for (const Region *r = recent; r < recent + 4; r++)
        if (inside(address, size, r->start, r->size)) return (void *)(address - r->start + r->host);
    if ((address & WINDOW_MASK) == MODULE_WINDOW) return (void *)(address - MODULE_WINDOW);
    for (const Region *r = regions; r < regions + region_count; r++)
        if (inside(address, size, r->start, r->size)) {
            recent[next++ % 4] = *r;
            return (void *)(address - r->start + r->host);
        }
    sim_fault(ILLEGAL_ADDRESS, "illegal access of %u bytes at %#lx", size, address);
}

void *sim_shared(u32 address, u32 size) {
    check_alignment(address, size);
    if (!inside(address, size, SHARED_START, shared_bytes))
        sim_fault(ILLEGAL_ADDRESS, "access at byte %d of %u bytes of shared memory",
                  address - SHARED_START, shared_bytes);
    return (u8 *)shared + address - SHARED_START;
}

void *sim_generic(u64 address, u32 size) {
    u64 window = address & WINDOW_MASK, offset = address - window;
    if (window == SHARED_WINDOW) return sim_shared(offset, size);
    if (window != STACK_WINDOW) return sim_global(address, size);
    check_alignment(address, size);
    if (!inside(offset, size, (u64)sim.parameters, parameter_bytes) &&
        !inside(offset, size, (u64)self->stack, STACK_BYTES))
        sim_fault(ILLEGAL_ADDRESS, "access outside the parameters and local memory");
    return (void *)offset;
}

/* What a thread does to wait */

void sim_switch(void **save, void *resume);
__asm__(".pushsection .text\n.hidden sim_switch\n.globl sim_switch\nsim_switch:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "pop %rax; jmp *%rax\n.popsection");

static u32 wait_as(int state, u32 site, u32 value) {
    self->state = state, self->site = site, self->value = value;
    sim_switch(&self->resume, scheduler);
    return self->result;
}

void sim_exit(void) {
    wait_as(EXITED, 0, 0);
    __builtin_unreachable();
}

/* Returns how many threads voted. */
u32 sim_barrier(u32 site, u32 vote) { return wait_as(AT_BARRIER, site, vote); }

enum { BALLOT = SHUFFLE_idx + 1 };

static u32 meet_warp(u32 operation, u32 mask, u32 value) {
    if (!(mask >> sim.laneid & 1)) sim_fault(LAUNCH_FAILED, "mask %#x omits the caller", mask);
    self->mask = mask;
    return wait_as(IN_WARP, operation, value);
}

u32 sim_ballot(u32 mask, u32 vote) { return meet_warp(BALLOT, mask, vote); }

/* Returns the value, and in bit 32 whether the source lane was in range. */
u64 sim_shuffle(int mode, u32 value, u32 operand, u32 clamp, u32 mask) {
    int lane = sim.laneid, b = operand & 31, segment = clamp >> 8 & 31;
    int first = lane & segment, bound = first | (clamp & 31 & ~segment);
    int source = (int[]){lane - b, lane + b, lane ^ b, first | (b & ~segment)}[mode];
    int in_range = mode == SHUFFLE_up ? source >= bound : source <= bound;
    self->source = in_range ? source : lane;
    return meet_warp(mode, mask, value) | (u64)in_range << 32;
}

/* Scheduling */

static void start(void) {
    kernel();
    sim_exit();
}

static void step(Thread *thread) {
    int is_new = thread->state == NEW;
    if (is_new) {
        thread->stack = stacks[stacks_taken++];
        void **top = (void **)(thread->stack + STACK_BYTES);
        top[-2] = start;
        thread->resume = top - 8; /* Below the six registers that sim_switch pops. */
    }
    self = thread;
    sim.tid = thread->tid;
    sim.laneid = (thread - threads) % WARP, sim.warpid = (thread - threads) / WARP;
    sim_switch(&scheduler, thread->resume);
    if (is_new && thread->state == EXITED) stacks_taken--;
}

/* Complete the shuffle or vote that `caller` is in, if every live lane of its mask has come. */
static int release_lanes(Thread *warp, int lanes, const Thread *caller) {
    u32 present = 0, votes = 0;
    for (int i = 0; i < lanes; i++) {
        if (!(caller->mask >> i & 1) || warp[i].state == EXITED) continue;
        if (warp[i].state != IN_WARP || warp[i].mask != caller->mask) return 0;
        if (warp[i].site != caller->site) return 0;
        present |= 1u << i, votes |= (warp[i].value & 1) << i;
    }
    for (int i = 0; i < lanes; i++) {
        if (!(present >> i & 1)) continue;
        u32 source = warp[i].source;
        if (caller->site == BALLOT) warp[i].result = votes;
        else warp[i].result = present >> source & 1 ? warp[source].value : GARBAGE;
        warp[i].state = READY;
    }
    return 1;
}

/* Run a warp until each of its threads has exited or waits at a barrier. */
static void run_warp(Thread *warp, int lanes, int backwards) {
    for (;;) {
        int waiting = 0, released = 0;
        for (int i = 0; i < lanes; i++) {
            Thread *thread = warp + (backwards ? lanes - 1 - i : i);
            if (thread->state <= READY) step(thread);
            waiting |= thread->state == IN_WARP;
        }
        if (!waiting) return;
        for (int i = 0; i < lanes; i++)
            if (warp[i].state == IN_WARP) released |= release_lanes(warp, lanes, warp + i);
        if (!released) sim_fault(LAUNCH_FAILED, "a live lane never reaches a shuffle or vote");
    }
}

static void run_block(int backwards) {
    Thread *end = threads + thread_count;
    int warps = (thread_count + WARP - 1) / WARP;
    stacks_taken = 0;
    for (u32 i = 0; i < (shared_bytes + 3) / 4; i++) shared[i] = GARBAGE;
    for (Thread *t = threads; t < end; t++) t->state = NEW;
    for (;;) {
        for (int i = 0; i < warps; i++) {
            Thread *warp = threads + WARP * (backwards ? warps - 1 - i : i);
            run_warp(warp, end - warp < WARP ? end - warp : WARP, backwards);
        }
        Thread *first = NULL;
        u32 votes = 0;
        for (Thread *t = threads; t < end; t++) {
            if (t->state == EXITED) continue;
            if (!first) first = t;
            if (t->site != first->site)
                sim_fault(LAUNCH_FAILED, "threads %ld and %ld wait at different barriers",
                          first - threads, t - threads);
            votes += t->value;
        }
        if (!first) return;
        for (Thread *t = first; t < end; t++)
            if (t->state != EXITED) t->state = READY, t->result = votes;
    }
}

/* Returns 0, or a CUDA error whose cause is in sim_cause. `shape` is the grid, then the block. */
int sim_launch(void (*entry)(void), const Dim *shape, const u8 *parameters, u32 parameters_size,
               u32 static_shared, u32 dynamic_shared, const Region *reachable, u32 count) {
    static u8 aligned_parameters[4096] __attribute__((aligned(64)));
    kernel = entry, regions = reachable, region_count = count;
    memset(recent, 0, sizeof recent);
    sim.nctaid = shape[0], sim.ntid = shape[1];
    sim.parameters = memcpy(aligned_parameters, parameters, parameter_bytes = parameters_size);
    sim.dynamic_shared_start = SHARED_START + static_shared;
    shared_bytes = static_shared + dynamic_shared;
    thread_count = sim.ntid.x * sim.ntid.y * sim.ntid.z;
    for (u32 i = 0; i < thread_count; i++) {
        u32 row = i / sim.ntid.x;
        threads[i].tid = (Dim){i % sim.ntid.x, row % sim.ntid.y, row / sim.ntid.y};
    }
    int code = _setjmp(on_fault);
    if (code) return code;
    for (sim.ctaid.z = 0; sim.ctaid.z < sim.nctaid.z; sim.ctaid.z++)
        for (sim.ctaid.y = 0; sim.ctaid.y < sim.nctaid.y; sim.ctaid.y++)
            for (sim.ctaid.x = 0; sim.ctaid.x < sim.nctaid.x; sim.ctaid.x++)
                run_block((sim.ctaid.x + sim.ctaid.y + sim.ctaid.z) & 1);
    return 0;
}
