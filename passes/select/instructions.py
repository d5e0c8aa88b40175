"""Each copy becomes TMA or a thread copy, and each dot gets the target's instruction."""

from tmajit.ir.core import Kernel
from tmajit.passes.choices import target_of
from tmajit.passes.select.joints import join_loads
from tmajit.passes.select.selector import Selector
from tmajit.passes.select.tensor_memory import TensorMemorySelector


def select(kernel: Kernel) -> Kernel:
    target = target_of(kernel)
    return (TensorMemorySelector if target.tmem_columns else Selector)(join_loads(kernel), target).run()
