/* The PTX operations that are longer than a C expression. */

#include <math.h>

#include "kernel.h"

f32 sim_flush(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

f64 sim_saturate(f64 x) { return x > 1 ? 1 : x > 0 ? x : 0; }

f64 sim_min(f64 a, f64 b, int keep_nan) {
    if (a != a) return keep_nan ? a : b;
    if (b != b) return keep_nan ? b : a;
    return a < b || (a == b && signbit(a)) ? a : b;
}

f64 sim_max(f64 a, f64 b, int keep_nan) { return -sim_min(-a, -b, keep_nan); }

static f64 power_of_two(int exponent) { return (Register){.u64 = (1023UL + exponent) << 52}.f64; }

/* Decode a float16 (10 mantissa bits) or a bfloat16 (7). */
f64 sim_widen(u16 bits, int mantissa_bits, int flush) {
    int bias = (1 << (14 - mantissa_bits)) - 1, one = 1 << mantissa_bits;
    int exponent = (bits & 0x7fff) >> mantissa_bits, mantissa = bits & (one - 1);
    f64 magnitude;
    if (exponent > 2 * bias) magnitude = mantissa ? NAN : INFINITY;
    else if (exponent) magnitude = (one + mantissa) * power_of_two(exponent - bias - mantissa_bits);
    else magnitude = flush ? 0 : mantissa * power_of_two(1 - bias - mantissa_bits);
    return bits >> 15 ? -magnitude : magnitude;
}

/* Encode one, in the current rounding mode. */
u16 sim_narrow(f64 x, int mantissa_bits, int flush) {
    int bias = (1 << (14 - mantissa_bits)) - 1, infinity = (2 * bias + 1) << mantissa_bits;
    int sign = signbit(x) ? 0x8000 : 0;
    if (x != x) return 0x7fff;
    if (isinf(x)) return sign | infinity;
    /* Just under the overflow, so that the rounding mode picks infinity or the largest number. */
    if (fabs(x) >= power_of_two(bias + 1)) x = copysign(power_of_two(bias) * (2 - 0x1p-20), x);
    int exponent = ((Register){.f64 = x}.u64 >> 52 & 0x7ff) - 1023;
    if (exponent < 1 - bias) exponent = 1 - bias;
    int steps = fabs(nearbyint(x * power_of_two(mantissa_bits - exponent)));
    int magnitude = ((exponent + bias - 1) << mantissa_bits) + steps;
    return sign | (flush && magnitude < 1 << mantissa_bits ? 0 : magnitude);
}

/* The approximate float64 instructions read and write 32 bits, and flush subnormals. */
f64 sim_high_word(f64 x) {
    if (x != x) return (Register){.u64 = 0x7fffffffUL << 32}.f64;
    if (fabs(x) < 0x1p-1022) return copysign(0, x);
    return (Register){.u64 = (Register){.f64 = x}.u64 >> 32 << 32}.f64;
}

s128 sim_clamp(s128 x, int bits, int is_signed) {
    s128 high = ((s128)1 << (bits - is_signed)) - 1, low = is_signed ? -high - 1 : 0;
    return x < low ? low : x > high ? high : x;
}

u64 sim_to_integer(f64 x, int bits, int is_signed, u64 if_nan) {
    return x != x ? if_nan : sim_clamp(fmax(fmin(x, 0x1p65), -0x1p65), bits, is_signed);
}

u64 sim_bfe(u64 a, u32 start, u32 length, int bits, int is_signed) {
    start &= 255, length &= 255;
    if (!length) return 0;
    u32 end = start + length < bits ? start + length : bits;
    u64 fill = is_signed && (a >> (end - 1) & 1) ? -1UL : 0;
    if (start >= bits) return fill;
    u64 mask = -1UL >> (64 - (end - start));
    return (a >> start & mask) | (fill & ~mask);
}

u64 sim_bfi(u64 a, u64 b, u32 start, u32 length, int bits) {
    start &= 255, length &= 255;
    if (start >= bits) return b;
    u64 mask = (length < 64 ? (1UL << length) - 1 : -1UL) << start;
    return (a << start & mask) | (b & ~mask);
}

u64 sim_brev(u64 a, int bits) {
    u64 reversed = 0;
    for (int i = 0; i < bits; i++) reversed = reversed << 1 | (a >> i & 1);
    return reversed;
}

u32 sim_clz(u64 a, int bits) { return a ? __builtin_clzl(a) - (64 - bits) : bits; }

u32 sim_popc(u64 a) { return __builtin_popcountl(a); }

u32 sim_prmt(u32 a, u32 b, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        s8 byte = ((u64)b << 32 | a) >> 8 * (selectors & 7);
        result |= (u32)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

u32 sim_lop3(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int i = 0; i < 8; i++)
        if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
    return result;
}
