"""What makes another computation of a program: gradients, batches, micro-batches and shards."""
