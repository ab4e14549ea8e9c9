"""Kernels as a client would write them, and servers that take them."""

import itertools

import httpx
import psutil

from support.servers import ServerProcess

F32 = "dtype == 'float32'"
SMALL = f"{F32} and size <= 64"
"""A condition that keeps verification short."""

_numbers = itertools.count()


def native_server(data_dir, *flags, **options):
    return ServerProcess(data_dir, "--allow-native-kernels", "--threads", 2, *flags, **options)


def c_kernel(body, before=""):
    """In `body`, x is the first input, y is the first output, and n is the size of y."""
    return f"""#include <opyard.h>
{before}
int kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {{
  const in0_t *x = in[0].data;
  out0_t *y = out[0].data;
  const int64_t n = out[0].size;
  {body}
  return 0;
}}
"""


def each(statement):
    return f"for (int64_t i = 0; i < n; i++) {{ {statement}; }}\n"


DOUBLE = each("y[i] = 2 * x[i]")


def new_op(yard, body=lambda x: x + x, **options):
    """The name of an op that no other test has."""
    yard.register_op(name := f"test.op{next(_numbers)}", body, **options)
    return name


def publish(yard, op, body, when=SMALL, before="", priority="optimized", **options):
    source = c_kernel(body, before)
    return yard.register_kernel(op, "mine", source, when=when, priority=priority, **options)


def usage_of(yard, op, name="mine"):
    """Of the kernel's newest version."""
    reply = httpx.get(f"{yard.url}/v1/ops/{op}/kernels/{name}", trust_env=False)
    return reply.json()["versions"][-1]["usage"]


def ran(yard, op, *args, **kwargs):
    """The kernel that runs this call, with its version if it is a client's."""
    with yard.profile() as steps:
        yard.ops[op](*args, **kwargs)
    name, version = steps[-1].kernel, steps[-1].kernel_version
    return f"{name}@{version}" if version else name


def workers_of(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return [child for child in children if child.name() == "opyard-kernel"]
