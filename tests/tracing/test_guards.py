"""A trace is made again when Python state that it read has changed, and only then."""

import collections
import configparser
import contextlib
import dataclasses
import enum
import functools
import gc
import importlib
import io
import logging
import os
import random
import sys
import threading
import tracemalloc
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
from language.support import interpret, refused, traced

import tmajit as tj

VARIABLE = "TMAJIT_TEST_SETTING"
MODULES = "array contextvars copy ctypes decimal itertools json math operator pickle sqlite3 subprocess"


class Plain:
    shared = 1

    def __init__(self, value=1):
        self.value = value
        self.other = 0

    @property
    def doubled(self):
        return 2 * self.value

    def method(self):
        return self.value

    @classmethod
    def of_class(cls):
        return cls.shared

    def __call__(self):
        return self.value

    def __rmul__(self, factor):
        return factor * self.value

    def __float__(self):
        return float(self.value)

    def __iter__(self):
        yield self.value

    def __enter__(self):
        return self.value

    def __exit__(self, *exception):
        pass


class Derived(Plain):
    def method(self):
        return super().method() + super().shared

    @functools.cached_property
    def cached(self):
        return self.value


class Slotted:
    __slots__ = ("other", "value")
    __match_args__ = ("value",)

    def __init__(self, value=1):
        self.value = value


class Forwarding:
    def __init__(self):
        self.table = {"value": 1}

    def __getattr__(self, name):
        try:
            return self.table[name]
        except KeyError:
            raise AttributeError(name) from None


class Intercepting(Plain):
    def __getattribute__(self, name):
        return super().__getattribute__(name)


class Descriptor:
    def __get__(self, instance, owner):
        return instance.value


class Described(Plain):
    indirect = Descriptor()


@dataclasses.dataclass
class Record:
    value: int = 1


class Mode(enum.Enum):
    ONE = 1
    TWO = 2


def by_keyword(*, value=1):
    return value


def by_position(value=1):
    return value


def matched(subject):
    match subject:
        case {"value": value} | Slotted(value) | [value]:
            return value


def entered(manager):
    with manager as value:
        return value


def caught(table):
    try:
        return table["missing"]
    except KeyError:
        return table["value"]


def imported():
    from tmajit_test_settings import value

    return value


def parsed():
    parser = configparser.ConfigParser()
    parser.read_dict({"part": {"value": 1}})
    return parser


def module_with_a_hook():
    module = types.ModuleType("lazy")
    module.table = {"value": 1}
    module.__getattr__ = lambda name: module.table[name]
    return module


def allow_tf32(stack, settings):
    stack.callback(setattr, settings, "allow_tf32", settings.allow_tf32)
    settings.allow_tf32 = True


def default_to_float64(stack, torch):
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float64)


def entered_file(path):
    with open(path) as file:
        return file.read()


# What `s` is, an expression that reads it, a statement that changes what that gives, and one that does not.
ATTRIBUTES = [
    ("Plain()", "s.value", "s.value = 2", "s.other = 1"),
    ("Plain()", "s.doubled", "s.value = 2", "s.other = 1"),
    ("Plain()", "s.method()", "s.value = 2", "s.other = 1"),
    ("Plain()", "s.method()", "s.method = lambda: 2", "s.other = 1"),
    ("Plain()", "s.method()", "patch.setattr(Plain, 'method', lambda self: 2)", ""),
    ("Plain()", "s()", "patch.setattr(Plain, '__call__', lambda self: 2)", ""),
    ("Plain()", "s.doubled", "patch.setattr(Plain, 'doubled', 7)", ""),
    ("Plain()", "s.shared", "s.shared = 2", ""),
    ("Plain()", "s.of_class()", "patch.setattr(Plain, 'shared', 2)", "s.value = 2"),
    ("Plain()", "type(s).shared", "patch.setattr(Plain, 'shared', 2)", ""),
    ("Plain()", "int(isinstance(s, Derived))", "s.__class__ = Derived", ""),
    ("None", "Derived().shared", "patch.setattr(Plain, 'shared', 2)", ""),
    ("Derived()", "s.method()", "patch.setattr(Plain, 'shared', 2)", ""),
    ("Derived()", "s.method()", "patch.setattr(Plain, 'method', lambda self: 5)", ""),
    ("Derived()", "s.cached", "del s.cached; s.value = 2", ""),
    ("Plain()", "3 * s", "s.value = 2", "s.other = 1"),
    ("Plain()", "math.sqrt(s)", "s.value = 4", "s.other = 1"),
    ("Plain()", "max(s)", "s.value = 2", "s.other = 1"),
    ("Plain()", "entered(s)", "s.value = 2", ""),
    ("Plain(Plain())", "Plain(s).value.value.value", "s.value.value = 2", ""),
    ("Plain()", "types.SimpleNamespace(inner=s).inner.value", "s.value = 2", "s.other = 1"),
    ("Plain()", "getattr(s, 'val' + 'ue'[:2].lower())", "s.value = 2", "s.other = 1"),
    ("Plain()", "getattr(s, f'{\"val\"}ue')", "s.value = 2", "s.other = 1"),
    ("Plain()", "getattr(s, ''.join(['val', 'ue']))", "s.value = 2", ""),
    ("Plain()", "getattr(s, ''.join(['sha', 'red']))", "patch.setattr(Plain, 'shared', 2)", ""),
    ("Plain()", "getattr(s, 'optional', 1)", "s.optional = 2", "s.other = 1"),
    ("Plain()", "int(hasattr(s, 'optional'))", "s.optional = 2", "s.other = 1"),
    ("Plain()", "vars(s)['value']", "s.value = 2", "s.other = 1"),
    ("Plain()", "sum(s.__dict__.values())", "s.extra = 2", ""),
    ("Plain(Plain())", "operator.attrgetter('value.value')(s)", "s.value.value = 2", "s.other = 1"),
    ("[Plain()]", "sum(map(operator.attrgetter('value'), s))", "s[0].value = 2", "s[0].other = 1"),
    ("[Plain()]", "sum(map(getattr, s, ['value']))", "s[0].value = 2", ""),
    ("Plain()", "int('{0.value}'.format(s))", "s.value = 2", "s.other = 1"),
    ("Plain()", "copy.copy(s).value", "s.value = 2", ""),
    ("Plain(Slotted())", "copy.deepcopy(s).value.value", "s.value.value = 2", ""),
    ("Plain(Plain())", "pickle.loads(pickle.dumps(s)).value.value", "s.value.value = 2", ""),
    ("Plain(Plain())", "len(pickle.dumps(s))", "s.value.value = 2**40", ""),
    ("Plain()", "operator.attrgetter(''.join(['val', 'ue']))(s)", "s.value = 2", ""),
    ("Plain()", "collections.namedtuple('Pair', 'a b')(s, 0).a.value", "s.value = 2", ""),
    ("Slotted()", "s.value", "s.value = 2", "s.other = 1"),
    ("Slotted()", "matched(s)", "s.value = 2", "s.other = 1"),
    ("Forwarding()", "s.value", "s.table['value'] = 2", "s.table['other'] = 1"),
    ("Forwarding()", "s.value", "s.value = 2", ""),
    ("Intercepting()", "s.value", "s.value = 2", "s.other = 1"),
    ("Described()", "s.indirect", "s.value = 2", "s.other = 1"),
    ("Record()", "dataclasses.asdict(s)['value']", "s.value = 2", ""),
    ("Record()", "int(s == Record())", "s.value = 2", ""),
    ("types.SimpleNamespace(value=1)", "int(s == types.SimpleNamespace(value=1))", "s.value = 2", ""),
    ("types.SimpleNamespace(mode=Mode.ONE)", "s.mode.value", "s.mode = Mode.TWO", ""),
    ("types.SimpleNamespace(value=1)", "s.value", "s.value = 1.5", "s.value = int('1')"),
    ("types.SimpleNamespace(value=0.0)", "math.copysign(1, s.value)", "s.value = -0.0", "s.value = float('0')"),
    ("[Slotted(), Slotted()]", "int(s[0] is s[1])", "s[0] = s[1]", ""),
    ("module_with_a_hook()", "s.value", "s.table['value'] = 2", ""),
    ("threading.local()", "getattr(s, 'value', 1)", "s.value = 2", ""),
    ("ctypes.c_int(1)", "s.value", "s.value = 2", ""),
    ("(held := Plain(), weakref.ref(held))", "s[1]().value", "s[0].value = 2", "s[0].other = 1"),
    ("(held := Plain(), weakref.proxy(held))", "s[1].value", "s[0].value = 2", "s[0].other = 1"),
]
FUNCTIONS = [
    ("Plain().method", "s()", "s.__self__.value = 2", "s.__self__.other = 1"),
    ("{'value': 1}.get", "s('value')", "s.__self__['value'] = 2", "s.__self__['other'] = 1"),
    ("functools.partial(Plain.method, Plain())", "s()", "s.args[0].value = 2", "s.args[0].other = 1"),
    ("functools.partial(by_keyword, value=1)", "s()", "s.keywords['value'] = 2", ""),
    ("functools.partial(sum, [1])", "s()", "s.args[0].append(1)", ""),
    ("(lambda table: lambda: table[0])([1])", "s()", "s.__closure__[0].cell_contents = [2]", ""),
    ("(lambda value: lambda _: value)(1)", "sum(map(s, [0]))", "s.__closure__[0].cell_contents = 2", ""),
    ("np.vectorize((lambda v: lambda _: v)(1))", "int(s(0))", "s.pyfunc.__closure__[0].cell_contents = 2", ""),
    ("lambda: 1", "s()", "s.__code__ = (lambda: 2).__code__", ""),
    ("lambda table=[1]: table[0]", "s()", "s.__defaults__[0][0] = 2", ""),
    ("None", "by_position()", "patch.setattr(by_position, '__defaults__', (2,))", ""),
    ("None", "by_keyword()", "patch.setitem(by_keyword.__kwdefaults__, 'value', 2)", ""),
    ("functools.cache(Plain)", "s().value", "s().value = 2", "s(5)"),
    ("functools.cache(lambda: Plain.shared)", "s()", "patch.setattr(Plain, 'shared', 2); s.cache_clear()", ""),
    ("1", "globals()['s']", "s = 2", ""),
    ("Plain()", "eval('s.value')", "s.value = 2", "s.other = 1"),
    ("None", "abs(1)", "abs = lambda x: 2", ""),
]
CONTAINERS = [
    ("{'value': 1}", "s['value']", "s['value'] = 2", "s['other'] = 1"),
    ("{'value': 1}", "s.get('other', 1)", "s['other'] = 2", "s['value'] = 2"),
    ("{'value': 1}", "caught(s)", "s['missing'] = 2", "s['other'] = 1"),
    ("{'value': 1}", "matched(s)", "s['value'] = 2", ""),
    ("{'value': 1}", "by_keyword(**s)", "s['value'] = 2", ""),
    ("{Mode.ONE: Plain()}", "s[Mode.ONE].value", "s[Mode.ONE].value = 2", "s[Mode.ONE].other = 1"),
    ("{'a': {'b': [1]}}", "len(json.dumps(s))", "s['a']['b'].append(1)", ""),
    ("{'a': Plain()}", "sum(v.value for _, v in s.items())", "s['a'].value = 2", "s['a'].other = 1"),
    ("(held := {'value': 1}, held.values())", "sum(s[1])", "s[0]['value'] = 2", ""),
    ("(held := {'value': 1}, types.MappingProxyType(held))", "s[1]['value']", "s[0]['value'] = 2", ""),
    ("(held := {'value': 1}, types.MappingProxyType(held))", "sum(s[1].values())", "s[0]['value'] = 2", ""),
    ("collections.UserDict(value=1)", "s['value']", "s['value'] = 2", "s['other'] = 1"),
    ("collections.UserDict(value=1)", "max(s.values())", "s['value'] = 2", ""),
    ("collections.UserList([1])", "np.mean(s)", "s[0] = 2", ""),
    ("collections.ChainMap({}, {'value': 1})", "s['value']", "s['value'] = 2", "s['other'] = 1"),
    ("collections.OrderedDict(a=1, b=2)", "next(iter(s.values()))", "s.move_to_end('a')", ""),
    ("collections.defaultdict(int)", "s['value']", "s['value'] = 2", "s['other'] = 1"),
    ("collections.Counter()", "s['value']", "s['value'] = 2", "s['other'] = 1"),
    ("weakref.WeakKeyDictionary({Plain: 1})", "s[Plain]", "s[Plain] = 2", ""),
    ("parsed()", "s.getint('part', 'value')", "s['part']['value'] = '2'", ""),
    ("[1, 1]", "s[0]", "s[0] = 2", "s[1] = 2"),
    ("[1, 1]", "len(s)", "s.pop()", "s[0] = 2"),
    ("[1, 1]", "sum(s[1:])", "s[1] = 2", ""),
    ("[1]", "matched(s)", "s[0] = 2", ""),
    ("[1]", "by_position(*s)", "s[0] = 2", ""),
    ("[types.SimpleNamespace(table=np.ones(2))]", "1 if s[0] else 2", "s[0] = None", "s[0].table += 1"),
    ("[]", "1 if s else 2", "s.append(0)", ""),
    ("[[1]]", "np.array(s).sum()", "s[0][0] = 2", ""),
    ("[4]", "tj.zeros(s).size", "s[0] = 8", ""),
    ("[Plain(1), Plain(3)]", "max(s, key=Plain.method).other", "s[1].other = 2", ""),
    ("[Plain()]", "[x.value for x in s][0]", "s[0].value = 2", "s[0].other = 1"),
    ("[Plain()]", "list(s).pop().value", "s[0].value = 2", ""),
    ("{1}", "int(2 in s)", "s.add(2)", "s.add(3)"),
    ("collections.deque([1, 2])", "s[0]", "s.rotate()", "s.append(2)"),
    ("array.array('f', [1])", "s[0]", "s[0] = 2", "s.append(1)"),
    ("array.array('f', [1])", "sum(s)", "s[0] = 2", ""),
    ("bytearray(2)", "int.from_bytes(s)", "s[1] = 2", ""),
    ("memoryview(bytearray(2))", "s.tolist()[0]", "s[0] = 2", ""),
    ("np.ones(4)", "s[1]", "s[1] = 2", "s[0] = 2"),
    ("np.ones(4)", "s.sum()", "s[1] = 2", ""),
    ("np.ones(4)", "s.flat[1]", "s[1] = 2", ""),
    ("np.ones((2, 2))", "s[1].sum()", "s[1, 0] = 2", "s[0, 0] = 2"),
    ("np.ones((2, 2))", "by_position(s.T)[0, 1]", "s[1, 0] = 2", ""),
    ("np.ones((2, 2))", "sum(b for a, b in s)", "s[1, 1] = 2", ""),
    ("np.ones(4)", "s.shape[0] + len(s) + np.ndim(s) + by_position(s).size", "s.resize(6, refcheck=False)", "s[:] = 2"),
    ("[np.ones(4)]", "sum(x.shape[0] for x in s)", "s[0] = np.ones(2)", "s[0][:] = 2"),
    ("{'a': np.ones(2)}", "sum(x.sum() for x in s.values())", "s['a'][0] = 2", ""),
    ("np.array([Plain()], object)[None]", "s.ravel()[0].value", "s[0, 0].value = 2", ""),
    ("np.ones(2, [('a', 'f4')])", "s[0]['a']", "s['a'][0] = 2", ""),
    ("np.ma.array([1, 2])", "s.sum()", "s[0] = np.ma.masked", ""),
]
SETTINGS = [
    ("None", "int(os.environ[VARIABLE])", "patch.setenv(VARIABLE, '2')", "patch.setenv(VARIABLE + '2', '')"),
    ("None", "int(os.getenv(VARIABLE))", "patch.setenv(VARIABLE, '2')", "patch.setenv(VARIABLE + '2', '')"),
    ("None", "int(os.environ.get(VARIABLE + '2', 1))", "patch.setenv(VARIABLE + '2', '2')", ""),
    ("None", "int(VARIABLE in os.environ)", "patch.delenv(VARIABLE)", ""),
    ("None", "int(dict(os.environ)[VARIABLE])", "patch.setenv(VARIABLE, '2')", ""),
    ("None", "max(map(int, map(os.getenv, [VARIABLE])))", "patch.setenv(VARIABLE, '2')", ""),
    ("None", "len(sys.argv)", "patch.setattr(sys, 'argv', [*sys.argv, ''])", ""),
    ("[sys.stderr]", "len(sorted(s))", "s.pop()", ""),
    ("None", "len(os.getcwd())", "patch.chdir(folder)", ""),
    ("None", "imported()", "settings.value = 2", "settings.other = 1"),
    ("None", "importlib.import_module('tmajit_test_settings').value", "settings.value = 2", ""),
    ("contextvars.ContextVar('v', default=1)", "s.get()", "s.set(2)", ""),
    ("contextvars.ContextVar('v', default=Plain())", "s.get().value", "s.get().value = 2", ""),
    ("None", "decimal.getcontext().prec", "stack.enter_context(decimal.localcontext(prec=5))", ""),
    ("None", "len(np.geterr()['over'])", "stack.enter_context(np.errstate(over='ignore'))", ""),
    ("logging.Logger('log', 20)", "int(s.isEnabledFor(10))", "s.setLevel(10); s._cache.clear()", ""),
    ("folder / 'value'", "int(s.read_text())", "s.write_text('2')", "(folder / 'other').touch()"),
    ("str(folder)", "json.loads(entered_file(s + '/value'))", "Path(s, 'value').write_text('2')", ""),
    ("folder", "float(np.loadtxt(s / 'value'))", "(s / 'value').write_text('2')", ""),
    ("folder", "int(os.path.exists(os.path.join(s, 'flag')))", "(s / 'flag').touch()", "(s / 'other').touch()"),
    ("folder", "len(os.listdir(s))", "(s / 'flag').touch()", ""),
]
TORCH = [
    ("nn.Sequential(nn.LayerNorm(4, 1.0))", "s[0].eps", "s[0].eps = 2.0", "s[0].weight.data += 1"),
    ("nn.ModuleDict({'a': nn.LayerNorm(4, 1.0)})", "s.a.eps", "s.a.eps = 2.0", "s.eval()"),
    ("nn.ModuleDict({'a': nn.LayerNorm(4, 1.0)})", "s.a.eps", "s['a'] = nn.LayerNorm(4, 2.0)", ""),
    ("nn.Sequential(nn.Dropout(0.5))", "sum(m.p for m in s if m.training)", "s.eval()", ""),
    ("nn.Linear(2, 3)", "s.weight.shape[0] + s.weight.size(1)", "s.weight = nn.Linear(4, 4).weight", "s.bias = None"),
    ("nn.Linear(2, 3, device='meta')", "sum(p.dim() for _, p in s.named_parameters())", "s.bias = None", ""),
    ("torch.save(torch.ones(()), folder / 't') or folder / 't'", "float(torch.load(s))", "torch.save(7, s)", ""),
    ("nn.Sequential(nn.Identity(), nn.Identity())", "s(3)", "s[1].register_forward_hook(lambda *_: 4)", ""),
    ("nn.Linear(2, 3)", "int(s.bias is None)", "s.bias = None", "s.bias.data += 1"),
    ("nn.Linear(2, 3)", "next(s.parameters()).dtype.itemsize", "s.double()", "s.weight.data += 1"),
    ("nn.Linear(2, 3, device='meta')", "sum(p.numel() for p in s.parameters())", "s.bias = None", ""),
    ("nn.LayerNorm(1)", "s.weight.item()", "s.weight.data += 1", "s.bias.data += 1"),
    ("nn.LayerNorm(1)", "s.state_dict()['weight'].item()", "s.weight.data += 1", ""),
    ("torch.ones(())", "float(s)", "s += 1", ""),
    ("torch.ones(())", "1 if s > 1 else 2", "s.numpy()[()] = 2", ""),
    ("torch.ones(2)", "s[1].item()", "s[1] = 2", "s[0] = 2"),
    ("torch.ones(100, dtype=torch.bfloat16)", "s.tolist()[7]", "s[7] = 2", ""),
    ("torch.ones(2)", "float(torch.norm(s, 1))", "s[1] = 2", ""),
    ("torch.optim.SGD([torch.ones(1)], 1.0)", "s.param_groups[0]['lr']", "s.param_groups[0]['lr'] = 2.0", ""),
    ("None", "int(torch.is_grad_enabled())", "stack.enter_context(torch.no_grad())", ""),
    ("None", "int(torch.is_autocast_enabled('cpu'))", "stack.enter_context(torch.autocast('cpu'))", ""),
    ("None", "torch.ones(1).element_size()", "default_to_float64(stack, torch)", ""),
    ("torch.backends.cuda.matmul", "int(s.allow_tf32)", "allow_tf32(stack, s)", ""),
    ("[1]", "s[0] + torch.finfo(torch.float16).eps + torch.cuda.is_available()", "s[0] = 2", ""),
]
JAX = [
    ("[jax.numpy.ones(2)]", "float(s[0][1]) + s[0].shape[0]", "s[0] += 1", ""),
    ("[1]", "float(jax.numpy.sqrt(s[0]))", "s[0] = 4", ""),
    ("None", "int(jax.config.jax_debug_nans)", "stack.enter_context(jax.debug_nans(True))", ""),
]


@pytest.fixture
def scope(tmp_path, monkeypatch):
    """The globals of the expressions above."""
    settings = types.ModuleType("tmajit_test_settings")
    settings.value = 1
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    monkeypatch.setenv(VARIABLE, "1")
    (folder := tmp_path / "data").mkdir()
    (folder / "value").write_text("1")
    with contextlib.ExitStack() as stack:
        modules = {name: importlib.import_module(name) for name in MODULES.split()}
        yield globals() | modules | {"patch": monkeypatch, "stack": stack, "folder": folder, "settings": settings}


FORMS = {
    "in the kernel": "def kernel(y):\n    for i in [0]:\n        y[i] = {}\n",
    "in a plain helper": "def helper():\n    return {}\ndef kernel(y):\n    y[0] = helper()\n",
}


def kernel_of(scope, form, expression, *, has_source=True):
    path, source = scope["folder"].with_name(f"{form}.py"), FORMS[form].format(expression)
    path.write_text(source)
    exec(compile(source, str(path) if has_source else "<string>", "exec"), scope)
    return scope["kernel"]


def outcome(kernel, **constants):
    y = np.zeros(1, np.float32)
    trace = traced(kernel, y, **constants)
    interpret(trace, y)
    return y[0], trace.guards


def check_case(scope, form, state, expression, change, other_change):
    exec(f"s = {state}", scope)
    kernel = kernel_of(scope, form, expression)
    before, guards = outcome(kernel)
    exec(other_change, scope)
    gc.collect(0)
    assert guards()
    exec(change, scope)
    assert not guards()
    after, guards = outcome(kernel)
    assert after != before and guards()


def named(case):
    return f"{case[1]}; {case[2]}"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", [*ATTRIBUTES, *FUNCTIONS, *CONTAINERS, *SETTINGS], ids=named)
def test_a_change_is_noticed_if_it_was_read(scope, form, case):
    check_case(scope, form, *case)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", TORCH, ids=named)
def test_a_change_in_pytorch_is_noticed_if_it_was_read(scope, form, case):
    torch = pytest.importorskip("torch")
    check_case(scope | {"torch": torch, "nn": torch.nn}, form, *case)


@pytest.mark.parametrize("case", JAX, ids=named)
def test_a_change_in_jax_is_noticed_if_it_was_read(scope, case):
    check_case(scope | {"jax": pytest.importorskip("jax")}, "in the kernel", *case)


def test_a_kernel_without_source_is_watched_too(scope):
    scope["s"] = 1
    _, guards = outcome(kernel_of(scope, "in the kernel", "s", has_source=False))
    assert guards()
    scope["s"] = 2
    assert not guards()


def test_a_kernel_gives_the_new_value(run, monkeypatch):
    class Layer(Plain):
        @tj.function
        def finish(self, tile):
            return tile * self.value["gain"] if os.getenv(VARIABLE) else tile

    @tj.kernel
    def apply(x, y, *, function):
        tj.store(y, 0, function(tj.load(x, 0, 4)))

    def result():
        y = np.zeros(4, np.float32)
        run(apply, np.ones(4, np.float32), y, function=layer.finish)
        return y[0]

    layer = Layer(collections.UserDict(gain=2))
    assert result() == 1
    monkeypatch.setenv(VARIABLE, "1")
    assert result() == 2
    layer.value["gain"] = 3
    assert result() == 3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("state", "expression"),
    [
        ("itertools.count()", "next(s)"),
        ("(1 for _ in range(9))", "sum(s)"),
        ("stack.enter_context(open(folder / 'value'))", "int(s.read())"),
        ("io.StringIO('1')", "json.load(s)"),
        ("stack.enter_context(contextlib.closing(sqlite3.connect(':memory:')))", "s.execute('select 1').rowcount"),
        ("[sys.executable, '-SIc', 'print(1)']", "int(subprocess.check_output(s))"),
        ("os.devnull", "len(Path(s).read_bytes())"),
        ("[str(folder), 'value']", "int(np.loadtxt('/'.join(s)))"),
        ("ctypes.pythonapi.Py_IsInitialized", "s()"),
    ],
)
def test_what_cannot_be_watched_is_refused(scope, form, state, expression):
    exec(f"s = {state}", scope)
    kernel = kernel_of(scope, form, expression)
    refused(kernel, np.zeros(1), match="could not notice a change.*keyword-only constant", line=expression)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "tmajit"])
def test_the_values_of_an_array_on_the_gpu_are_refused_and_its_shape_is_not(library):
    module = pytest.importorskip(library)
    make = {"torch": lambda x: module.tensor(x, device="cuda"), "cupy": lambda x: module.asarray(x)}
    scales = make.get(library, tj.to_device)(np.ones(3, np.float32))

    def reads_shape(y):
        y[0] = scales.shape[0] + len(scales)

    def reads_values(y):
        y[0] = scales.to_host()[0] if library == "tmajit" else float(scales[0])

    result, guards = outcome(reads_shape)
    assert result == 6 and guards()
    refused(reads_values, np.zeros(1), match="positional argument", line="float(scales[0])")


def test_the_values_of_a_tensor_off_the_host_are_refused():
    scale = pytest.importorskip("torch").ones(2, device="meta")

    def kernel(y):
        y[0] = len((scale + 1).shape)

    refused(kernel, np.zeros(1), match="positional argument", line="scale + 1")


def test_what_tracing_only_writes_is_not_watched(tmp_path, caplog):
    seen, memo, counts, total = [], {}, {"traces": 0}, 0

    def width(name):
        if name not in memo:
            memo[name] = len(name)
        print(name, file=sys.stderr)
        return memo[name]

    def kernel(y):
        nonlocal total
        total += 1
        counts["traces"] += 1
        seen.append(y.dtype)
        logging.getLogger(__name__).warning("tracing %s", y.dtype)
        with open(tmp_path / "log", "a") as log:
            log.write("traced\n")
        y[0] = width(y.dtype.name) + random.random()

    first, second = (traced(kernel, np.zeros(1, dtype)).guards for dtype in (np.float32, np.float64))
    assert first() and second() and total == len(seen) == len(caplog.records) == 2
    memo["float32"] = 0
    assert not first() and second()


def test_a_change_by_another_thread_during_tracing_is_noticed():
    settings, has_read, has_changed = Plain(), threading.Lock(), threading.Lock()

    def change():
        with has_read:
            settings.value = 2
        has_changed.release()

    def kernel(y):
        y[0] = settings.value
        has_read.release()
        has_changed.acquire()

    has_read.acquire(), has_changed.acquire()
    threading.Thread(target=change).start()
    result, guards = outcome(kernel)
    assert result == 1 and not guards()


def test_threads_that_trace_at_once_each_see_their_own_reads():
    def check(settings):
        def kernel(y):
            for i in range(4):
                y[0] = settings.method() + i

        for value in range(10):
            guards = outcome(kernel)[1]
            results.append(guards())
            settings.value = value + 2
            results.append(not guards())

    results = []
    threads = [threading.Thread(target=check, args=[Plain()]) for _ in range(3)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert results == [True] * 60


last_collection = 0.0


def test_what_the_collector_calls_is_not_taken_for_the_kernels_code():
    def counting(phase, info):
        global last_collection
        last_collection += 0.5

    @tj.kernel
    def kernel(y):
        for i in tj.tiles(y.shape[0], 1):
            y[i] = len(list(map(list, [()] * 300)))

    y, thresholds = np.zeros(2, np.int32), gc.get_threshold()
    gc.callbacks.append(counting)
    gc.set_threshold(10, 10**6, 10**6)
    try:
        kernel(y)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(counting)
    assert y.tolist() == [300, 300]
    assert gc.isenabled()


def test_finalizers_and_output_are_no_part_of_a_trace():
    class Stream(io.TextIOBase):
        def write(self, text):
            return len(Path(os.devnull).read_text() + text)

    class Garbage:
        def __del__(self):
            Path(os.devnull).read_text()

    def report():
        print("tracing", file=stream)
        stream.write("still tracing")
        gc.collect()

    def kernel(y):
        report()

    stream, garbage = Stream(), Garbage()
    garbage.itself = garbage
    del garbage
    assert outcome(kernel)[1]()


def test_a_debugger_keeps_its_events():
    settings, lines = Plain(), []

    def kernel(y):
        y[0] = settings.value

    def debugger(frame, event, _):
        if frame.f_code.co_name == "kernel":
            lines.append((event, frame.f_lineno - kernel.__code__.co_firstlineno))
            return debugger

    outer = sys.gettrace()
    sys.settrace(debugger)
    try:
        guards = outcome(kernel)[1]
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(outer)
    assert ("line", 1) in lines and guards()
    settings.value = 2
    assert not guards()


def test_an_array_whose_shape_is_read_is_never_copied():
    table = np.zeros(2**24, np.uint8)

    def kernel(y):
        for i in tj.tiles(1, 1):
            y[i] = table.shape[0] + int(table[5])

    traced(kernel, np.zeros(1))
    tracemalloc.start()
    try:
        assert traced(kernel, np.zeros(1)).guards()
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 8
    finally:
        tracemalloc.stop()


@dataclasses.dataclass
class Compared:
    layer: object

    def method(self):
        return self.layer.method()


@dataclasses.dataclass(frozen=True)
class Frozen:
    function: object

    def __call__(self):
        return self.function()


@pytest.mark.usefixtures("quick_collections")
@pytest.mark.parametrize(
    "constant_of",
    [
        lambda layer: layer,
        lambda layer: layer.method,
        lambda layer: Frozen(layer.method),
        lambda layer: layer.compared.method,
        lambda layer: layer.closure,
        lambda layer: layer.partial,
    ],
)
def test_guards_do_not_keep_a_layer_alive(constant_of):
    class Layer(Plain):
        def __init__(self):
            self.family = {"members": [(self, Slotted(self))], "gain": 1}
            self.compared = Compared(self)
            self.closure, self.partial = (lambda: self.method()), functools.partial(Layer.method, self)

        def method(self):
            return self.family["members"][0][1].value.family["gain"]

        __call__ = method

    def kernel(y, *, function):
        y[0] = function()

    layer = Layer()
    guards = outcome(kernel, function=constant_of(layer))[1]
    gc.collect()
    assert guards()
    layer.family["gain"] = 2
    assert not guards()
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None and not guards()
