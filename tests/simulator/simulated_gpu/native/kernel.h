/* What a translated kernel sees. It includes nothing, so that gcc starts quickly. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

typedef union {
    u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64; f32 f32; f64 f64;
} Register;

/* The top 16 bits of a generic address name its window. Any other value means global memory. */
#define WINDOW_MASK (0xffffUL << 48)
#define SHARED_WINDOW (0x5348UL << 48) /* plus an offset into the block's shared memory */
#define STACK_WINDOW (0x4c4fUL << 48)  /* plus the host address of a local or a parameter */
#define MODULE_WINDOW (0x4d4fUL << 48) /* plus the host address of a module's variable */

typedef struct { u32 x, y, z; } Dim;
extern struct Running {
    Dim tid, ntid, ctaid, nctaid;
    u32 laneid, warpid, dynamic_shared_start;
    u8 *parameters;
} sim;

enum { SHUFFLE_up, SHUFFLE_down, SHUFFLE_bfly, SHUFFLE_idx };

void *sim_generic(u64 address, u32 size);
void *sim_global(u64 address, u32 size);
void *sim_shared(u32 address, u32 size);
void sim_fault(int code, const char *format, ...) __attribute__((noreturn));
void sim_exit(void) __attribute__((noreturn));
u32 sim_barrier(u32 site, u32 vote);
u32 sim_ballot(u32 mask, u32 vote);
u64 sim_shuffle(int mode, u32 value, u32 operand, u32 clamp, u32 mask);

/* The rounding modes of <fenv.h>, by their names in PTX. */
enum { ROUND_rn = 0, ROUND_rm = 0x400, ROUND_rp = 0x800, ROUND_rz = 0xc00 };
int fesetround(int mode);

f32 sim_flush(f32 x);
f64 sim_saturate(f64 x);
f64 sim_min(f64 a, f64 b, int keep_nan);
f64 sim_max(f64 a, f64 b, int keep_nan);
f64 sim_widen(u16 bits, int mantissa_bits, int flush);
u16 sim_narrow(f64 x, int mantissa_bits, int flush);
f64 sim_high_word(f64 x);
u64 sim_to_integer(f64 x, int bits, int is_signed, u64 if_nan);
s128 sim_clamp(s128 x, int bits, int is_signed);
u64 sim_bfe(u64 a, u32 start, u32 length, int bits, int is_signed);
u64 sim_bfi(u64 a, u64 b, u32 start, u32 length, int bits);
u64 sim_brev(u64 a, int bits);
u32 sim_clz(u64 a, int bits);
u32 sim_popc(u64 a);
u32 sim_prmt(u32 a, u32 b, u32 selectors);
u32 sim_lop3(u32 a, u32 b, u32 c, u32 table);
