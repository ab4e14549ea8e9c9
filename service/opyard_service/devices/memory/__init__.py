"""A device's allocator, and the tensors that hold its memory."""
