"""Experts that came in NVFP4 keep their codes through a run, until an update changes them."""

import shutil

import pytest

from megatron_fp4.training.algorithms.grpo import train
from tests.support.exports import export, save_foreign_nvfp4_model
from tests.support.hf_models import read_tensors
from tests.support.numbers import assert_same_tensors
from tests.support.resuming import assert_same_run, repeatable_metrics, saved_tensors
from tests.support.runs import tiny_config

FROZEN = "learner.freeze=[*.0.mlp.gate_up.*,*.0.mlp.down.*]"


def run(folder, steps, *settings):
    train(tiny_config(f"run.dir={folder}", f"run.steps={steps}", *settings))
    return folder


def first_layers_experts(folder):
    tensors = read_tensors(folder).items()
    return {name: t for name, t in tensors if ".0.mlp.experts." in name and "weight" in name}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_foreign_nvfp4_model(tmp_path_factory.mktemp("foreign"))


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), 2, f"model.path={model}", FROZEN)


def test_a_resumed_run_with_imported_codes_equals_an_uninterrupted_one(model, unbroken, tmp_path):
    for steps in (1, 2):
        run(tmp_path, steps, f"model.path={model}", FROZEN)
    assert_same_run(tmp_path, unbroken, 2)


def test_the_export_has_the_codes_that_were_imported(model, unbroken, tmp_path):
    exported = first_layers_experts(export(unbroken, "nvfp4", tmp_path / "export"))
    assert len(exported) == 4 * 3 * 3
    assert_same_tensors(exported, first_layers_experts(model))


def test_experts_that_were_updated_store_no_codes(unbroken):
    assert {name for name in saved_tensors(unbroken, 2) if name.startswith("nvfp4.")} == {
        f"nvfp4.{part}.decoder.layers.0.mlp.{projection}.weight"
        for part in ("codes", "scales", "outer")
        for projection in ("gate_up", "down")
    }


def test_the_kl_reference_keeps_the_codes_of_experts_that_now_train(unbroken, tmp_path):
    origin = shutil.copytree(unbroken, tmp_path / "origin")
    settings = (f"model.path={origin}", "algorithm.kl_coef=0.1")
    run(tmp_path / "unbroken", 2, *settings)
    run(tmp_path / "resumed", 1, *settings)
    shutil.rmtree(origin)
    assert_same_run(run(tmp_path / "resumed", 2, *settings), tmp_path / "unbroken", 2)
    assert repeatable_metrics(tmp_path / "resumed")[1]["train/kl"] > 0
