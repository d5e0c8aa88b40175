"""Follows one frame's instructions, and tells `accesses` and `calls` what each is about to do, and to which objects.

Python does not show a frame's stack, so the mirror keeps what is known of each value on it: variables are looked up in
the frame, and attributes and items are read a second time. An instruction that has no rule consumes its operands.
"""

import builtins
import inspect
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tmajit.tracing.functions import ORIGINAL_GLOBALS
from tmajit.tracing.python_objects import ABSENT, ATOMS, Nature, attempt, is_value, nature_of
from tmajit.tracing.recording.accesses import (
    NEW_FUNCTION,
    Accesses,
    Operand,
    Returns,
    any_of,
    has_followed,
    is_generator,
    known,
)
from tmajit.tracing.recording.bytecode import Instruction, decoded
from tmajit.tracing.recording.calls import Calls
from tmajit.tracing.recording.reflection import chained
from tmajit.tracing.recording.stepping import variables_of

_NULL = Operand()  # what stands in a call for the instance that it lacks
_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul",
    "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip

Rule = Callable[["Mirror", Instruction], Operand | None]
_rules: dict[str, Rule] = {}


def _handles(names: str) -> Callable[[Rule], Rule]:
    """The names are those of every supported Python. A rule takes its operands, and returns any result."""

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


class Mirror:
    def __init__(self, frame: FrameType, accesses: Accesses, calls: Calls) -> None:
        self.frame = frame
        self.returned: list[Any] = []  # by the functions that the latest instruction called
        self._accesses = accesses
        self._reads = accesses.reads
        self._calls = calls
        self._instructions = decoded(frame.f_code)
        self._globals = frame.f_globals.get(ORIGINAL_GLOBALS, frame.f_globals)
        self._stack: list[Operand] = []
        self._latest: Instruction | None = None
        self._result: Operand | None = None
        self._keyword_names: tuple[str, ...] = ()

    def step(self, offset: int) -> None:
        instruction, latest = self._instructions[offset], self._latest
        if instruction is latest:
            return
        if self.returned:
            self._accesses.receive(self._result, self.returned)
            self.returned = []
        if latest and latest.name == "STORE_FAST_LOAD_FAST":  # it may have loaded what it stored
            self._stack[-1] = self._local(latest.argument[1])
        if len(self._stack) != instruction.depth:  # after a jump or an exception
            self._resize(instruction.depth)
        self._latest = instruction
        self._result = _rules.get(instruction.name, Mirror._any_other)(self, instruction)
        if self._result:
            self._stack += [self._result] * (instruction.depth + instruction.growth - len(self._stack))

    @property
    def is_giving_output(self) -> bool:
        return self._result is not None and self._result.returns is Returns.IS_OUTPUT

    def _resize(self, depth: int) -> None:
        del self._stack[depth:]
        while len(self._stack) < depth:
            self._stack.append(Operand())

    def _pop(self, count: int) -> list[Operand]:
        start = max(len(self._stack) - count, 0)
        popped, self._stack[start:] = self._stack[start:], []
        return popped

    def _operands(self, instruction: Instruction) -> list[Operand]:
        """Of an instruction that has one result."""
        return self._pop(1 - instruction.growth)

    def _any_other(self, instruction: Instruction) -> Operand:
        return self._accesses.consumed(*self._pop(max(1 - instruction.growth, 1)))

    @_handles(
        "NOP NOT_TAKEN RESUME PRECALL MAKE_CELL COPY_FREE_VARS JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT "
        "POP_TOP POP_ITER END_FOR POP_EXCEPT DELETE_FAST RETURN_CONST RETURN_GENERATOR LOAD_CLOSURE LOAD_BUILD_CLASS "
        "LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT LOAD_FAST_AND_CLEAR POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE "
        "POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE"
    )
    def _reads_nothing(self, instruction: Instruction) -> None:
        self._resize(instruction.depth + instruction.growth)

    @_handles("PUSH_NULL")
    def _null(self, instruction: Instruction) -> None:
        self._stack.append(_NULL)

    @_handles("COPY")
    def _copy(self, instruction: Instruction) -> None:
        self._stack.append(self._stack[-instruction.number])

    @_handles("SWAP")
    def _swap(self, instruction: Instruction) -> None:
        stack, other = self._stack, -instruction.number
        stack[-1], stack[other] = stack[other], stack[-1]

    @_handles("LOAD_CONST LOAD_SMALL_INT")
    def _constant(self, instruction: Instruction) -> Operand:
        return known(instruction.argument)

    # Variables

    def _local(self, name: str) -> Operand:
        return known(variables_of(self.frame).get(name, ABSENT))

    @_handles("LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW")
    def _load_locals(self, instruction: Instruction) -> None:
        self._stack += map(self._local, instruction.argument if instruction.growth == 2 else [instruction.argument])

    @_handles("LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF")
    def _load_cell(self, instruction: Instruction) -> Operand:
        name, frame = instruction.argument, self.frame
        self._operands(instruction)
        self._reads.uses[name] += 1
        while not frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_back:  # a class's body shows no cells
            frame = frame.f_back
        return known(variables_of(frame).get(name, ABSENT), name)

    @_handles("LOAD_GLOBAL LOAD_NAME")
    def _load_global(self, instruction: Instruction) -> Operand:
        name = instruction.argument
        if instruction.growth == 2:
            self._stack.append(_NULL)
        if instruction.name == "LOAD_NAME" and self.frame.f_locals is not self.frame.f_globals:
            local = self._accesses.item(known(self.frame.f_locals), known(name))
            if local.is_known:
                return local
        self._reads.add_root(self._globals)
        result = self._accesses.entry(self._globals, name)
        if result.is_known:
            return result
        value = self.frame.f_builtins.get(name, ABSENT)
        if getattr(vars(builtins).get(name), "__name__", None) != name:  # one that the user put there
            self._reads.add_root(vars(builtins))
            self._accesses.entry(vars(builtins), name)
        return known(value)

    @_handles(
        "STORE_FAST STORE_FAST_STORE_FAST STORE_FAST_LOAD_FAST STORE_NAME STORE_DEREF DELETE_DEREF STORE_GLOBAL "
        "DELETE_GLOBAL RETURN_VALUE YIELD_VALUE"
    )
    def _store(self, instruction: Instruction) -> Operand:
        if instruction.name.endswith("GLOBAL"):
            for variables in (self._globals, self.frame.f_globals):  # a function without source has a copy
                self._reads.add_root(variables)
                self._reads.may_change(variables)
        elif instruction.name.endswith("DEREF"):
            self._reads.assigned_cells.add(instruction.argument)
        if not instruction.name.startswith("DELETE"):
            self._accesses.release(*self._pop(max(-instruction.growth, 1)))
        return Operand()

    @_handles("IMPORT_NAME")
    def _import(self, instruction: Instruction) -> Operand:
        level, names = (each.value for each in self._pop(2))
        module = attempt(__import__, instruction.argument, self._globals, None, names, level)
        if module is not ABSENT:
            self._reads.add_root(sys.modules)
            self._accesses.entry(sys.modules, module.__name__)
        return known(module)

    # Attributes and items

    @_handles("LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR")
    def _load_attribute(self, instruction: Instruction) -> Operand:
        if instruction.name == "LOAD_SUPER_ATTR":
            function, *arguments = self._pop(3)
            owner = self._calls.call(function, arguments, {})
        else:
            owner = self._stack.pop()
        if len(self._stack) + 2 == instruction.depth + instruction.growth:
            self._stack.append(_NULL)
        return self._accesses.attribute(owner, instruction.argument)

    @_handles("IMPORT_FROM")
    def _import_from(self, instruction: Instruction) -> Operand:
        return self._accesses.attribute(self._stack[-1], instruction.argument)

    @_handles("STORE_ATTR DELETE_ATTR")
    def _store_attribute(self, instruction: Instruction) -> None:
        *values, owner = self._pop(-instruction.growth)
        self._accesses.written(owner)
        self._accesses.release(*values)

    @_handles("BINARY_SUBSCR")
    def _load_item(self, instruction: Instruction) -> Operand:
        return self._accesses.item(*self._pop(2))

    @_handles("BINARY_SLICE")
    def _load_slice(self, instruction: Instruction) -> Operand:
        bounds = self._built(slice, self._pop(2))
        return self._accesses.item(self._stack.pop(), bounds)

    @_handles("STORE_SUBSCR DELETE_SUBSCR")
    def _store_item(self, instruction: Instruction) -> None:
        *values, container, key = self._pop(-instruction.growth)
        self._accesses.written(container)
        self._accesses.hashed(key)
        if type(container.value) in (list, dict) or has_followed(container.value, "__setitem__"):
            self._accesses.release(*values)
        else:
            self._accesses.consumed(*values)

    @_handles("CONTAINS_OP")
    def _contains(self, instruction: Instruction) -> Operand:
        key, container = self._pop(2)
        return self._accesses.contains(container, key)

    @_handles("GET_ITER GET_YIELD_FROM_ITER")
    def _iterate(self, instruction: Instruction) -> Operand:
        iterable = self._stack.pop()
        return iterable if is_generator(iterable) else any_of([self._accesses.items(iterable)], wraps=1)

    @_handles("FOR_ITER SEND")
    def _next(self, instruction: Instruction) -> Operand:
        self._accesses.release(*self._operands(instruction))
        return self._accesses.items(self._stack[-1])

    @_handles("UNPACK_SEQUENCE UNPACK_EX")
    def _unpack(self, instruction: Instruction) -> Operand:
        return self._accesses.items(self._stack.pop())

    @_handles("MATCH_CLASS")
    def _match_class(self, instruction: Instruction) -> Operand:
        subject, class_, keywords = self._pop(3)
        positional = self._accesses.attribute(class_, "__match_args__").value
        names = [*keywords.value, *(positional[: instruction.number] if type(positional) is tuple else ())]
        return any_of([chained(self._accesses, subject, names)], wraps=1)

    @_handles("MATCH_KEYS")
    def _match_keys(self, instruction: Instruction) -> Operand:
        return any_of([self._accesses.items(self._stack[-2])], wraps=1)

    # New objects

    def _built(self, build: Callable[..., object], parts: list[Operand]) -> Operand:
        self._accesses.release(*parts)
        if all(each.is_known for each in parts):
            return known(build(*(each.value for each in parts)))
        return self._accesses.consumed(*parts) if build is slice else any_of(parts, wraps=1)

    @_handles("BUILD_TUPLE")
    def _tuple(self, instruction: Instruction) -> Operand:
        return self._built(lambda *items: items, self._operands(instruction))

    @_handles("BUILD_SLICE")
    def _slice(self, instruction: Instruction) -> Operand:
        return self._built(slice, self._operands(instruction))

    @_handles("BUILD_LIST BUILD_MAP BUILD_CONST_KEY_MAP")
    def _container(self, instruction: Instruction) -> Operand:
        parts = self._operands(instruction)
        self._accesses.release(*parts)
        return any_of(parts, wraps=1)

    @_handles("LIST_APPEND MAP_ADD LIST_EXTEND DICT_UPDATE DICT_MERGE")
    def _extend(self, instruction: Instruction) -> Operand:
        parts = self._pop(-instruction.growth)
        if instruction.name not in ("LIST_APPEND", "MAP_ADD"):
            parts = [self._accesses.items(each) for each in parts]
        self._accesses.release(*parts)
        whole = self._stack[-instruction.number]
        self._stack[-instruction.number] = Operand(source=(whole.origin, any_of(parts).source), wraps=1)
        return self._stack[-instruction.number]

    @_handles("LIST_TO_TUPLE CALL_INTRINSIC_1")
    def _to_tuple(self, instruction: Instruction) -> Operand:
        is_tuple = "LIST_TO_TUPLE" in instruction.name + instruction.text
        return self._stack.pop() if is_tuple else self._any_other(instruction)

    @_handles("MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE")
    def _function(self, instruction: Instruction) -> Operand:
        self._operands(instruction)
        return known(NEW_FUNCTION)

    @_handles("IS_OP")
    def _compare_identities(self, instruction: Instruction) -> Operand:
        self._operands(instruction)
        return Operand()

    @_handles("FORMAT_VALUE FORMAT_SIMPLE BUILD_STRING")
    def _text(self, instruction: Instruction) -> Operand:
        parts = self._operands(instruction)
        is_plain = instruction.name != "FORMAT_VALUE" or not instruction.number
        if is_plain and all(type(each.value) in ATOMS for each in parts):
            return known(attempt(lambda: "".join(format(each.value) for each in parts)))
        return self._accesses.consumed(*parts)

    # Operators and calls

    @_handles(
        "TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE "
        "POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE"
    )
    def _test(self, instruction: Instruction) -> Operand:
        return self._accesses.test(self._stack.pop())

    @_handles("JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP")
    def _test_and_keep(self, instruction: Instruction) -> None:
        self._accesses.test(self._stack[-1])

    @_handles("BINARY_OP")
    def _operate(self, instruction: Instruction) -> Operand:
        if instruction.text == "[]":
            return self._accesses.item(*self._pop(2))
        left, right = self._pop(2)
        name, is_in_place = _OPERATORS.get(instruction.text.removesuffix("=")), instruction.text.endswith("=")
        if is_in_place and left.key and is_value(left.value):
            self._reads.uses[left.key] -= 1  # a counter's old value goes only into its new one
        if is_in_place and type(left.value) is list:
            self._accesses.written(left)
            return any_of([left, self._accesses.items(right)])
        if type(left.value) in ATOMS and type(right.value) in ATOMS:
            return known(attempt(getattr(operator, f"__{name}__"), left.value, right.value))
        result = self._accesses.consumed(left, right)
        if left.is_known and nature_of(left.value) is Nature.PLAIN and has_followed(left.value, f"__{name}__"):
            result.returns = Returns.AS_RESULT
        return result

    @_handles("KW_NAMES")
    def _name_keywords(self, instruction: Instruction) -> None:
        self._keyword_names = self.frame.f_code.co_consts[instruction.number]

    @_handles("CALL CALL_KW")
    def _call(self, instruction: Instruction) -> Operand:
        operands = [each for each in self._operands(instruction) if each is not _NULL]
        names = operands.pop().value if instruction.name == "CALL_KW" else self._keyword_names
        self._keyword_names = ()
        count = len(operands) - len(names)
        callee, *arguments = operands[:count]
        if callee.value is eval or callee.value is exec:  # the code finds this frame's variables in a dict
            self._reads.uses.update(self.frame.f_code.co_freevars)
        if not arguments and (result := self._about_this_frame(callee.value)):
            return result
        return self._calls.call(callee, arguments, dict(zip(names, operands[count:], strict=True)))

    @_handles("CALL_FUNCTION_EX")
    def _call_unpacked(self, instruction: Instruction) -> Operand:
        callee, positional, *named = (each for each in self._operands(instruction) if each is not _NULL)
        some = self._accesses.items(positional)
        arguments = list(map(known, positional.value)) if type(positional.value) in (tuple, list) else [some, some]
        return self._calls.call(callee, arguments, {"": self._accesses.items(named[0])} if named else {})

    def _about_this_frame(self, function: object) -> Operand | None:
        code = self.frame.f_code
        if function is globals:
            self._reads.add_root(self._globals)
            return known(self._globals)
        if function is locals or function is vars:
            self._reads.uses.update(code.co_freevars)
            return Operand(source=tuple(variables_of(self.frame).values()), wraps=1)
        if function is super and code.co_argcount:
            return self._calls.call(known(super), [self._local("__class__"), self._local(code.co_varnames[0])], {})
        return None
