"""Reads the values that are typed on a command line. Text is true, so a word becomes text only where that is meant."""

import ast
import difflib
import math
import re
from types import ModuleType, NoneType

import numpy as np

import tmajit as tj
from tmajit.ir import dtypes as dt
from tmajit.runtime.arguments.parameters import Parameters

ARGUMENT_FORMS = "'bf16[4096,4096]', 'f32[64,32].T', a .npy file, a number, True, False or None"

_TENSOR = re.compile(r"(?P<dtype>\w+)\[(?P<shape>[\d,]*)\](?::(?P<strides>[-\d,]+))?(?:\+(?P<offset>\d+))?(?P<t>\.T)?")
_WORD = re.compile(r"[^\W\d][\w.-]*")
_NAMED_VALUES = {"true": True, "false": False, "none": None, "inf": math.inf, "infinity": math.inf, "nan": math.nan}
_OTHER_SPELLINGS = ("yes", "no", "y", "n", "t", "f", "on", "off", "null", "nil", "enabled", "disabled")
_TYPO_LIKENESS = 0.75  # "ture" is that much like "true"

Value = tj.TensorSpec | np.ndarray | int | float | None


def literal(text: str) -> object:
    """A Python literal, in which true, false, none, inf and nan may have any letter case. Else raises ValueError."""

    class Named(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(_NAMED_VALUES[node.id.lower()]) if node.id.lower() in _NAMED_VALUES else node

    try:
        return ast.literal_eval(Named().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(text) from None


def argument(word: str) -> Value:
    """A run-time value."""
    if word.lower().endswith(".npy"):
        try:
            return np.load(word, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise tj.ArgumentError(f"{word} cannot be read: {error}", fix="write it with numpy.save") from None
    tensor = _TENSOR.fullmatch(word.replace(" ", ""))
    try:
        if tensor is not None:
            strides = _numbers(tensor["strides"]) if tensor["strides"] else None
            spec = tj.TensorSpec(_numbers(tensor["shape"]), tensor["dtype"], strides, int(tensor["offset"] or 0))
            return spec.T if tensor["t"] else spec
        value = literal(word)
        if isinstance(value, int | float | None):
            return value
    except ValueError:
        pass
    raise tj.ArgumentError(f"{word!r} is not an argument", fix=f"write it like {ARGUMENT_FORMS}")


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.removesuffix(",").split(",")] if text else []


def constant(name: str, text: str, parameters: Parameters, module: ModuleType) -> object:
    """A literal, a dtype, a name from the kernel's file or from tmajit (as `tj.exp`), or text.

    The constant's annotation, or else its default, says which of them it may be.
    """
    types = (parameters.annotated_types(name) - {object, NoneType}) or {parameters.default_type(name)}
    is_untyped, takes_text = types <= {object, NoneType}, any(issubclass(kind, str) for kind in types)

    def refusal(expected: str) -> tj.ArgumentError:
        fix = f"correct it; to give text, put it in quotes, as in \"{name}='{text}'\""
        if types == {bool}:
            fix = "give one of them, or annotate the constant with all the types that it takes"
        return tj.ArgumentError(f"{name} takes {expected}, got {text!r}", fix=fix)

    if takes_text and text == parameters.constants[name]:
        return text
    try:
        value = literal(text)
    except ValueError:
        if text.startswith("tj.") and text[3:] in tj.__all__:
            value = getattr(tj, text[3:])
        elif types != {str} and (text in dt.BY_NAME or text in vars(module)):
            value = dt.BY_NAME.get(text) or vars(module)[text]
        elif takes_text or (is_untyped and _is_surely_text(text)):
            value = text
        else:
            raise refusal(_described(types)) from None
    if types == {str} and value is None and text != "None":
        raise refusal("text or None, and this could be either")
    if types == {bool} and not (isinstance(value, int | np.bool_ | None) and value in (0, 1, None)):
        raise refusal(_described(types))
    return value


def _is_surely_text(text: str) -> bool:
    """As opposed to a number, a tuple or a truth value that was typed wrongly."""
    word = text.lower()
    is_typo = difflib.get_close_matches(word, ("true", "false", "none"), cutoff=_TYPO_LIKENESS)
    return bool(_WORD.fullmatch(text)) and not text.startswith("tj.") and word not in _OTHER_SPELLINGS and not is_typo


def _described(types: set[type]) -> str:
    if types == {bool}:
        return "True or False"
    if types <= {int, float}:
        return "a number"
    return "a Python literal, a dtype, or a name from the kernel's file or from tmajit"
