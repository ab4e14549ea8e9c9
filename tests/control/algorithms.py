"""Textbook algorithms as loops of small steps. Given NumPy's arrays, they run in Python."""

import numpy as np

from opyard import cond, scan, while_loop


def for_each(first, stop, step, state):
    def counted(both):
        i, state = both
        return i + 1, step(i, state)

    return while_loop(lambda both: both[0] < stop, counted, (first, state))[1]


def recurrence(a, b):
    def step(y, row):
        y = row[0] * y + row[1]
        return y, y

    return scan(step, 0.0, (a, b))[1]


def forward_substitution(lower, b):
    def solve(i, x):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
        return x

    return for_each(0, b.shape[0], solve, np.zeros_like(b))


def back_substitution(upper, b):
    def solve(done, x):
        i = b.shape[0] - 1 - done
        x[i] = (b[i] - upper[i, i + 1 :] @ x[i + 1 :]) / upper[i, i]
        return x

    return for_each(0, b.shape[0], solve, np.zeros_like(b))


def cholesky(a):
    def row(i, a):
        def element(j, a):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
            return a

        a = for_each(0, i, element, a)
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
        return a

    return for_each(0, a.shape[0], row, a.copy())


def elimination(a):
    def column(k, a):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k][:, None] * a[k, k + 1 :]
        return a

    return for_each(0, a.shape[0], column, a.copy())


def sparse_product(starts, columns, values, x):
    def row(i, y):
        part = slice(starts[i], starts[i + 1])
        y[i] = values[part] @ x[columns[part]]
        return y

    return for_each(0, x.shape[0], row, np.zeros_like(x))


def gauss_seidel(u):
    def row(i, u):
        def point(j, u):
            u[i, j] += (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4
            return u

        return for_each(1, u.shape[1] - 1, point, u)

    return for_each(1, u.shape[0] - 1, row, u.copy())


def sweeps(u):
    def step(i, u):
        u[i] = u[i - 1] / 2 + u[i]
        u[:, i] = u[:, i] - u[:, i - 1] / 2
        u[i, 1:-1] *= 0.5
        return u

    return for_each(1, u.shape[0], step, u.copy())


def insertion_sort(x):
    def insert(i, x):
        def moved(state):
            j, x = state
            x[j], x[j - 1] = x[j - 1], x[j]
            return j - 1, x

        return while_loop(lambda s: (s[0] > 0) & (s[1][s[0] - 1] > s[1][s[0]]), moved, (i, x))[1]

    return for_each(1, x.shape[0], insert, x.copy())


def counted(x):
    """Its counter meets int32s, and so is checked."""

    def step(i, counts):
        bucket = (abs(x[i]) * 4).astype(np.int32)
        counts[bucket] += i
        return counts

    return for_each(0, x.shape[0], step, np.zeros_like(x, np.int32))


def orbit(x):
    def step(z, c):
        z = z * z + c * 0.25j
        return z, z + x.__array_namespace__().arange(x.shape[0])

    return scan(step, 0j, x)[1]


def running_statistics(x):
    def step(i, found):
        seen = x[: i + 1]
        found[i] = seen.mean() + seen.max() + seen.argmin() + np.cumsum(seen)[-1]
        return found

    return for_each(0, x.shape[0], step, np.zeros_like(x))


def prefixes_reversed(x):
    """It reads what it overwrites, and only in some steps."""

    def step(i, x):
        def flipped(x):
            x = x.copy()
            x[:i] = x[:i][::-1]
            return x

        return cond(x[i] > 0, flipped, lambda x: x, x)

    return for_each(0, x.shape[0], step, x.copy())


def mirrored_in_a_branch(x):
    """The step and its branch each measure a length of their own."""

    def step(i, x):
        def mirrored(x):
            k = (abs(x[0]) * 9).astype(np.int64) + 2
            return x[::-1] * 0.75 + x[:k].mean() / 4

        return cond(abs(x[:i]).sum() > 1, mirrored, lambda x: x[::-1], x)

    return for_each(0, x.shape[0], step, x.copy())


def exchanged(x, y):
    """Each array of its state comes from the other, and a length from what it has just written."""

    def step(i, state):
        x, y = state
        x[:i] += 1
        y[: (x[0] > 1) + i] -= x[i]
        return y, x

    return for_each(0, x.shape[0], step, (x.copy(), y.copy()))
