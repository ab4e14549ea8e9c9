/* The part of libcuda that answers before CuPy is imported. The rest is in driver.py. */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static const struct { int code; const char *name, *text; } ERRORS[] = {
    {0, "CUDA_SUCCESS", "no error"},
    {1, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {3, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {34, "CUDA_ERROR_STUB_LIBRARY", "CUDA driver is a stub library"},
    {100, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {101, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {200, "CUDA_ERROR_INVALID_IMAGE", "device kernel image is invalid"},
    {201, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {218, "CUDA_ERROR_INVALID_PTX", "a PTX JIT compilation failed"},
    {400, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {500, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {700, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"},
    {710, "CUDA_ERROR_ASSERT", "device-side assert triggered"},
    {716, "CUDA_ERROR_MISALIGNED_ADDRESS", "misaligned address"},
    {719, "CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"},
    {801, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
     "system has unsupported display driver / cuda driver combination"},
    {900, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
     "operation not permitted when stream is capturing"},
    {901, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
     "operation failed due to a previous error during capture"},
    {906, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
     "operation would make the legacy stream depend on a capturing blocking stream"},
    {999, "CUDA_ERROR_UNKNOWN", "unknown error"},
};

static int devices = -1;

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

/* CUDA_VISIBLE_DEVICES counts up to its first entry that names no card. */
static int visible_devices(void) {
    int present = setting("SIMULATED_GPU_COUNT"), count = 0;
    char *entry = getenv("CUDA_VISIBLE_DEVICES"), *end;
    if (!entry) return present;
    for (; count < present; entry = end + (*end == ',')) {
        long index = strtol(entry, &end, 10);
        if (end == entry || index < 0 || index >= present) break;
        count++;
    }
    return count;
}

int cuInit(unsigned flags) {
    int error = flags ? 1 : setting("SIMULATED_GPU_INIT_ERROR");
    if (error) return error;
    if (devices < 0) devices = visible_devices();
    return devices ? 0 : 100;
}

int cuDeviceGetCount(int *count) { return devices > 0 ? (*count = devices, 0) : 3; }

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }

static int describe(int code, const char **out, int by_name) {
    for (unsigned i = 0; i < sizeof ERRORS / sizeof *ERRORS; i++)
        if (ERRORS[i].code == code) return *out = by_name ? ERRORS[i].name : ERRORS[i].text, 0;
    return *out = NULL, 1;
}

int cuGetErrorName(int code, const char **name) { return describe(code, name, 1); }

int cuGetErrorString(int code, const char **text) { return describe(code, text, 0); }

/* NVRTC asks for the driver's private cache, and does not check that this function exists. */
int cuGetExportTable(const void **table, const void *id) { return *table = NULL, 801; }

/* cuda-bindings finds each function so, by its name with no version. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    char newer[128];
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(self, newer) ?: dlsym(self, name);
    if (found) *found = !*function;
    return 0;
}
