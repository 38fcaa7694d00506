"""The null GPU: a stub of CUDA, cuBLAS and NCCL under which a script takes its real GPU path on a machine with none.

Kernels are counted and never run, and device times are modelled. `docs/development.md` says what it can tell.
"""
