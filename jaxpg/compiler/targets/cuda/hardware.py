"""The properties of NVIDIA's GPUs that the generated code depends on."""

WARP_SIZE = 32  # threads
SCHEDULER_COUNT = 4  # warp schedulers of a multiprocessor
VECTOR_LOAD_SIZE = 4  # floats in the widest load of a thread
CACHE_LINE_BYTES = 128
H100_MULTIPROCESSOR_COUNT = 132
H100_SHARED_BYTES = 227 * 1024  # the most that one block can have
