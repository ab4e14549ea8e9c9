"""Functions as people write them. Each takes a vector of 12 floats, and a 12 × 12 matrix."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import math

import numpy as np

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def conjugate_gradient(b, a):
    a = a @ a.T + 12 * np.eye(12)
    x, r = np.zeros_like(b), b.copy()
    p, rs = r.copy(), r @ r
    for step in range(1000):  # noqa: B007
        ap = a @ p
        alpha = rs / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        new = r @ r
        if np.sqrt(new) < 1e-4:
            break
        p, rs = r + (new / rs) * p, new
    return x, step


@program
def newton(x, a):
    guess, error, steps = np.ones(12), 1, 0
    while error > 1e-9:
        better = (guess + (x * x + 1) / guess) / 2
        error, guess = abs(better - guess).max(), better
        steps += 1
    return guess, steps


def runge_kutta_step(f, y, h):
    k1 = f(y)
    k2 = f(y + h / 2 * k1)
    k3 = f(y + h / 2 * k2)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + f(y + h * k3))


@program
def oscillator(x, a):
    y = x[:2]
    for _ in range(2000):
        y = runge_kutta_step(lambda s: np.array([s[1], -s[0]]), y, 0.001)
    return y


@program
def forward_substitution(b, a):
    x = np.zeros(len(b))
    for i in range(len(b)):
        x[i] = (b[i] - a[i, :i] @ x[:i]) / (a[i, i] + 10)
    return x


@program
def longest_rising_run(x, a):
    best = np.ones(12, int)
    for i in range(12):
        for j in range(i):
            if x[j] < x[i]:
                best[i] = max(best[i], best[j] + 1)
    return best, max(best)


@program
def sparse_rows(x, a):
    ends, y = np.cumsum(x > 0), np.empty(11)
    for i in range(11):
        y[i] = x[ends[i] : ends[i + 1]].sum()
    return y


@program
def early_return(x, a):
    for i, value in enumerate(x):
        if value > 1:
            return i, value
    return None


@program
def continue_and_else(x, a):
    total = 0.0
    for row, weight in zip(a, reversed(x), strict=True):
        if weight < 0:
            continue
        if weight > 1.5:
            break
        total += weight * row.sum()
    else:
        total = -total
    return total


@program
def boolean_operators(x, a):
    first, second = x[0], x[1]
    both = first > 0 and second > 0
    either = first > 0 or not second > 0
    return both, either, -1 < first < second, (first > 0 and second) or 7, first in (second, x[0])


@program
def conditional_expression(x, a):
    return (x if x[0] > 0 else -x), (a if x[1] > 0 else x), ("up" if x[2] > 0 else "down")


@program
def swapped_buffers(x, a):
    u, v = x, np.zeros(12)
    for _ in range(11):
        v[1:-1] = (u[:-2] + u[2:]) / 2
        u, v = v, u
    return u, v


@program
def write_through_a_chosen_name(x, a):
    row = a[0]
    target = x if x[0] > 0 else row
    target[3] = 100
    return x.sum(), a.sum(), target is x


@program
def first_step_writes_to_the_argument(x, a):
    y = x
    for _ in range(10):
        y[0] = 5
        y = y * 0.5
    return y


@program
def none_until_the_first_step(x, a):
    previous, total = None, 0
    for row in a:
        if previous is not None:
            total = total + (row - previous) ** 2
        previous = row
    return total


@program
def set_only_in_the_loop(x, a):
    for i in range(12):
        if i > 0:
            gap = x[i] - last  # noqa: F821
        last = x[i]  # noqa: F841
    return gap, i


@program
def views_see_a_loops_writes(x, a):
    made = np.zeros((3, 4))
    flat, column = made.reshape(-1), made[:, 1]
    for i in range(12):
        flat[i] = x[i] + column[0]
    column *= 2
    return made, column


@program
def helpers_write_to_their_arguments(x, a):
    def relax(u, rate=0.25):
        u[1:-1, 1:-1] += rate * (u[2:, 1:-1] + u[:-2, 1:-1] - 2 * u[1:-1, 1:-1])

    for _ in range(20):
        relax(a)
        a[0] = x


@program
def nonlocal_counter(x, a):
    count = 0

    def note(value):
        nonlocal count
        if value > 0:
            count += 1

    for value in x:
        note(value)
    return count


@program
def layers_in_a_list(x, a):
    layers = {f"layer.{i}": a * (i + 1) / 50 for i in range(10)}
    scales = [0.5, 1, 2] * 4
    for i in range(10):
        x = np.tanh(layers[f"layer.{i}"] @ x) * scales[i]
    return x


@program
def a_loop_whose_count_python_needs(x, a):
    count = 0
    for _ in range(10):
        x, count = x * 0.9, count + 1
    return [x] * (count // 5)


@program
def plain_python_stays_in_python(x, a):
    n, sizes = 12, []
    while n > 1:
        n //= 2
        sizes += [n]
    return [x[:size].sum() for size in sizes], math.factorial(sum(i for i in range(10)) % 7)


@program
def reductions_of_python(x, a):
    return min(x), max(x, key=abs), sum(x), any(x > 2), all(v < 2 for v in x[:3]), max(x[0], 0)


@program
def history(x, a):
    states, norms = [x], []
    for _ in range(500):
        states.append(np.tanh(a @ states[-1] / 9 + x))
        norms.append(float(states[-1] @ states[-1]))
    return np.stack(states), np.array(norms), len(norms), norms[-1]


@program
def history_until_convergence(x, a):
    errors = []
    while (error := abs(x).max()) > 1e-3:
        errors.append(error)
        x = x / 2
    return errors


@program
def two_step_recurrence(x, a):
    terms = [x[0], 1.0]
    while len(terms) < 5 or abs(terms[-1] - terms[-2]) > 1e-3:
        terms.append((terms[-1] + terms[-2]) / 2)
        terms.append(terms[-1] - terms[-3] / 100 * (len(terms) < 9))
    return terms, terms[0], terms[-2]


@program
def filtered(x, a):
    kept = [(i, 2 * value) for i, value in enumerate(x) if value > 0]
    grid = [a[i, j] for i in range(12) for j in range(12)]
    return kept, np.array(grid).reshape(12, 12), sum(v * v for v in filter(lambda v: v < 0, x))


@program
def slices_and_sorts_of_a_history(x, a):
    kept = []
    for value in x:
        if value > -1:
            kept.append(value)
    backwards = list(kept)
    backwards.reverse()
    return kept[::-1], kept[-3:], backwards, sorted(kept), sorted(x[:4], key=abs, reverse=True)


@program
def history_made_in_the_first_step(x, a):
    history = collections.defaultdict(list)
    for _ in range(1000):
        x = x * 0.9
        history["size"].append(abs(x).sum())
        message = f"size {abs(x).sum():.2f}" + "."
        print(message, end="")
        if abs(x).sum() < 0.1:
            break
    return dict(history)


@program
def adaptive_steps(x, a):
    t, h, times = 0.0, 0.1, [0.0]
    while t < 3:
        h = min(h, 3 - t)
        if h < 0.5 + abs(x[0]):
            t += h
            times.append(t)
        h = min(h * 1.5, abs(x[0]) + 0.4)
    return np.array(times)


@program
def grids_of_indices(x, a):
    out = np.zeros((12, 12))
    for i, j in itertools.product(range(1, 11), range(2, 12, 2)):
        out[i, j] = a[i - 1 : i + 2, j].max()
    for index in np.ndindex(a.shape):
        out[index] += 1
    for (i, _), value in np.ndenumerate(a):
        out[i, 0] += value
    for first, second in itertools.product(x[:4], x[:4]):
        x[3] += first * second / 100
    out.flat[::13] = x
    return out


@program
def taylor_series(x, a):
    total, factorial = np.ones(12), 1
    for k in range(1, 25):
        factorial *= k
        total += x**k / factorial
    return total


@program
def metropolis(x, a):
    rng, position, chain = np.random.default_rng(5), x[0], []
    for _ in range(300):
        for _ in range(10):
            proposal = rng.normal(position, 0.5)
            if np.log(rng.random()) < (position**2 - proposal**2) / 2:
                position = proposal
        chain.append(position + rng.choice(x))
    return np.array(chain), rng.integers(100)


@program
def endless(x, a):
    for steps in itertools.count(1):
        x = x * 0.7
        if abs(x).sum() < 0.1:
            return steps
    raise AssertionError


@program
def nested_while(x, a):
    n, longest = int(abs(x[0]) * 10) + 2, 0
    for start in range(n, 1, -1):
        length = 0
        while start != 1:
            start = start // 2 if start % 2 == 0 else 3 * start + 1
            length += 1
        longest = max(longest, length)
    return longest


@dataclasses.dataclass
class Body:
    position: np.ndarray
    speed: np.ndarray

    @property
    def energy(self):
        return self.speed @ self.speed / 2

    def __iadd__(self, push):
        self.speed = self.speed + push
        return self


class Spring:
    def __init__(self, stiffness):
        self.__stiffness = stiffness

    def __call__(self, body):
        return -self.__stiffness * body.position


class DampedSpring(Spring):
    def __init__(self):
        super().__init__(0.3)

    def __call__(self, body):
        return super().__call__(body) - (0.1 * body.speed if body.energy > 1 else 0)


@program
def objects(x, a):
    body, spring = Body(x.copy(), np.zeros(12)), DampedSpring()
    for _ in range(30):
        body += spring(body)
        body.position += body.speed
    return body.position, body.energy


@program
def pairs_of_objects(x, a):
    bodies = [Body(a[i].copy(), np.zeros(12)) for i in range(3)]
    for _ in range(20):
        for first, second in itertools.combinations(bodies, 2):
            first.speed += (second.position - first.position) / 50
    moved = dataclasses.replace(bodies[0], position=x)
    return moved.speed, copy.copy(bodies[1]).speed


@dataclasses.dataclass
class Result:
    x: np.ndarray
    converged: bool
    sizes: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.total = self.x.sum()


@program
def objects_made_in_a_loop(x, a):
    def solved(state):
        for _ in range(9):
            state = Result(state.x / 2, False)
            if abs(state.x).max() < 0.004:
                return Result(state.x, True)
        return state

    return vars(solved(Result(x, False)))


@program
def vectorized(x, a):
    ramp = np.vectorize(lambda t, low: t if t > low else 0)
    return ramp(a, x), np.vectorize(math.floor, otypes=[float])(x), functools.reduce(max, x)


@program
def a_work_list_that_grows(x, a):
    work, total = list(range(70)), 0
    for item in work:
        total += item
        if item < 3:
            work.append(100)
    return x * total


@program
def a_librarys_object_takes_each_step(x, a):
    counts, made = collections.UserList(), np.ones(12)
    for _ in range(10):
        counts.append(1)
        np.ndarray.__imul__(made, 2)
        x = x + len(counts)
    return x, made


@program
def a_generator_sees_writes(x, a):
    total = np.zeros(12)

    def sums():
        for _ in range(3):
            yield total.sum()

    return [(value + 0, np.add(total, x, out=total)[0]) for value in sums()]


@program
def containers_as_state(x, a):
    point = collections.namedtuple("Point", "x y")(x[0], x[1])
    totals, pair = collections.defaultdict(float), [0.0, x]
    for value in x:
        point = point._replace(x=point.y, y=point.x + value)
        totals["squares"] += value * value
        pair[0], pair[1] = pair[0] + value, pair[1] * 0.5
    return tuple(point), pair, dict(totals)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def pairs(items):
    yield from itertools.pairwise(items)


@program
def other_syntax(x, a):
    @doubled
    def clipped(value, *, limit=1):
        return value if value < limit else np.float64(limit)

    head, *middle, tail = x[:4]
    with np.errstate(all="ignore"), contextlib.nullcontext(3) as three:
        try:
            scale = {}["scale"]
        except KeyError:
            scale = three
        finally:
            del middle
    total = functools.reduce(lambda s, pair: s + clipped(pair[0] - pair[1]), pairs(x[:4]), head)
    return total * scale, list(map(functools.partial(clipped, limit=0), (head, tail)))
