"""Holds a kernel to the writes that its operator declares."""

from collections.abc import Callable

from tmajit.backends.cuda.driver import Device
from tmajit.ir.errors import ArgumentError
from tmajit.ir.hardware.targets import Target
from tmajit.ir.host_program import HostProgram
from tmajit.runtime.arguments.call import Call
from tmajit.runtime.launch.dispatch import Dispatcher
from tmajit.runtime.launch.executable import Executable


class DeclaredWrites(Dispatcher):
    """Refuses a kernel that writes more than PyTorch was told, since torch.compile would drop or reorder the write."""

    def __init__(
        self, kernel: Dispatcher, declared: set[str], check: Callable[[HostProgram], None] | None = None
    ) -> None:
        super().__init__(kernel._parameters)
        self._kernel = kernel
        self._declared = declared
        self._check = check

    def _default_target(self) -> str:
        return self._kernel._default_target()

    def _select(self, call: Call, target: Target, device: Device | None) -> Executable:
        executable = self._kernel._select(call, target, device)
        for name in (call.names[index] for index in executable.written):
            if name not in self._declared:
                raise ArgumentError(
                    f"{call.kernel} writes {name!r}, which its PyTorch operator does not declare",
                    fix="name it in torch_op's outputs or mutates",
                )
        if self._check:
            self._check(executable.host)
        return executable
