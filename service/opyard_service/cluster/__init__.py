"""Running sharded plans on Dask, which schedules the tasks and carries the parts between them."""
