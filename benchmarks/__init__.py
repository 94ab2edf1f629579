"""Speed and memory against eager PyTorch and Inductor. Run `python -m benchmarks --help`."""
