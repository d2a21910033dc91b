"""Whatever is created, dropped, interrupted or collected, in any order, all that is still alive stays right.

A seeded random walk takes the steps. After each, all idle memory is poisoned, and all that is alive is read.
"""

import gc
import random
import sys
from contextlib import contextmanager
from functools import cache
from itertools import islice

import numpy as np
import pytest
from models.tiny import finished, write_model

import opwright as ow
from opwright.lifetime import new_token
from opwright.tensors.storage import allocator_of

#: In float32 elements: those of the model's queue and of a layer's KV cache among them, so that memory changes hands.
SIZES = (1, 64, 96, 8192, 16384)
PROMPTS = ("ab", "hello there", "x" * 40)
TOKENS = 9


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"), num_hidden_layers=1)


@contextmanager
def ctrl_c_after(count):
    """Raises where Python handles a signal: as one of opwright's functions starts, or gets a built-in's result."""

    def watch(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith("opwright."):
            count -= 1
            if count < 0:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


class Cycle:
    """Only the collector frees it. If it has a `revive`, its finaliser gives its thing to that."""

    def __init__(self, thing, revive=None):
        self.thing, self.revive, self.itself = thing, revive, self

    def __del__(self):
        if self.revive:
            self.revive(self.thing)


class TensorThing:
    def __init__(self, walk):
        self.value = float(walk.rng.randrange(1000))
        self.tensor = ow.tensor(np.full(walk.rng.choice(SIZES), self.value, np.float32), device=walk.device)

    def use(self, walk):
        self.tensor, self.value = self.tensor[::-1] + 1, self.value + 1

    def check(self):
        assert (self.tensor.numpy() == self.value).all()


class SharedThing(TensorThing):
    """Only another library holds the memory."""

    def __init__(self, walk):
        super().__init__(walk)
        self.array = np.from_dlpack(self.tensor.to("cpu"))
        self.tensor = None

    def use(self, walk):
        self.array, self.value = np.from_dlpack(ow.from_dlpack(self.array) + 1), self.value + 1

    def check(self):
        assert (self.array == self.value).all()


class StateThing:
    def __init__(self, walk):
        self.state = ow.State(ow.zeros(walk.rng.choice(SIZES), device=walk.device))
        #: A write that is interrupted may have happened or not.
        self.allowed = {0.0}

    def use(self, walk):
        self.allowed.add(new := float(walk.rng.randrange(1000)))
        self.write(new)
        self.allowed = {new}

    def write(self, new):
        self.state.assign(np.full(self.state.shape, new, np.float32))

    def check(self):
        (found,) = set(self.state.value.numpy().tolist())
        assert found in self.allowed


class CompiledThing(StateThing):
    """Its plan holds a constant and an arena."""

    def __init__(self, walk):
        super().__init__(walk)
        state, ones = self.state, ow.ones(self.state.shape, device=walk.device)
        self.function = ow.compile(lambda x: state.assign(x * ow.max(ones) * ow.min(ones)))
        self.write(0.0)

    def write(self, new):
        self.function(ow.tensor(np.full(self.state.shape, new, np.float32), device=self.state.device))


class GenerationThing:
    def __init__(self, walk):
        prompt = walk.rng.choice(PROMPTS)
        self.expected = walk.expected((("user", prompt),))
        self.generation = walk.model.generate(prompt, TOKENS)

    def use(self, walk):
        list(islice(self.generation, walk.rng.choice((1, 2, TOKENS))))

    def check(self):
        assert self.generation.tokens == self.expected[: len(self.generation.tokens)]


class ChatThing(GenerationThing):
    def __init__(self, walk):
        self.chat = walk.model.chat()
        self.send(walk)

    def send(self, walk):
        del self.chat.messages[2:]
        prompt = walk.rng.choice(PROMPTS[:2])
        expected = walk.expected((*((x["role"], x["content"]) for x in self.chat.messages), ("user", prompt)))
        self.generation, self.expected = self.chat.send(prompt, TOKENS), expected

    def use(self, walk):
        if walk.rng.random() < 0.4:
            self.send(walk)
        super().use(walk)


class Walk:
    def __init__(self, seed, device, folder=None):
        self.rng, self.device, self.alive = random.Random(seed), device, []
        self.kinds = [TensorThing, SharedThing, StateThing, CompiledThing]
        if folder:
            self.model, self.reference = (ow.models.load(folder, device) for _ in range(2))
            self.expected = cache(self.answer)
            self.kinds += [GenerationThing, GenerationThing, ChatThing]

    @contextmanager
    def undisturbed(self):
        watch = sys.getprofile()
        sys.setprofile(None)
        yield
        sys.setprofile(watch)

    def answer(self, turns):
        with self.undisturbed():
            return finished(self.reference.generate([{"role": a, "content": b} for a, b in turns], TOKENS))

    def create(self):
        self.alive.append(self.rng.choice(self.kinds)(self))

    def use(self):
        self.rng.choice(self.alive).use(self)

    def interrupt(self):
        try:
            with ctrl_c_after(self.rng.randrange(self.rng.choice((30, 150, 150, 4000)))):
                self.rng.choice((self.create, self.use, self.use))()
        except KeyboardInterrupt as error:
            if self.rng.random() < 0.5:
                Cycle(error)  # its traceback holds all that the frames held

    def drop(self):
        thing = self.alive.pop(self.rng.randrange(len(self.alive)))
        if fate := self.rng.randrange(3):
            Cycle(thing, self.alive.append if fate == 2 else None)

    def collect(self):
        gc.collect()

    def release(self):
        allocator_of(self.device).release()

    def step(self):
        steps = (self.create, self.use, self.interrupt, self.drop, self.collect, self.release)
        weights = (4 * (len(self.alive) < 10), 5, 4, 3, 2, 0.2) if self.alive else (1, 0, 0, 0, 0, 0)
        self.rng.choices(steps, weights)[0]()
        for device in {self.device, ow.device("cpu")}:
            poison_idle_memory(device)
        for thing in self.alive:
            thing.check()


def poison_idle_memory(device):
    for size, leases in list(allocator_of(device).free_lists.items()):
        for lease in list(leases) if size <= 1 << 20 else ():  # anything larger is another test's
            device.write((lease.memory, 0), np.full(size, 0xFF, np.uint8))


def take_a_walk(seed, steps, device, folder=None):
    gc.collect()
    gc.freeze()  # or each of the walk's collections would search all that earlier tests have compiled
    gc.disable()  # so that a seed decides when it runs
    try:
        for each in (device, ow.device("cpu")):
            allocator_of(each).release()
        walk = Walk(seed, device, folder)
        for _ in range(steps):
            walk.step()
    finally:
        gc.enable()


ignores_lost_interrupts = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@ignores_lost_interrupts
@pytest.mark.parametrize("seed", range(3))
def test_with_generations_and_chats(folder, seed):
    take_a_walk(seed, 300, ow.device("cpu"), folder)


@ignores_lost_interrupts
def test_with_tensors_states_and_compiled_functions(device):
    take_a_walk(1, 600, device)


@ignores_lost_interrupts
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 9))
def test_at_length_on_every_device(device, folder, seed):
    take_a_walk(seed, 600, device, folder)


def test_the_walk_notices_memory_that_a_finaliser_frees(monkeypatch):
    monkeypatch.setattr("opwright.tensors.storage.new_token", set)  # which the collector tracks
    with pytest.raises((AssertionError, ValueError)):
        take_a_walk(0, 300, ow.device("cpu"))


def test_breaking_out_of_a_generation_harms_no_tensor_and_keeps_the_cache(folder):
    model = ow.models.load(folder, "cpu")
    expected = finished(model.generate("why", 20))
    states = model._runner.cache.state_of(0)
    for _ in model.generate("why", 20):
        break
    gc.collect()
    tensors = [ow.ones(size, device="cpu") for size in SIZES for _ in range(4)]
    assert model._runner.cache.state_of(0) is states
    first, second = model.generate("why", 20), model.generate("why", 20)
    assert all(a == b for a, b in zip(first, second)) and finished(first) == finished(second) == expected
    assert all((x.numpy() == 1).all() for x in tensors)


def test_the_collector_does_not_track_a_token():
    assert not gc.is_tracked(new_token())
