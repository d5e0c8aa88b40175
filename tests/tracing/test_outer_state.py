"""Under run-time control flow, a change to older Python state is carried or refused. Nothing else is refused."""

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib
import types

import pytest
from language.support import ints, refused, run_traced

import tmajit as tj

MODULES = "array contextvars copy ctypes hashlib heapq io operator os pathlib queue random threading weakref"


class Plain:
    shared = 1

    def __init__(self, value=1):
        self.value = value

    def bump(self):
        self.value += 1

    @functools.cached_property
    def cached(self):
        return [self.value]

    @contextlib.contextmanager
    def doubled(self):
        self.value *= 2
        yield
        self.value //= 2


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int = 1


class Bits(enum.Flag):
    A, B = 1, 2


def within(value):
    """Far from any variable, and behind library code."""
    return collections.ChainMap({number: [] for number in range(100)}, collections.UserDict(key=value))


def doubled(plain):
    with plain.doubled():
        return plain.value


# What `s` is, and a statement that changes it.
CHANGES = [
    ("collections.UserDict(a=1)", "s['a'] += 1"),
    ("collections.UserDict()", "s.setdefault('a', 1)"),
    ("collections.UserList()", "s.append(1)"),
    ("collections.ChainMap({}, {})", "s['a'] = 1"),
    ("collections.OrderedDict(a=1, b=2)", "s.move_to_end('a')"),
    ("collections.defaultdict(int)", "s['a']"),
    ("collections.deque([1, 2])", "s.rotate()"),
    ("within(Plain())", "s['key'].bump()"),
    ("within((0, [Plain()]))", "s['key'][1][0].value = 2"),
    ("within([])", "heapq.heappush(s['key'], 1)"),
    ("within(iter([1, 2]))", "next(s['key'])"),
    ("within(Plain())", "[each.bump() for each in s.maps[1].values()]"),
    ("[Plain()]", "list(map(Plain.bump, s))"),
    ("Plain()", "setattr(s, ''.join(['val', 'ue']), 2)"),
    ("Plain()", "vars(s).update(value=2)"),
    ("Plain()", "del s.value"),
    ("Plain()", "type(s).shared += 1"),
    ("Slotted()", "s.value = 2"),
    ("{1}", "operator.ior(s, {2})"),
    ("types.ModuleType('settings')", "s.value = 2"),
    ("None", "os.environ['TMAJIT_TEST_SETTING'] += '1'"),
    ("contextvars.ContextVar('v', default=1)", "s.set(2)"),
    ("threading.local()", "s.value = 2"),
    ("weakref.WeakKeyDictionary()", "s[Plain] = 2"),
    ("queue.Queue()", "s.put(1)"),
    ("queue.SimpleQueue()", "s.put(1)"),
    ("hashlib.sha1()", "s.update(b'1')"),
    ("io.StringIO('12')", "s.read(1)"),
    ("array.array('f', [1])", "s[0] = 2"),
    ("ctypes.c_int(1)", "s.value = 2"),
    ("np.ones((2, 2))", "s.T[0].fill(2)"),
    ("np.ones(2)", "np.add(s, 1, out=s)"),
]
TORCH_CHANGES = [
    ("nn.Sequential(nn.LayerNorm(4))", "s[0].eps = 2.0"),
    ("nn.ModuleDict({'norm': nn.LayerNorm(4)})", "s.norm.eps = 2.0"),
    ("nn.Sequential(nn.Dropout())", "s.eval()"),
    ("nn.Linear(2, 2)", "s.bias = None"),
    ("nn.Linear(2, 2)", "s.bias.data[0] = 2"),
    ("torch.ones(2)", "s.add_(1)"),
]
# What `s` is, and an expression that gives 2 and changes nothing that the program could see.
HARMLESS = [
    ("Plain(2)", "s.cached[0]"),
    ("Plain()", "doubled(s)"),
    ("within(Plain(2))", "copy.deepcopy(s)['key'].value"),
    ("[1]", "len((lambda made: (made.update(a=s, b=s), made)[1])(collections.UserDict()))"),
    ("functools.cache(lambda *items: len(items))", "s(*[1, 1])"),
    ("functools.singledispatch(lambda x: 2)", "s(1.5)"),
    ("np.vectorize(lambda x: 2)", "int(s(0))"),
    ("pathlib.PurePath('a', 'b')", "len(str(s).split(os.sep))"),
    ("Bits.A", "len(s | Bits.B)"),
    ("random.Random(0)", "2 + int(s.random())"),
    ("np.random.default_rng(0)", "2 + int(s.random())"),
    ("np.ones(2)", "s.sum()"),
]
TORCH_HARMLESS = [
    ("nn.Sequential(nn.Identity(), nn.Identity())", "s(2)"),
    ("nn.Linear(2, 2)", "len(s.state_dict())"),
]
REGIONS = {
    "branch": "def kernel(y):\n    s = {}\n    if y[0] > 0:\n        {}\n",
    "loop": "s = {}\ndef step(y):\n    {}\ndef kernel(y):\n    for _ in range(y.shape[0]):\n        step(y)\n",
    "tiles without source": "def kernel(y):\n    s = {}\n    for _ in tj.tiles(1, 1):\n        {}\n",
}


@pytest.fixture(params=REGIONS)
def kernel_of(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TMAJIT_TEST_SETTING", "1")
    monkeypatch.setattr(Plain, "shared", 1)

    def kernel_of(state, statement):
        modules = {name: importlib.import_module(name) for name in MODULES.split()}
        scope = globals() | modules | {"np": importlib.import_module("numpy")}
        if "nn." in state or "torch." in state:
            scope |= {"torch": (torch := pytest.importorskip("torch")), "nn": torch.nn}
        path, source = tmp_path / "kernel.py", REGIONS[request.param].format(state, statement)
        if "without source" not in request.param:
            path.write_text(source)
        exec(compile(source, str(path), "exec"), scope)
        return scope["kernel"]

    return kernel_of


@pytest.mark.parametrize(("state", "change"), [*CHANGES, *TORCH_CHANGES])
def test_a_change_is_refused(kernel_of, state, change):
    refused(kernel_of(state, change), ints(1), match="under run-time control flow")


@pytest.mark.parametrize(("state", "expression"), [*HARMLESS, *TORCH_HARMLESS])
def test_caches_and_new_objects_may_change(kernel_of, state, expression):
    y = ints(1)
    run_traced(kernel_of(state, f"y[0] = {expression}"), y)
    assert y[0] == 2


def test_a_refusal_names_the_object_and_the_line_that_changed_it():
    def kernel(y):
        table = collections.UserDict(a=1)
        for i in range(y.shape[0]):
            y[i] = sum(table.values())
            table["a"] = 2
            y[i] += sum(table.values())

    refused(kernel, ints(2), match="`table.*changes", line='table["a"] = 2')


def test_a_global_of_a_kernel_without_source_cannot_be_set():
    scope = {"tj": tj}
    exec("def kernel(y):\n    global last\n    for i in tj.tiles(4, 1):\n        last = 1\n", scope)
    refused(scope["kernel"], ints(4), match="global `last` is set")


def test_a_list_and_a_variable_are_carried_wherever_they_are_kept(evaluate):
    def counter():
        count = 0

        def add(amount):
            nonlocal count
            count += amount
            return count

        return add

    def kernel(x, y):
        far = within(types.SimpleNamespace(totals=[0], add=counter()))
        for i in range(x.shape[0]):
            if x[i] > 1:
                far["key"].totals[0] += x[i]
                far["key"].add(1)
        y[0], y[1] = far["key"].totals[0], far["key"].add(0)

    y = ints(2)
    evaluate(kernel, ints(4), y)
    assert y.tolist() == [9, 3]


def test_a_generator_cannot_have_effects_once_its_loop_may_have_ended():
    def kernel(x):
        last = [0]

        def numbers():
            for last[0] in (0, 1, 2):
                yield last[0]

        for i in numbers():
            if x[i] > 1:
                break
        x[0] = last[0]

    refused(kernel, ints(4), match="the loop may have ended", line="for i in numbers()")
