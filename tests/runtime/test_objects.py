"""A compiled function gives what the plain one would, whatever happens to the objects that it is passed."""

import collections
import dataclasses
import functools
import gc
import types
import warnings
import weakref
from typing import Any

import numpy as np
import pytest

import opwright as ow
from opwright.compiler.snapshot import Snapshot


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: Any


@dataclasses.dataclass
class Mutable:
    k: Any
    other: Any = None


class Plain:
    def __init__(self, k):
        self.k = k


@dataclasses.dataclass(eq=False)
class ByIdentity:
    k: Any


class Slotted:
    __slots__ = ("k", "unset")
    __init__ = Plain.__init__


class ByValue(Plain):
    def __eq__(self, other):
        return self.k == other.k

    def __hash__(self):
        return hash(self.k)


def counted(function):
    traces = []
    return ow.compile(lambda *args: traces.append(1) or function(*args)), traces


def assert_same(got, expected):
    np.testing.assert_array_equal(got.numpy(), expected.numpy(), strict=True)


@pytest.mark.parametrize("kind", [Plain, Slotted, ByValue, ByIdentity])
def test_a_changed_field_is_followed_with_a_warning(kind):
    (function, traces), x, c = counted(lambda x, c: x * c.k), ow.tensor([1, 2]), kind(2)
    assert function(x, c).numpy().tolist() == function(x, c).numpy().tolist() == [2, 4]
    c.k = 3
    with pytest.warns(RuntimeWarning, match=rf"{kind.__name__}\.k changed") as caught:
        assert function(x, c).numpy().tolist() == [3, 6]
    assert caught[0].filename == __file__ and len(traces) == 2


@pytest.mark.parametrize(
    ("k", "read", "change"),
    [
        ([1, 2], lambda k: k[1], lambda k: k.__setitem__(1, 5)),
        ({"a": 2}, lambda k: k["a"], lambda k: k.update(a=3)),
        (np.array([2.0]), lambda k: float(k[0]), lambda k: k.fill(7)),
        ({"a": 2}, lambda k: len(next(iter(k))), lambda k: k.update(bb=k.pop("a"))),
        (([1, 2], [3]), lambda k: len(k[0]), lambda k: k[1].insert(0, k[0].pop())),
        ([0] * 2000, len, lambda k: k.append(0)),
        (collections.deque([2]), lambda k: k[0], lambda k: k.appendleft(3)),
        (collections.UserDict(a=2), lambda k: k["a"], lambda k: k.update(a=3)),
        (bytearray([2]), lambda k: k[0], lambda k: k.__setitem__(0, 3)),
        (types.SimpleNamespace(k=2), lambda k: k.k, lambda k: vars(k).update(k=3)),
        (Plain(Plain(2)), lambda k: k.k.k, lambda k: setattr(k.k, "k", 4)),
        (Plain(0.0), lambda k: k.k, lambda k: setattr(k, "k", -0.0)),
        (Plain(None), lambda k: 1 if k.k is None else k.k, lambda k: setattr(k, "k", ow.tensor([3, 4]))),
    ],
)
def test_a_change_deep_in_a_field_is_followed(k, read, change):
    def plain(x, c):
        return 1 / (x * read(c.k))

    function, x, c = ow.compile(plain), ow.tensor([1, 2]), Mutable(k)
    before = function(x, c)
    change(k)
    with warnings.catch_warnings(action="error"):
        assert_same(function(x, c), plain(x, c))
    assert before.numpy().tolist() != plain(x, c).numpy().tolist()


@pytest.mark.parametrize("kind", [Frozen, Mutable, ByValue, lambda k: Frozen((Frozen(k),))])
def test_equal_numbers_of_other_types_get_plans_of_their_own(kind):
    def plain(x, c):
        return x * (c.k[0].k if isinstance(c.k, tuple) else c.k)

    (function, traces), x = counted(plain), ow.tensor([1, 2], "int32")
    for k in (2, 2.0, 2, 2.0):
        assert_same(function(x, kind(k)), plain(x, kind(k)))
    assert len(traces) == 2


@pytest.mark.parametrize("make", [lambda k: {k: None}, lambda k: frozenset([k])])
def test_so_do_the_keys_of_a_dict_and_the_members_of_a_set(make):
    function, x = ow.compile(lambda x, c: x * next(iter(c))), ow.tensor([1], "int32")
    assert [function(x, make(k)).dtype for k in (2, 2.0)] == ["int32", "float32"]


def test_a_dataclass_carries_tensors_and_states_in_and_out():
    def step(batch):
        batch.other.assign(batch.other.value + 1)
        return Mutable({"twice": batch.k[0].k * batch.k[1]}, "label")

    (function, traces), state = counted(step), ow.State(ow.zeros(()))
    for n in (1.0, 2.0):
        batch = Mutable([Frozen(x := ow.tensor([n])), 2], state)
        result = function(batch)
        assert (result.k["twice"].item(), result.other) == (2 * n, "label") and batch.k[0].k is x
    assert state.value.item() == 2 and len(traces) == 1
    assert function.explain(batch).kernels


def test_a_dataclass_whose_tensor_is_read_while_tracing_keeps_it_as_a_constant():
    traces = []

    class Layer:
        @ow.compile
        def scaled(self, x, c):
            factor = c.k.item()
            traces.append(factor)
            return x * factor

    layer, x, three = Layer(), ow.tensor([1.0]), Frozen(ow.tensor(3.0))
    assert [layer.scaled(x, c).item() for c in (three, three, Frozen(ow.tensor(4.0)))] == [3, 3, 4]
    assert traces == [3, 4]


@pytest.mark.parametrize("kind", [Plain, Mutable])
def test_an_object_may_refer_to_itself(kind):
    (function, traces), c = counted(lambda c: c.k + 1), kind(ow.tensor([1]))
    c.other = [c, {"again": c}]
    assert function(c).item() == function(c).item() == 2 and len(traces) == 1


@pytest.mark.parametrize(
    ("passed", "read"),
    [
        (lambda c: c, lambda c: c.k),
        (type, lambda kind: kind.k),
        (lambda c: c.get, lambda method: method()),
        (lambda c: functools.partial(getattr, c, "k"), lambda function: function()),
        (lambda c: frozenset([c]), lambda members: next(iter(members)).k),
    ],
)
def test_an_inherited_class_attribute_is_followed_through_whatever_holds_the_object(passed, read):
    base = type("Base", (), {"k": 2, "get": lambda self: self.k})
    argument = passed(type("Derived", (base,), {})())
    function, traces = counted(lambda x, c: x * read(c))
    x = ow.tensor([1])
    assert function(x, argument).item() == function(x, argument).item() == 2
    base.k = 3
    with pytest.warns(RuntimeWarning, match=r"Base\.k changed"):
        assert function(x, argument).item() == 3
    assert len(traces) == 2


def test_a_dataclass_may_be_a_key_and_one_that_compares_by_identity_is_passed_itself():
    x = ow.tensor([1])
    for keys in ([ByIdentity(x), ByIdentity(x)], [Frozen(x), Frozen(x + 0)]):
        table = dict(zip(keys, (3, 4)))
        function = ow.compile(lambda x, c, table=table: (x * table[c], c))
        assert [(y.item(), c is key) for key in keys for y, c in [function(x, key)]] == [(3, True), (4, True)]


class Delegating:
    __slots__ = ("inner", "unset")

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return self.inner[name]


def _cycle():
    items = []
    items.append(items)
    return items


AWKWARD = {
    "cycle": _cycle,
    "long chain": lambda: functools.reduce(lambda rest, _: Frozen(rest), range(2000), None),
    "diamonds": lambda: functools.reduce(lambda rest, _: Mutable(rest, rest), range(30), None),
    "__getattr__ that raises": lambda: Delegating({}),
    "hash that raises": lambda: memoryview(bytearray(2)),
    "dead proxy": lambda: weakref.proxy(Plain(1)),
    "subclass of dict": lambda: collections.defaultdict(int, a=ow.ones(1)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_field_of_any_kind_arrives_as_it_is(name):
    field = AWKWARD[name]()
    function, traces = counted(lambda c: (c.k + (c.other is field), Mutable(field)))
    c = Mutable(ow.tensor([1]), field)
    for y, result in (function(c), function(c)):
        assert y.item() == 2 and result.k is field
    assert len(traces) == 1


def test_a_plan_does_not_keep_a_dataclasss_tensors_alive():
    function = ow.compile(lambda c: c.k + 1)
    c = Frozen(ow.ones(2))
    function(c)
    tensor = weakref.ref(c.k)
    del c
    gc.collect()
    assert tensor() is None


@pytest.mark.parametrize("kind", [Plain, ByIdentity])
def test_an_object_that_has_not_changed_is_not_walked_again(monkeypatch, kind):
    model = kind([Plain({"w": ow.ones(2), "eps": 1e-5}) for _ in range(8)])
    function = ow.compile(lambda c: c.k[0].k["w"] + 1)
    function(model)
    monkeypatch.delattr(Snapshot, "_expand")
    assert function(model).numpy().tolist() == [2, 2]


def test_an_object_that_is_no_dataclass_must_still_be_hashable():
    with pytest.raises(TypeError, match="hashable"):
        ow.compile(lambda c: ow.ones(1))(type("Unhashable", (), {"__hash__": None})())


@pytest.mark.parametrize(
    "call",
    [
        ow.relu,
        ow.State,
        lambda x: ow.ones(2) + x,
        lambda x: ow.concatenate([x, x]),
        lambda x: ow.broadcast_to(x, (2, 2)),
        lambda x: ow.to_blocks(x, "float16"),
        lambda x: ow.State(ow.ones(2)).assign(x),
    ],
)
def test_another_librarys_tensor_is_named_with_the_way_to_convert_it(call):
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"not torch\.Tensor.*ow\.from_dlpack"):
        call(torch.ones(2))


def test_so_is_one_that_is_used_as_an_index():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"not torch\.Tensor"):
        ow.ones(2)[torch.zeros(2, dtype=torch.int64)]
