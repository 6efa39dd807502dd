"""What the end-to-end tests share. Start with `Node`, which the `node` fixture gives."""

from .cuda import CudaError
from .node import Node
from .paths import APPS, BUILD, GPUSHARE, NVIDIA, ROOT, SHIM
from .process import Process, wait_until
from .puppet import OUT, Puppet, PuppetDied
from .sim import GIB, MIB, PAGE, GpuSpec, Machine
from .tools import compile_app, need, need_nvidia, need_pid_namespace

__all__ = [
    "APPS",
    "BUILD",
    "GIB",
    "GPUSHARE",
    "MIB",
    "NVIDIA",
    "OUT",
    "PAGE",
    "ROOT",
    "SHIM",
    "CudaError",
    "GpuSpec",
    "Machine",
    "Node",
    "Process",
    "Puppet",
    "PuppetDied",
    "compile_app",
    "need",
    "need_nvidia",
    "need_pid_namespace",
    "wait_until",
]
