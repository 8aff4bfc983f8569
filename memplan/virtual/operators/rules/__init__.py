"""One small rule for each operator whose CUDA kernel uses memory differently from its meta kernel.

Each follows allocations recorded on a real GPU; `benchmarks/kernels/cases.py` lists the programs.
Every file here is loaded.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
