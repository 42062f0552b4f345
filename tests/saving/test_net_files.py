"""The file of a net: what it keeps, and what it refuses."""

import copy
import io
import json
import pickle
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import joblib
import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.demos import dynamics
from hessianfree.support import archive
from tests.cases import CASES

DATA = Path(__file__).parents[1] / "data"
QUIET = {"print_period": None}


class Sine(hf.nl.Nonlinearity):
    def __init__(self, frequency):
        super().__init__()
        self.frequency = frequency

    def activation(self, x):
        return np.sin(self.frequency * x)

    def d_activation(self, x, a):
        return self.frequency * np.cos(self.frequency * x)


class Applied(hf.nl.Nonlinearity):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def activation(self, x):
        return self.function(x)


def own_classes(net):
    kinds = map(type, [*net.layers, *hf.loss_funcs.base.members(net.loss)])
    return {k.__name__: k for k in kinds if not k.__module__.startswith("hessianfree.")}.values()


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_net_comes_back_the_same(name):
    net, inputs, targets = CASES[name].build(hf)
    net.save("net.npz")
    loaded = hf.load("net.npz", classes=own_classes(net))
    assert (type(loaded), loaded.dtype, loaded.offsets) == (type(net), net.dtype, net.offsets)
    for each in (net, loaded):
        each.cache_minibatch(inputs, targets)
    np.testing.assert_array_equal(loaded.predict(inputs), net.predict(inputs))
    np.testing.assert_array_equal(loaded.calc_grad(), net.calc_grad())
    np.testing.assert_array_equal(loaded.calc_G(net.W), net.calc_G(net.W))


@pytest.mark.parametrize("saved_on_gpu", [False, True])
def test_a_file_moves_between_devices(saved_on_gpu, gpu):
    net = hf.FFNet([2, 3, 1], rng=0, use_gpu=saved_on_gpu)
    net.run_epochs([[0, 1], [1, 0]], [0, 1], None, 2, **QUIET)
    net.save(Path("net"))
    loaded = hf.load("net", use_gpu=not saved_on_gpu)
    assert loaded.use_gpu != saved_on_gpu
    np.testing.assert_array_equal(loaded.W, net.W)
    np.testing.assert_allclose(loaded.predict([1, 1]), net.predict([1, 1]), 1e-5)


def test_the_optimizer_the_mask_and_the_random_state_come_along():
    optimizer = hf.opt.HessianFree(7, weight_decay=0.1)
    losses = [hf.loss_funcs.SquaredError(), hf.loss_funcs.StructuralDamping(0.5, None, optimizer)]
    net = hf.RNNet([1, 3, 1], loss_type=losses, rng=np.random.default_rng(0))
    net.mask = {0, 2}
    net.run_epochs(np.ones((4, 3, 1)), np.zeros((4, 3, 1)), optimizer, 3, 2, **QUIET)
    net.save("net.npz")
    loaded = hf.load("net.npz")
    found = loaded.optimizer
    assert (found.CG_iter, found.preconditioner, found.weight_decay) == (7, "auto", 0.1)
    assert found.damping == optimizer.damping != 1 and loaded.loss.set[1].opt is found
    assert np.flatnonzero(loaded.mask).tolist() == [0, 2]
    assert loaded.rng.random() == net.rng.random()


def test_dropout_goes_on_with_new_masks():
    net = hf.FFNet([nn.Input(1), nn.Dense(9, "tanh"), nn.Dropout(), nn.Dense(1)], rng=0)
    net.run_epochs([0, 1, 2], [0, 1, 0], hf.opt.SGD(0.1), 3, 2, checkpoint="run.npz", **QUIET)
    net.save("net.npz")
    nets = net, hf.load("net.npz"), hf.load("run.npz")
    for each in nets:
        each.run_epochs([0, 1, 2], [0, 1, 0], None, 3, 2, **QUIET)
    np.testing.assert_array_equal([each.W for each in nets], [net.W] * 3)


def test_numpy_opens_the_file_without_pickle():
    net = hf.FFNet([nn.Input(2), nn.Dense(3, "relu")], rng=0)
    net.save("net.npz")
    with np.load("net.npz", allow_pickle=False) as file:
        description = json.loads(file["description"].item())
        np.testing.assert_array_equal(file["weights"], net.W)
    assert (description["format"], description["version"]) == ("hessianfree", 3)
    assert description["layers"][1]["arguments"]["activation"]["class"] == "ReLU"


def test_a_users_class_has_to_be_handed_over():
    net = hf.FFNet([1, 3, 1], Sine(np.float32(3)), rng=0)
    net.save("net.npz")
    with pytest.raises(ValueError, match=r"needs your class Sine.*classes=\[Sine\]"):
        hf.load("net.npz")
    loaded = hf.load("net.npz", classes=[Sine])
    assert loaded.layers[1] is loaded.layers[2] and loaded.layers[1].frequency == 3


def test_a_function_has_to_come_in_an_instance():
    net = hf.FFNet([1, 3, 1], ["linear", Applied(np.sin), Applied(np.cos)], rng=0)
    with pytest.warns(UserWarning, match=r"lacks Applied\.function"):
        net.save("net.npz")
    for too_little in ([Applied], [Applied(np.sin)]):
        with pytest.raises(ValueError, match="function could not be stored"):
            hf.load("net.npz", classes=too_little)
    loaded = hf.load("net.npz", classes=[Applied(np.sin), Applied(np.cos)])
    np.testing.assert_array_equal(loaded.predict([1, 2]), net.predict([1, 2]))


def test_a_method_put_on_a_built_in_is_not_lost_silently():
    tanh = hf.nl.Tanh()
    tanh.activation = np.sin
    with pytest.warns(UserWarning, match=r"Tanh\.activation"):
        hf.FFNet([1, 1], tanh).save("net.npz")


def test_a_subclass_of_the_net_comes_back_with_its_attributes():
    class Scaled(hf.FFNet):
        def __init__(self, scale):
            super().__init__([1, 2, 1], rng=0)
            self.scale = scale

        def predict(self, x):
            return self.scale * super().predict(x)

    Scaled(5).save("net.npz")
    with pytest.raises(ValueError, match="needs your class Scaled"):
        hf.load("net.npz")
    np.testing.assert_array_equal(
        hf.load("net.npz", classes=Scaled).predict([1]), Scaled(5).predict([1])
    )


def through_joblib(net):
    joblib.dump(net, "net.joblib")
    return joblib.load("net.joblib", mmap_mode="r")


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_joblib]
)
def test_a_copy_trains_on_like_the_original(clone, use_gpu):
    net, data = hf.FFNet([1, 3, 1], rng=0, use_gpu=use_gpu), ([0, 1, 2], [0, 1, 0])
    net.run_epochs(*data, hf.opt.HessianFree(preconditioner="kronecker"), 2, **QUIET)
    twin = clone(net)
    for each in (twin, net):
        each.run_epochs(*data, None, 2, **QUIET)
    np.testing.assert_array_equal(twin.W, net.W)


def test_plain_data_comes_back_with_its_types():
    content = {
        "numbers": [
            None,
            True,
            2**80,
            -0.1,
            float("inf"),
            np.float32(0.1),
            np.uint64(2**63),
            np.False_,
        ],
        "$odd": {(1, 2): {3}, "a.b": slice(1, -1), "": range(3)},
        "a": {"b": np.eye(2, dtype=">f4")},
        "a.b": np.zeros(0, bool),
    }
    assert archive.is_plain(content)
    archive.write("plain.npz", content)
    assert repr(archive.read("plain.npz")) == repr(content)


def test_version_1_opens():
    net = hf.load(DATA / "net-version-1.npz")
    assert net.truncation == (2, 3) and net.rec_layers == [1] and net.optimizer.weight_decay == 0.01
    expected = [0.6562707, 0.6573334, 0.6579928]
    np.testing.assert_allclose(net.predict(np.ones((1, 3, 2)))[0, :, 0], expected, 1e-5)


def rewritten(change):
    """A good file's members, after a change."""
    hf.FFNet([2, 3, 1], rng=0).save("good.npz")
    with np.load("good.npz") as file:
        members = dict(file)
    description = json.loads(members["description"].item())
    change(description, members)
    np.savez("bad.npz", **members | {"description": np.bytes_(json.dumps(description))})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d, _: d.update(version=4), "format version 4.*upgrade"),
        (lambda d, _: d.update(format="keras"), "its format is 'keras'"),
        (lambda d, _: d["layers"][1]["arguments"].update(size=10**15), "weights, not"),
        (lambda d, _: d["loss"].update({"class": "os.system"}), "not one of the library's"),
        (lambda d, _: d.update(frozen=[99]), "out of bounds"),
        (lambda d, _: d["rng"]["$RandomState"]["state"].update(pos=10**9), "out of range"),
        (lambda _, m: m.update(weights=np.array([print])), "does not hold"),
        (lambda _, m: m["weights"].fill(np.nan), "is nan"),
        (lambda _, m: m.pop("weights"), "lacks 'weights.npy'"),
    ],
)
def test_a_wrong_file_is_refused(change, words):
    rewritten(change)
    with pytest.raises(ValueError, match=words):
        hf.load("bad.npz")


def test_foreign_files_are_refused():
    np.savez("other.npz", x=np.ones(3))
    Path("empty").touch()
    Path("pickle").write_bytes(pickle.dumps(hf.FFNet([1, 1])))
    for path in ("other.npz", "empty", "pickle"):
        with pytest.raises(ValueError, match=f"{path} is not a whole file from net.save"):
            hf.load(path)
    with pytest.raises(ValueError, match="load_weights="):
        hf.load(DATA / "xor-0.4.0-weights.npy")
    with pytest.raises(FileNotFoundError):
        hf.load("absent.npz")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_absurd_sizes_allocate_nothing(compression):
    hf.FFNet([2, 3, 1], rng=0).save("good.npz")
    count, header = 10**14 if compression == zipfile.ZIP_STORED else 2**23, io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (count,)}
    )
    with zipfile.ZipFile("good.npz") as good, zipfile.ZipFile("bad.npz", "w", compression) as bad:
        for name in good.namelist():
            padding = bytes(2**25 if compression else 8)
            bad.writestr(
                name, header.getvalue() + padding if name == "weights.npy" else good.read(name)
            )
    tracemalloc.start()
    with pytest.raises(ValueError, match="claims"):
        hf.load("bad.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_damaged_bytes_are_refused_or_harmless():
    good, rng = (DATA / "net-version-1.npz").read_bytes(), np.random.default_rng(0)
    weights, refused = hf.load(DATA / "net-version-1.npz").W, 0
    for trial in range(600):
        damaged = np.frombuffer(good, np.uint8).copy()
        # The zip's directory is at the end, and has no checksum.
        damaged[-rng.integers(1, len(good) if trial % 2 else 300, 2)] = rng.integers(0, 256, 2)
        Path("bad.npz").write_bytes(damaged[: rng.integers(len(good)) if trial % 5 == 0 else None])
        try:
            np.testing.assert_array_equal(hf.load("bad.npz").W, weights)
        except ValueError as error:
            refused += "bad.npz" in str(error) or pytest.fail(str(error))
    assert refused > 300


def places(tree, path=()):
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from places(tree[key])


def test_a_damaged_description_gives_a_net_or_a_refusal():
    with np.load(DATA / "net-version-1.npz") as file:
        members = dict(file)
    oddities = [
        None,
        -1,
        10**12,
        0.5,
        float("nan"),
        "x",
        [],
        {},
        [[]],
        {"@same": 0},
        {"$array": "weights"},
    ]
    rng, loaded = np.random.default_rng(0), 0
    for _ in range(800):
        description = json.loads(members["description"].item())
        spots = list(places(description))
        holder, key = spots[rng.integers(len(spots))]
        holder[key] = oddities[rng.integers(len(oddities))]
        np.savez("bad.npz", **members | {"description": np.bytes_(json.dumps(description))})
        with suppress(ValueError):
            loaded += isinstance(hf.load("bad.npz"), hf.FFNet)
    assert 0 < loaded < 400


def test_weights_that_would_not_open_do_not_replace_a_good_file():
    net = hf.FFNet([1, 1], rng=0)
    net.save("net.npz")
    net.W[1] = np.nan
    with pytest.raises(ValueError, match=r"W\[1\] is nan"):
        net.save("net.npz")
    with pytest.raises(FileNotFoundError, match="folder"):
        hf.load("net.npz").save("absent/net.npz")


def test_a_plant_that_is_handed_over_is_the_nets_own():
    plant = dynamics.Pendulum(np.array([[0.3, -0.5], [1.0, 0.2]]), steps=28)
    net = hf.RNNet([nn.Input(2), nn.Recurrent(3), nn.Dense(2, plant)], rng=0)
    net.save("net.npz")
    other = dynamics.Pendulum(np.zeros((1, 2)), steps=1)
    loaded = hf.load("net.npz", classes=[other])
    assert loaded.layers[-1] is other and loaded.error(None, other) == net.error(None, plant)


def test_attributes_on_the_net_and_in_slots_and_classes_of_one_name():
    class Sine(hf.nl.Nonlinearity):
        __slots__ = ("gain",)

        def activation(self, x):
            return self.gain * x

    twin = Sine()
    twin.gain = 3
    net = hf.FFNet([1, 2, 1], ["linear", globals()["Sine"](2), twin], rng=0, debug=True)
    net.mean = np.arange(3)
    net.save("net.npz")
    loaded = hf.load("net.npz", classes=[Sine, globals()["Sine"]])
    assert loaded.predict([1]) == net.predict([1]) and loaded.mean.sum() == 3 and loaded.debug


def test_a_file_keeps_its_permissions_and_an_optimizer_its_defaults():
    net = hf.FFNet([1, 1])
    net.optimizer = hf.opt.HessianFree()
    Path("net.npz").touch(0o600)
    net.save("net.npz")
    optimizer = hf.load("net.npz").optimizer
    assert Path("net.npz").stat().st_mode & 0o777 == 0o600 and optimizer.preconditioner == "auto"
    assert optimizer.CG_iter == 250
