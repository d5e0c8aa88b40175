"""The native code that all kernels share: it finds the launcher for a frame, and takes a call straight from Python.

    select(table, frame, hint, context, device, outputs)   the number of the first entry that admits the frame, or -1
    enter(door, (table, args), 2)                          a METH_FASTCALL function; see `_Door`

A table is a `Table` and then the address of each `Entry`. `hint` is a hash of all but the frame's addresses. A
`context` of 0 means the calling thread's. Both functions hold the GIL.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tmajit.backends.host import frames
from tmajit.backends.host.code import BYTES_START, Code, Word, module

HINTS = 256  # each is a hash and the number of the entry that won for it, so its preferences need no second test
_MIXER = 0x1E3779B97F4A7C15
MAX_FRAME_WORDS = 256
MAX_OUTPUTS = 128
MAX_ALLOCATIONS = 16

PYTHON_FUNCTIONS = (
    "Py_IncRef",
    "Py_DecRef",
    "PyErr_Clear",
    "PyErr_Occurred",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyFloat_AsDouble",
    "PyLong_AsLongLong",
    "PyLong_AsLongLongAndOverflow",
    "PyLong_FromLongLong",
    "PyObject_GetAttr",
    "PyObject_Vectorcall",
    "PyTuple_GetItem",
    "PyTuple_New",
    "PyTuple_SetItem",
    "PyTuple_Size",
)
PYTHON_OBJECTS = (None, True, False, NotImplemented, int, float)

_TYPE_WORD = object.__basicsize__ // 8 - 1  # of a PyObject
# DLTensor: its words, and the bytes at which its ints lie.
_VIEW_WORDS, _DATA, _SHAPE, _STRIDES, _BYTE_OFFSET = 6, 0, 3, 4, 5
_DEVICE_TYPE, _DEVICE_ID, _RANK, _DTYPE = 8, 12, 16, 20


class Entry(NamedTuple):
    """One launcher, on one device. The fields from `guards` on serve `enter`; a list is a count and then words."""

    admit: int
    launch: int
    data: int
    context: int
    device: int
    guards: int = 0  # a function, if there is anything to guard
    stream: int = 0  # a function
    fail: int = 0  # a function that raises for a status of `launch`
    written: int = 0  # a list of arguments
    allocations: int = 0  # a list with each one's rank and then its dtype object
    results: int = 0  # a list of buffers
    returns_tuple: int = 0


class Library(NamedTuple):
    """What `enter` needs of an array library, as the addresses of C functions and the ids of Python objects."""

    tensor_type: int
    parameter_type: int
    device_type: int  # DLPack's
    view: int  # int (PyObject *, DLTensor *)
    handle_offset: int  # from a tensor's id to what the next two take
    storage_bytes: int  # int (handle, int64 *)
    storage_offset: int  # the same
    is_negated: int  # (tensor)
    requires_grad: int  # the name of the attribute
    is_grad_enabled: int  # ()
    is_tracing: int  # ()
    forward_mode: int  # an object, with the attribute below
    forward_level: int
    mark_written: int  # ((tensor,))
    empty: int  # (sizes, strides, dtype)


class Table(NamedTuple):
    size: int
    hints: int
    current_context: int  # cuCtxGetCurrent
    is_forked: int  # the address of a word


DOOR_FIELDS = ("select", *Library._fields, *PYTHON_FUNCTIONS, *map(repr, PYTHON_OBJECTS))


def source() -> str:
    return module(_select(), _Door().text())


def _field(entry: Word, name: str) -> Word:
    return entry[Entry._fields.index(name)]


def _entry(table: Word, number: Word) -> Word:
    return table[number + len(Table._fields)]


def _select() -> str:
    code = Code("select", 6)
    table, frame, hint, context, device, outputs = code.parameters
    size, hints, current_context, is_forked = (table[index] for index in range(len(Table._fields)))
    code.leave_if(is_forked[0], -1)
    wanted = code.stacked([context])
    with code.when(context.equals(0)):
        code.leave_if(current_context(wanted, returns="i32"), -1)
    slot = hints.at((hint * _MIXER >> 48 & HINTS - 1) * 2)

    def try_entry(number: Word, *, is_choosy: bool) -> None:
        entry = _entry(table, number)
        is_here = _field(entry, "context").equals(wanted[0]) & _field(entry, "device").equals(device)
        with (
            code.when(is_here),
            code.when(_field(entry, "admit")(_field(entry, "data"), frame, outputs, int(is_choosy))),
        ):
            slot[0], slot[1] = hint, number + 1
            code.leave(number)

    with code.when(slot[0].equals(hint) & (slot[1] > 0)):
        try_entry(slot[1] - 1, is_choosy=False)
    with code.loop(size) as number:
        try_entry(number, is_choosy=True)
    return code.finished(-1)


class _Door:
    """Reads the arguments, selects, allocates, launches and returns the kernel's result.

    Whatever is out of the ordinary makes it return NotImplemented with nothing done: Python then takes the call, and
    finds the reason. The launch runs without the GIL, since the driver may wait for a callback that needs it.
    """

    def __init__(self) -> None:
        self.code = code = Code("enter", 3)
        door, pair, _ = code.parameters
        self._record = door + BYTES_START
        self.table, self.args = pair[0] + BYTES_START, pair[1]
        self.frame, self.view = code.stack(MAX_FRAME_WORDS), code.stack(_VIEW_WORDS)
        self.made, self.addresses = code.stack(MAX_ALLOCATIONS), code.stack(MAX_ALLOCATIONS)
        # Variables, of one word each.
        self.made_count, self.end, self.hint, self.device = (code.stacked([first]) for first in (0, 0, 0, -1))

    def __getitem__(self, name: object) -> Word:
        return self._record[DOOR_FIELDS.index(name if isinstance(name, str) else repr(name))]

    def text(self) -> str:
        code, outputs = self.code, self.code.stack(MAX_OUTPUTS)
        self.miss_if(self.is_not_false(self.call(self["is_tracing"])))
        level = self["PyObject_GetAttr"](self["forward_mode"], self["forward_level"])
        self.miss_if(level.equals(0))
        self.miss_if(self.taken_int(level) > -1)
        records_gradients = self.is_not_false(self.call(self["is_grad_enabled"]))
        arity = self["PyTuple_Size"](self.args)
        with code.loop(arity) as index:
            self.read(self.argument(index), records_gradients)
        number = self["select"](self.table, self.frame, self.hint[0], 0, self.device[0], outputs)
        self.miss_if(number < 0)
        entry = _entry(self.table, number)
        with code.when(_field(entry, "guards")):
            holds = self.checked(self.call(_field(entry, "guards")))
            self.release(holds)
            self.miss_if(holds.differs(self[True]))
        self.allocate(_field(entry, "allocations"), outputs)
        self.launch(entry)
        return code.finished(self.result(entry, arity))

    def argument(self, index: Word) -> Word:
        return self["PyTuple_GetItem"](self.args, index)

    def call(self, function: Word, *args: Word) -> Word:
        return self["PyObject_Vectorcall"](function, self.code.stacked(args), len(args), 0)

    def release(self, reference: Word) -> None:
        self["Py_DecRef"](reference, returns="void")  # which takes a null too

    def retained(self, reference: Word) -> Word:
        self["Py_IncRef"](reference, returns="void")
        return reference

    def is_not_false(self, answer: Word) -> Word:
        self.miss_if(answer.equals(0))
        self.release(answer)
        return answer.differs(self[False])

    def taken_int(self, number: Word) -> Word:
        value = self["PyLong_AsLongLong"](number)
        self.release(number)
        return value

    def release_allocations(self) -> None:
        with self.code.loop(self.made_count[0]) as index:
            self.release(self.made[index])

    def miss_if(self, condition: Word) -> None:
        with self.code.when(condition):
            self.miss()

    def miss(self) -> None:
        self["PyErr_Clear"](returns="void")
        self.code.leave(self.retained(self[NotImplemented]))

    def checked(self, reference: Word) -> Word:
        """Passes on the exception if it is null."""
        with self.code.when(reference.equals(0)):
            self.release_allocations()
            self.code.leave(0)
        return reference

    @contextmanager
    def writing(self, tag: Word | int, rank: Word | int = 0) -> Iterator[Word]:
        """Yields the place of the next argument in the frame."""
        start = self.end[0]
        end = start + rank * 2 + frames.HEAD_WORDS
        self.miss_if(end > MAX_FRAME_WORDS)
        place = self.frame.at(start)
        place[1] = tag
        self.mix(tag)
        yield place
        self.end[0] = end

    def mix(self, word: Word | int) -> None:
        self.hint[0] = (self.hint[0] ^ self.hint[0] >> 29) * _MIXER + word

    def read(self, value: Word, records_gradients: Word) -> None:
        code, kind, before = self.code, value[_TYPE_WORD], self.end[0]
        with code.when(kind.equals(self["tensor_type"]) | kind.equals(self["parameter_type"])):
            with code.when(records_gradients):
                self.miss_if(self.is_not_false(self["PyObject_GetAttr"](value, self["requires_grad"])))
            self.read_tensor(value)
        is_tensor = self.end[0].differs(before)
        with code.when(value.equals(self[None])), self.writing(frames.NONE) as place:
            place[0] = 0
        with code.when(value.equals(self[True]) | value.equals(self[False])), self.writing(frames.BOOL) as place:
            place[0] = value.equals(self[True])
        with code.when(kind.equals(self[int])), self.writing(frames.INT) as place:
            overflow = code.stacked([0])
            place[0] = self["PyLong_AsLongLongAndOverflow"](value, overflow)
            self.miss_if(overflow[0])
        with code.when(kind.equals(self[float])), self.writing(frames.FLOAT) as place:
            place[0] = self["PyFloat_AsDouble"](value, returns="double")
        self.miss_if(self.end[0].equals(before))
        self.mix(is_tensor.select(0, self.frame[before]))

    def read_tensor(self, tensor: Word) -> None:
        code, view = self.code, self.view
        self.miss_if(self["view"](tensor, view, returns="i32"))
        device, known = view.load_int(_DEVICE_ID), self.device[0]
        self.miss_if(view.load_int(_DEVICE_TYPE).differs(self["device_type"]) | (known > -1) & known.differs(device))
        self.device[0] = device
        self.miss_if(self.is_not_false(self.call(self["is_negated"], tensor)))
        rank, dtype, address = view.load_int(_RANK), view.load_int(_DTYPE), view[_DATA] + view[_BYTE_OFFSET]
        self.miss_if((rank > 0) & view[_STRIDES].equals(0))
        span, is_empty = code.stacked([1]), code.stacked([0])
        with self.writing((dtype << frames.DTYPE_SHIFT) + rank + frames.ARRAY, rank) as place:
            place[0] = address
            with code.loop(rank) as axis:
                size, stride = view[_SHAPE][axis], view[_STRIDES][axis]
                place[axis + frames.HEAD_WORDS], place[axis + rank + frames.HEAD_WORDS] = size, stride
                span[0], is_empty[0] = span[0] + (size - 1) * stride, is_empty[0] | size.equals(0)
                self.mix(size * _MIXER + stride)
        with code.when(is_empty[0].equals(0)):  # its storage may have been freed or shrunk under it
            handle, stored, skipped = tensor + self["handle_offset"], code.stack(1), code.stack(1)
            self.miss_if(self["storage_bytes"](handle, stored, returns="i32"))
            self.miss_if(self["storage_offset"](handle, skipped, returns="i32"))
            itemsize = (dtype >> 8 & 0xFF) >> 3
            self.miss_if(address.equals(skipped[0] * itemsize) | ((skipped[0] + span[0]) * itemsize > stored[0]))

    def tuple_of(self, words: Word, count: Word) -> Word:
        made = self.checked(self["PyTuple_New"](count))
        with self.code.loop(count) as index:
            self["PyTuple_SetItem"](made, index, self.checked(self["PyLong_FromLongLong"](words[index])), returns="i32")
        return made

    def allocate(self, allocations: Word, outputs: Word) -> None:
        code, view, rest = self.code, self.view, self.code.stacked([outputs])
        with code.loop(allocations[0]) as index:
            rank, dtype, first = allocations[index * 2 + 1], allocations[index * 2 + 2], rest[0]
            sizes, strides = self.tuple_of(first, rank), self.tuple_of(first.at(rank), rank)
            rest[0] = first.at(rank * 2)
            tensor = self.call(self["empty"], sizes, strides, dtype)
            self.release(sizes)
            self.release(strides)
            self.made[index] = self.checked(tensor)
            self.made_count[0] = index + 1
            # The library allocates on its own current device, which need not be the driver's.
            failed = self["view"](tensor, view, returns="i32")
            with code.when(failed | view.load_int(_DEVICE_ID).differs(self.device[0])):
                self["PyErr_Clear"](returns="void")
                self.release_allocations()
                self.miss()
            self.addresses[index] = view[_DATA] + view[_BYTE_OFFSET]

    def launch(self, entry: Word) -> None:
        code, written = self.code, _field(entry, "written")
        with code.when(written[0]):
            tensors = self.checked(self["PyTuple_New"](written[0]))
            with code.loop(written[0]) as index:
                self["PyTuple_SetItem"](tensors, index, self.retained(self.argument(written[index + 1])), returns="i32")
            answer = self.call(self["mark_written"], tensors)
            self.release(tensors)
            self.release(self.checked(answer))
        stream = self.taken_int(self.checked(self.call(_field(entry, "stream"))))
        self.checked(self["PyErr_Occurred"]().equals(0))
        thread = self["PyEval_SaveThread"]()
        status = _field(entry, "launch")(_field(entry, "data"), self.frame, self.addresses, stream)
        self["PyEval_RestoreThread"](thread, returns="void")
        with code.when(status):
            number = self.checked(self["PyLong_FromLongLong"](status))
            self.release_allocations()
            raised = self.call(_field(entry, "fail"), number)
            self.release(number)
            code.leave(raised)

    def result(self, entry: Word, arity: Word) -> Word:
        code, results, returned = self.code, _field(entry, "results"), self.code.stack(1)

        def buffer(index: Word | int) -> Word:
            number, found = results[index + 1], code.stack(1)
            with code.when(number < arity):
                found[0] = self.argument(number)
            with code.when(arity <= number):
                found[0] = self.made[number - arity]
            return self.retained(found[0])

        is_tuple = _field(entry, "returns_tuple")
        with code.when(is_tuple):
            returned[0] = made = self.checked(self["PyTuple_New"](results[0]))
            with code.loop(results[0]) as index:
                self["PyTuple_SetItem"](made, index, buffer(index), returns="i32")
        with code.when(is_tuple.equals(0) & (results[0] > 0)):
            returned[0] = buffer(0)
        with code.when(is_tuple.equals(0) & results[0].equals(0)):
            returned[0] = self.retained(self[None])
        self.release_allocations()
        return returned[0]
