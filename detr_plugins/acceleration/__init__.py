"""Making a model fast: the execution plan, its self-check, CUDA graphs and the tuned steps."""
