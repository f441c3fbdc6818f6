"""A mock GPU: torch's CUDA dispatch, allocator, graph capture, Triton and Inductor run, but kernels do nothing.

It shows illegal calls in a capture, host-device synchronizations, launches, memory and the sizes that
miss compiled code. It cannot show values, which are all zero, or the time that kernels take.
"""
