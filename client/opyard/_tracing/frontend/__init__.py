"""The front end: an evaluator of a function's `ast`, which runs it over the tracer.

Operator overloading never sees `if`, `for`, `np.zeros` or a read of `self.w`. The evaluator sees
each of them, follows calls into the user's own functions, and lets libraries run natively.
"""
