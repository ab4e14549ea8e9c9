"""`make bench`. docs/speed.md gives the method."""

import os

# These make NumPy's OpenBLAS use an older CPU's kernels, which would flatter us.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
