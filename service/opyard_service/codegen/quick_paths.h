/* WITH_QUICK_PATH defines `name(a, b)` as `name_general`, which may branch and loop. `name_quick` does
   neither, and gives the same wherever `name_is_hard` is 0. A vector loop calls the forms that
   x86-64's vector ABI names, which take the general way only if a lane needs it. */
#if defined HAS_VECTOR_CALLS && defined __AVX2__ && defined __FMA__
#define HIDDEN __attribute__((visibility("hidden")))
#define VECTOR_FORM(type, name, isa, count)                                                                   \
  typedef type name##_##isa __attribute__((vector_size(count * sizeof(type))));                               \
  HIDDEN name##_##isa _ZGV##isa##N##count##vv_##name(name##_##isa first, name##_##isa second) {               \
    union { name##_##isa all; type at[count]; } a = {first}, b = {second}, result;                            \
    typeof((first < second)[0]) is_hard = 0; /* as wide as a lane */                                          \
    _Pragma("GCC unroll 1") for (int i = 0; i < count; i++)                                                   \
      result.at[i] = name##_quick(a.at[i], b.at[i]), is_hard |= name##_is_hard(a.at[i], b.at[i]);             \
    if (is_hard)                                                                                              \
      _Pragma("GCC unroll 1") for (int i = 0; i < count; i++) result.at[i] = name##_scalar(a.at[i], b.at[i]); \
    return result.all;                                                                                        \
  }
#ifdef __AVX512F__
#define WIDEST_FORM VECTOR_FORM
#else
#define WIDEST_FORM(...)
#endif
#define FORMS_float(name) VECTOR_FORM(float, name, b, 4) VECTOR_FORM(float, name, d, 8) WIDEST_FORM(float, name, e, 16)
#define FORMS_double(name) VECTOR_FORM(double, name, b, 2) VECTOR_FORM(double, name, d, 4) WIDEST_FORM(double, name, e, 8)
#define FORMS_int64_t(name) VECTOR_FORM(int64_t, name, c, 2) VECTOR_FORM(int64_t, name, d, 4) WIDEST_FORM(int64_t, name, e, 8)
#define WITH_QUICK_PATH(type, name)                                                                 \
  VECTOR HIDDEN type name(type, type);                                                              \
  HIDDEN type name##_scalar(type, type) __asm__(#name);                                             \
  __attribute__((noinline)) type name##_scalar(type a, type b) {                                    \
    return name##_is_hard(a, b) ? name##_general(a, b) : name##_quick(a, b);                        \
  }                                                                                                 \
  FORMS_##type(name)
#else
#define WITH_QUICK_PATH(type, name) INLINE type name(type a, type b) { return name##_general(a, b); }
#endif
