"""A simulated GPU for tests: the real CuPy and NVRTC run, and their PTX executes on the CPU.

It needs x86-64 Linux, gcc and `cupy-cuda13x`. Start a process with the variables from
`environment.simulated`, and it sees cards of compute capability 9.0 with four multiprocessors.

    attach        redirects the bindings' C functions to the six modules below
    runtime       the CUDA runtime API
    driver        the CUDA driver API: modules and launches
    cublas        matrix products, by NumPy
    cusolver      factorings in doubles, by SciPy's LAPACK
    cufft         Fourier transforms, by NumPy
    thrust        sorts, by NumPy
    state         errors, the current device and the log
    memory        device and pinned memory
    streams       deferred work, events and capture
    ptx           translates a PTX module to C
    instructions  translates one instruction
    native/       runs the threads of a kernel, and answers `cuInit`

Where CUDA leaves a choice, the simulator takes the one that exposes a mistake:

- Work runs only when something waits for it, and then only what that wait covers. The first
  query of an unfinished stream or event says "not ready", and the second runs the work.
- Fresh device, pinned and shared memory reads as NaN or as a huge integer. Device addresses are
  never reused, and the host crashes on them.
- An access outside an allocation, to another card or off its alignment is a sticky error, as is
  a barrier or shuffle that a live thread cannot reach. The cause is printed to stderr.
- Eigenvectors and singular vectors have other signs than LAPACK's.
- A warp runs as far ahead as it can, and every second block runs its threads in reverse.

Tests steer it by further variables:

    SIMULATED_GPU_LOG         A file that gains a JSON line for each call that matters. Every line
                              has `pid`, `device` and `call`: launch, graph_launch, gemm, factor,
                              fft, sort, copy, memset, malloc, free, pin, unpin, module,
                              synchronize or error.
    SIMULATED_GPU_FAULT       A path. If the file exists, the next kernel to run removes it and
                              makes an illegal access.
    SIMULATED_GPU_HANG        A path. If the file exists, the next kernel to be launched removes it
                              and never ends.
    SIMULATED_GPU_INIT_ERROR  A code for `cuInit` to fail with, such as 803.
    SIMULATED_GPU_TAKEN       The index of a card that another process has to itself.

Not simulated: speed; ptxas, so its errors, its register limits and its fusing of unrounded
multiplies and adds; the error of `.approx` instructions, which are exact here; cuBLAS's order of
summation; races between blocks, which run in turn; overruns that stay inside one `cudaMalloc`,
such as a block of CuPy's pool; peer access, managed memory, stream-ordered allocation, textures,
tensor cores, `printf`, CUB and the other CUDA libraries. An instruction or call that is not
simulated fails.
"""
