"""Tells an observer of each instruction that this thread is about to run, in the frames that the observer picks.

Debuggers, profilers and coverage tools that are running keep their events.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, Protocol

from tmajit.language.core.code_origin import is_followable


class Observer(Protocol):
    missed_steps: bool

    def enter(self, frame: FrameType) -> bool:
        """A frame starts or resumes. Returns whether to pick it."""

    def step(self, frame: FrameType, offset: int) -> None: ...

    def leave(self, frame: FrameType, value: object) -> None:
        """A frame returns, yields or, with None for a value, raises."""


if sys.version_info >= (3, 12):
    _EVENTS = sys.monitoring.events
    _TOOL_NUMBERS = (4, 3, 5, 2, 1, 0)  # the first two are set aside for no one

    class _Monitor:
        """Events are switched on for the whole process, while any thread has an observer."""

        def __init__(self) -> None:
            self._observers: dict[int, list[Observer | None]] = {}  # by thread, innermost last
            self._tool: int | None = None
            self._picked: dict[int, CodeType] = {}
            self._lock = threading.Lock()

        def start(self, observer: Observer) -> None:
            with self._lock:
                if self._tool is None:
                    self._switch_on()
                self._observers.setdefault(threading.get_ident(), []).append(observer)
                observer.missed_steps |= self._tool is None
                self._listen()

        def stop(self) -> None:
            with self._lock:
                self._observers[threading.get_ident()].pop()
                self._keep_threads(lambda thread: bool(self._observers[thread]))

        def pause(self) -> Callable[[], object]:
            observers = self._observers.get(threading.get_ident(), [])

            def resume() -> None:
                with self._lock:
                    observers.pop()
                    self._listen()

            with self._lock:
                observers.append(None)
                self._listen()
            return resume

        def _listen(self) -> None:
            """While all are paused, the libraries that our own work calls run with no callback."""
            if self._tool is not None:
                is_needed = any(observers[-1] for observers in self._observers.values())
                for event in (_EVENTS.PY_START, _EVENTS.PY_RESUME):
                    sys.monitoring.register_callback(self._tool, event, self._on_start if is_needed else None)

        def after_fork(self) -> None:
            self._lock = threading.Lock()
            self._keep_threads(lambda thread: thread == threading.get_ident())

        def _switch_on(self) -> None:
            self._tool = next((number for number in _TOOL_NUMBERS if not sys.monitoring.get_tool(number)), None)
            if self._tool is None:
                return
            sys.monitoring.use_tool_id(self._tool, "tmajit")
            for event, callback in (
                (_EVENTS.PY_THROW, self._on_throw),
                (_EVENTS.INSTRUCTION, self._on_instruction),
                (_EVENTS.PY_RETURN, self._on_return),
                (_EVENTS.PY_YIELD, self._on_return),
                (_EVENTS.PY_UNWIND, self._on_unwind),
            ):
                sys.monitoring.register_callback(self._tool, event, callback)
            everywhere = _EVENTS.PY_START | _EVENTS.PY_RESUME | _EVENTS.PY_THROW | _EVENTS.PY_UNWIND
            sys.monitoring.set_events(self._tool, everywhere)

        def _keep_threads(self, keeps: Callable[[int], bool]) -> None:
            self._observers = {thread: each for thread, each in self._observers.items() if keeps(thread)}
            if self._observers or self._tool is None:
                return
            sys.monitoring.set_events(self._tool, 0)
            while self._picked:
                sys.monitoring.set_local_events(self._tool, self._picked.popitem()[1], 0)
            sys.monitoring.free_tool_id(self._tool)
            self._tool = None

        def _current(self) -> Observer | None:
            observers = self._observers.get(threading.get_ident())
            return observers[-1] if observers else None

        def _enter(self, frame: FrameType) -> bool:
            """Returns False if this code is of no use to any observer."""
            observer, code = self._current(), frame.f_code
            if not is_followable(frame.f_globals):
                return False
            if observer and self._tool is not None and observer.enter(frame) and id(code) not in self._picked:
                events = _EVENTS.INSTRUCTION | _EVENTS.PY_RETURN | _EVENTS.PY_YIELD
                sys.monitoring.set_local_events(self._tool, code, events)
                self._picked[id(code)] = code
            return True

        def _on_start(self, _code: CodeType, _offset: int) -> object:
            return None if self._enter(sys._getframe(1)) else sys.monitoring.DISABLE

        def _on_throw(self, _code: CodeType, _offset: int, _exception: BaseException) -> None:
            self._enter(sys._getframe(1))

        def _on_instruction(self, _code: CodeType, offset: int) -> None:
            if (observers := self._observers.get(threading.get_ident())) and (observer := observers[-1]):
                observer.step(sys._getframe(1), offset)

        def _on_return(self, _code: CodeType, _offset: int, value: object) -> None:
            if observer := self._current():
                observer.leave(sys._getframe(1), value)

        def _on_unwind(self, _code: CodeType, _offset: int, _exception: BaseException) -> None:
            if observer := self._current():
                observer.leave(sys._getframe(1), None)

    _monitor = _Monitor()
    pause = _monitor.pause
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_monitor.after_fork)

    @contextmanager
    def observed(observer: Observer) -> Iterator[None]:
        _monitor.start(observer)
        try:
            yield
        finally:
            _monitor.stop()

    def variables_of(frame: FrameType) -> Mapping[str, Any]:
        return frame.f_locals

else:
    _Hook = Callable[..., Any]

    class _Tracing:
        """A thread has one trace function, so this one passes the events on to the one that it displaces."""

        def __init__(self, observer: Observer) -> None:
            self._observer = observer
            self._passed_over: dict[int, object] = {}  # globals
            self.displaced = sys.gettrace()

        def on_call(self, frame: FrameType, event: str, argument: object) -> _Hook | None:
            if id(frame.f_globals) in self._passed_over and not self.displaced:  # most calls, so it has to be quick
                return None
            other = self.displaced and self._pass_on(self.displaced, frame, event, argument)
            if not is_followable(frame.f_globals):
                self._passed_over[id(frame.f_globals)] = frame.f_globals
                return other
            if not self._observer.enter(frame):
                return other
            frame.f_trace_opcodes = True

            def on_event(frame: FrameType, event: str, argument: object) -> None:
                nonlocal other
                if event == "opcode":
                    self._observer.step(frame, frame.f_lasti)
                    return
                if event == "return":
                    self._observer.leave(frame, argument)
                    frame.f_trace_opcodes, frame.f_trace = False, None  # a generator may outlive the observer
                if other:
                    own = frame.f_trace
                    other = self._pass_on(other, frame, event, argument) or other
                    frame.f_trace = own

            return on_event

        def _pass_on(self, hook: _Hook, frame: FrameType, event: str, argument: object) -> _Hook | None:
            result = hook(frame, event, argument)
            if sys.gettrace() != self.on_call:  # tools install and remove themselves as they go
                self.displaced = sys.gettrace()
                sys.settrace(self.on_call)
            return result

    @contextmanager
    def observed(observer: Observer) -> Iterator[None]:
        tracing = _Tracing(observer)
        sys.settrace(tracing.on_call)
        try:
            yield
        finally:
            if sys.gettrace() == tracing.on_call:
                sys.settrace(tracing.displaced)
            else:  # by `breakpoint()`, or by an exception in the observer
                observer.missed_steps = True
                sys.settrace(sys.gettrace() or tracing.displaced)

    def pause() -> Callable[[], object]:
        tracing = getattr(hook := sys.gettrace(), "__self__", None)
        if not isinstance(tracing, _Tracing) or tracing.displaced:
            return lambda: None
        sys.settrace(None)
        return functools.partial(sys.settrace, hook)

    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))

    def variables_of(frame: FrameType) -> Mapping[str, Any]:
        """Python would write this copy back when the trace function ends, over what other threads assign meanwhile."""
        variables = frame.f_locals
        _write_back(frame, 0)
        return variables
