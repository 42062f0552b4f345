"""Pickles hold plain data and public objects, lose nothing, and open if they are older."""

import copy
import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

import hessianfree as hf
from tests import pickled_kinds
from tests.conftest import SEARCH_PATH
from tests.pickled_kinds import FILE, KINDS, ROWS, VALUES, estimators, go_on, net_of

RELEASED = pickle.loads(FILE.read_bytes())
PUBLIC = {
    *(getattr(part, name) for part in (hf.nn, hf.nl, hf.opt) for name in part.__all__),
    *(getattr(hf.loss_funcs, name) for name in hf.loss_funcs.__all__),
    *(hf.FFNet, hf.RNNet, hf.History, hf.HFRegressor, hf.HFClassifier),
}


def private_names(value):
    """What its pickle names of the library, beside the public classes."""
    names = []

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            if module.startswith("hessianfree") and found not in PUBLIC:
                names.append(f"{module}.{name}")
            return found

    Listing(io.BytesIO(pickle.dumps(value))).load()
    return names


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def through_joblib(value):
    joblib.dump(value, "value.joblib")
    return joblib.load("value.joblib", mmap_mode="r")


def facts(net):
    """What users can see of a net and its optimizer."""
    names = "CG_iter preconditioner damping init_delta last_choice last_update weight_decay plots"
    return [
        *(net.W, net.best_W, net.best_error, net.epoch, net.mask, net.memory_limit, net.offsets),
        *(net.summary(), sorted(vars(net)), net.rng.random()),
        *(getattr(net.optimizer, name, None) for name in names.split()),
    ]


def run(code):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([SEARCH_PATH, str(FILE.parents[3])])}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize("clone", [through_pickle, through_joblib, copy.deepcopy])
@pytest.mark.parametrize("name", KINDS)
def test_a_copy_is_whole_and_goes_on_bit_for_bit(name, clone):
    net = KINDS[name].build()
    history = go_on(name, net, 3)
    assert private_names((net, history)) == []
    root, twin = clone((KINDS[name].root(net), net))
    assert root is KINDS[name].root(twin) and twin.optimizer.net is twin
    np.testing.assert_equal(facts(twin), facts(net))
    for each in (twin, net):
        go_on(name, each, 2)
    np.testing.assert_equal(facts(twin), facts(net))


@pytest.mark.parametrize("again", [lambda x: x, through_pickle, copy.deepcopy])
@pytest.mark.parametrize("name", KINDS)
def test_a_released_pickle_goes_on_as_it_would_have(name, again):
    stored = RELEASED[name]
    root, net, history = again(pickle.loads(stored["pickle"]))
    assert root is KINDS[name].root(net) and net.optimizer.net is net
    assert private_names((net, history)) == []
    assert (net.epoch, net.best_error) == (2, min(history.test_error))
    np.testing.assert_allclose(net.predict(KINDS[name].data[0][:4]), stored["outputs"], 1e-9)
    go_on(name, net, 2)
    # The recurrent net's solves magnify the rounding of another CPU's BLAS to nearly 1e-6.
    atol = 1e-5 if name.startswith("recurrent") else 1e-8
    np.testing.assert_allclose(net.W, stored["later"], 1e-6, atol)


def test_released_pickles_keep_what_users_can_see():
    def opened(name):
        return pickle.loads(RELEASED[name]["pickle"])[1]

    own = opened("own layer first")
    assert (own.mask, own.memory_limit, own.after) == ([0, 3], 2**26, pickled_kinds.halve)
    assert own.layers[1].net is own
    recurrent = opened("recurrent, loss first")
    assert recurrent.loss.set[1].opt is recurrent.optimizer
    optimizer = opened("diagonal").optimizer
    assert optimizer.last_choice == ("diagonal", 5, 300)
    assert optimizer.last_update.loss == optimizer.plots["training error (log)"][-1]
    assert opened("own states").optimizer.log is print


def test_released_optimizers_without_a_net():
    found = [(x.CG_iter, x.preconditioner, x.damping) for x in pickle.loads(RELEASED["optimizers"])]
    assert found == [(250, "auto", 1), (9, None, 0.5)]


def test_estimators_name_no_private_class():
    for fitted, (stored, predictions) in zip(estimators(), RELEASED["estimators"], strict=True):
        released = pickle.loads(stored)
        assert private_names([fitted, released]) == []
        np.testing.assert_array_equal(through_pickle(fitted).predict(ROWS), fitted.predict(ROWS))
        np.testing.assert_allclose(released.predict(ROWS[:9]), predictions)
        assert len(released.validation_loss_curve_) == released.n_iter_


def test_a_net_for_the_gpu_opens_without_one():
    run(f"""
import pickle, sys
net = pickle.loads({RELEASED["on the GPU"]!r})
net = pickle.loads(pickle.dumps(net))
assert net.use_gpu and net.memory_limit == 2**24 and net.W.shape == (3,)
net.use_gpu = False
net.predict([[0, 1]])
assert not {{"pycuda", "sklearn"}} & set(sys.modules)
""")


def test_released_pickles_do_not_depend_on_todays_private_classes():
    run("""
import pickle, sys
from typing import NamedTuple
import hessianfree as hf
from hessianfree.support import old_pickles
from tests.pickled_kinds import FILE, go_on

todays = []
for path, name, stand_in in old_pickles._STAND_INS:
    if module := sys.modules.get(f"hessianfree.{path}"):
        todays.append((module, name, vars(module).pop(name)))
        if issubclass(stand_in, tuple):
            setattr(module, name, NamedTuple(name, [("other", int)]))
old_pickles.provide_names()
stored = pickle.loads(FILE.read_bytes())["K-FAC on minibatches"]
open_stored, waiting = hf.opt.HessianFree._open_stored, []
hf.opt.HessianFree._open_stored = lambda *arguments: waiting.append(arguments)
net = pickle.loads(stored["pickle"])[1]
for module, name, kind in todays:  # only now may the library run again
    setattr(module, name, kind)
open_stored(*waiting[0])
go_on("K-FAC on minibatches", net, 2)
assert abs(net.W - stored["later"]).max() < 1e-6
""")


def test_an_optimizer_that_pickles_its_own_attributes():
    net = net_of(optimizer=pickled_kinds.CopyingOptimizer(preconditioner="kronecker"))
    net.optimizer.log = lambda words: None
    go_on("exact", net, 2)
    twin = through_pickle(net)
    assert private_names(net) == [] and twin.optimizer.log is print
    np.testing.assert_equal(*(go_on("exact", x, 2).train_error for x in (twin, net)))


def test_a_net_that_could_not_be_saved_still_pickles():
    net = net_of()
    net.W[0], net.mask, net.layers[1] = np.nan, "not yet", "relu"
    twin = through_pickle(net)
    assert np.isnan(twin.W[0]) and (twin.mask, twin.layers[1]) == ("not yet", "relu")


def test_threads_may_be_the_first_to_use_an_unpickled_net():
    net = net_of()
    twin = through_pickle(net)
    with ThreadPoolExecutor(4) as pool:
        errors = set(pool.map(lambda _: twin.error(None, ROWS, VALUES), range(4)))
    assert errors == {net.error(None, ROWS, VALUES)}


@pytest.mark.parametrize("make", [lambda: hf.FFNet([1, 1]), hf.opt.HessianFree])
def test_the_pickle_of_a_later_version_is_refused(make):
    stored = pickle.dumps(make(), 0)
    start = stored.index(b"Vversion")
    with pytest.raises(ValueError, match=r"format version 4.*upgrade hessianfree"):
        pickle.loads(stored[:start] + stored[start:].replace(b"I3\n", b"I4\n", 1))
