"""Running a device's compiler, and keeping what it built."""
