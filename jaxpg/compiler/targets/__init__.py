"""One package for each platform, with its `Target` classes and its `KernelBuilder`."""
