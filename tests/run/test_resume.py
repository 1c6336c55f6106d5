import os
import shutil
import signal

import pytest
import torch

from megatron_fp4 import UserError, load_config
from megatron_fp4.data import PromptSet
from megatron_fp4.run.progress import Progress
from megatron_fp4.training.algorithms.grpo import GRPO, train
from megatron_fp4.training.algorithms.sft import sft
from megatron_fp4.training.trainer import open_run
from megatron_fp4.weights.checkpoint.folder import verify
from tests.support.resuming import (
    assert_same_run,
    board_steps,
    checkpoint_names,
    contents,
    repeatable_metrics,
    saved_tensors,
    write_hf_model,
)
from tests.support.runs import read_rows, tiny_config, write_rows

KL = "algorithm.kl_coef=0.1"


def config_of(run_dir, steps, *settings):
    shared = ("rollout.max_new_tokens=2", "optim.warmup_steps=3", "optim.weight_decay=0.1")
    return tiny_config(f"run.dir={run_dir}", f"run.steps={steps}", *shared, *settings)


def logged_steps(run_dir):
    return [row["step"] for row in read_rows(run_dir / "metrics.jsonl")]


def crash_after(config, last):
    """Train up to step `last` and leave without a final save, as a crash would."""
    with open_run(config, GRPO) as run:
        grpo = GRPO(run)
        for step in range(run.checkpointer.saved.step + 1, last + 1):
            run.finish_step(step, grpo.step(step))


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-steps")
    train(config_of(folder, 2))
    return folder


@pytest.fixture
def run_dir(two_steps, tmp_path):
    return shutil.copytree(two_steps, tmp_path / "run")


def test_the_kl_reference_survives_deleting_the_run_that_it_came_from(run_dir, tmp_path):
    settings = (KL, f"model.path={run_dir}", "algorithm.minibatches=2")
    train(config_of(tmp_path / "unbroken", 4, *settings))
    train(config_of(tmp_path / "resumed", 2, *settings))
    shutil.rmtree(run_dir)
    train(config_of(tmp_path / "resumed", 4, *settings))
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", 4)
    assert repeatable_metrics(tmp_path / "resumed")[2]["train/kl"] > 0


def test_only_the_kl_penalty_needs_the_original_hugging_face_model(tmp_path):
    write_hf_model(tmp_path / "model")
    settings = (KL, f"model.path={tmp_path / 'model'}")
    train(config_of(tmp_path / "unbroken", 2, *settings))
    for steps in (1, 2):
        train(config_of(tmp_path / "resumed", steps, *settings))
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", 2)

    shutil.rmtree(tmp_path / "model")
    with pytest.raises(UserError, match="KL penalty needs the model that this run started from"):
        train(config_of(tmp_path / "resumed", 3, *settings))
    train(config_of(tmp_path / "resumed", 3, *settings, "algorithm.kl_coef=0"))
    assert logged_steps(tmp_path / "resumed") == [1, 2, 3]


def test_a_resumed_sft_run_equals_an_uninterrupted_one(tmp_path):
    sft(config_of(tmp_path / "unbroken", 3))
    for steps in (1, 3):
        sft(config_of(tmp_path / "resumed", steps))
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", 3)


def test_a_resume_moves_unsaved_steps_aside_and_drops_half_written_records(run_dir, capsys):
    crash_after(config_of(run_dir, 9, "run.rollouts_every=1"), 4)
    unsaved, rollouts = read_rows(run_dir / "metrics.jsonl")[2:], contents(run_dir / "rollouts")
    for path in (*run_dir.glob("*.jsonl"), *run_dir.glob("tensorboard/*")):
        with path.open("ab") as file:
            file.write(b'{"step": 5, "reward/mean": 0.')
    train(config_of(run_dir, 3))
    assert logged_steps(run_dir) == board_steps(run_dir) == [1, 2, 3]
    assert [row["step"] for row in read_rows(run_dir / "samples.jsonl")] == [1, 1, 2, 2, 3, 3]

    aside = run_dir / "rewound-1"
    assert f"is now in {aside}" in capsys.readouterr().err
    assert read_rows(aside / "metrics.jsonl") == unsaved
    assert board_steps(aside) == [3, 4]
    assert [row["step"] for row in read_rows(aside / "samples.jsonl")] == [3, 3, 4, 4]
    assert sorted(contents(aside / "rollouts").values()) == sorted(rollouts.values())
    train(config_of(run_dir, 3))
    assert list(run_dir.glob("rewound-*")) == [aside]


def test_saves_follow_save_every_and_only_the_newest_checkpoints_are_kept(run_dir):
    train(config_of(run_dir, 7, "run.save_every=2", "run.keep_checkpoints=3"))
    assert checkpoint_names(run_dir) == ["step-000004", "step-000006", "step-000007"]


@pytest.mark.parametrize("request_", ["file", signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_request_ends_the_run_after_its_step_with_a_save(run_dir, request_, request):
    # The tests themselves may run under nohup.
    hang_up = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, hang_up))
    handler = signal.getsignal(signal.SIGINT)
    with open_run(config_of(run_dir, 5), GRPO) as run:
        for step in run.steps():
            if request_ == "file":
                (run_dir / "stop").touch()
            else:
                os.kill(os.getpid(), request_)
            run.finish_step(step, GRPO(run).step(step))
    assert logged_steps(run_dir) == [1, 2, 3]
    assert checkpoint_names(run_dir) == ["step-000002", "step-000003"]
    assert not (run_dir / "stop").exists()
    assert signal.getsignal(signal.SIGINT) is handler


def test_the_configs_optimizer_settings_win_over_the_saved_run(run_dir):
    train(config_of(run_dir, 3, "optim.lr=0", "optim.beta1=0.9", "optim.beta2=0"))
    before, after = saved_tensors(run_dir, 2), saved_tensors(run_dir, 3)
    master, first, second = (
        f"optimizer.state.{kind}.output_layer.weight" for kind in ("param", "exp_avg", "exp_avg_sq")
    )
    assert torch.equal(after[master], before[master])
    gradient = (after[first] - 0.9 * before[first]) / 0.1
    torch.testing.assert_close(after[second], gradient**2, rtol=1e-3, atol=1e-10)


def test_a_finished_run_says_so_and_changes_nothing(run_dir, capsys):
    before = contents(run_dir)
    train(config_of(run_dir, 2, "optim.lr=1"))
    printed = capsys.readouterr().err
    assert "is finished, at step 2" in printed
    assert "was trained with other values of optim.lr" in printed
    assert contents(run_dir) == before


def test_a_run_that_never_saved_restarts_and_moves_its_old_logs_aside(tmp_path, capsys):
    crash_after(config_of(tmp_path, 9), 2)
    train(config_of(tmp_path, 1))
    assert "starts again at step 1" in capsys.readouterr().err
    assert logged_steps(tmp_path) == board_steps(tmp_path) == [1]
    assert logged_steps(tmp_path / "attempt-1") == [1, 2]


@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/step-000002"])
def test_a_run_whose_checkpoints_are_gone_never_starts_over(run_dir, lost):
    shutil.rmtree(run_dir / lost)
    with pytest.raises(UserError, match="its checkpoints are gone"):
        train(config_of(run_dir, 3))
    assert logged_steps(run_dir) == [1, 2]


@pytest.mark.parametrize(
    ("command", "setting", "message"),
    [
        (train, "model.experts=8", "experts=4, not 8"),
        (train, "run.seed=1", "run.seed=0, not 1"),
        (sft, "run.seed=0", "the command `train`, not `sft`"),
    ],
)
def test_a_resume_with_another_shape_seed_or_command_is_refused_and_changes_nothing(
    run_dir, command, setting, message
):
    before = contents(run_dir)
    with pytest.raises(UserError, match=message):
        command(config_of(run_dir, 3, setting))
    assert contents(run_dir) == before


@pytest.mark.parametrize("steps", [2, 3], ids=["finished", "unfinished"])
def test_a_resume_with_another_model_path_is_refused_by_name(run_dir, tmp_path, steps):
    write_hf_model(tmp_path / "model")
    before = contents(run_dir)
    with pytest.raises(UserError, match=f"model.path=null, not {tmp_path / 'model'}"):
        train(config_of(run_dir, steps, f"model.path={tmp_path / 'model'}"))
    assert contents(run_dir) == before


def test_the_kl_reference_may_move_but_not_change(tmp_path):
    first, moved, run = tmp_path / "model", tmp_path / "moved", tmp_path / "run"
    write_hf_model(first)
    train(config_of(run, 1, KL, f"model.path={first}"))
    first.rename(moved)
    write_hf_model(first)
    with pytest.raises(UserError, match=f"started from, {first}, which now holds other weights"):
        train(config_of(run, 2, KL, f"model.path={first}"))
    for steps in (2, 3):
        train(config_of(run, steps, KL, f"model.path={moved}"))
    with pytest.raises(UserError, match=f"model.path={moved}, not {first}"):
        train(config_of(run, 4, KL, f"model.path={first}"))
    assert logged_steps(run) == [1, 2, 3]


def test_a_resume_with_another_tokenizer_is_refused(run_dir):
    with pytest.raises(UserError, match="another tokenizer"):
        train(config_of(run_dir, 4, "model.tokenizer=digits", "model.vocab_size=257"))


def test_a_resume_that_takes_no_step_does_not_change_the_runs_recipe(run_dir):
    with open_run(config_of(run_dir, 3, "precision.recipe=bf16"), GRPO):
        pass
    assert load_config(None, [f"model.path={run_dir}"]).precision.recipe == "nvfp4"


def test_a_trained_runs_eval_limit_follows_a_raised_rollout_limit(run_dir):
    config = load_config(run_dir / "config.yaml", ["rollout.max_new_tokens=9"])
    assert config.eval.max_new_tokens == 9


def test_changed_data_is_detected_and_data_restart_rewinds_it_only_once(tmp_path, capsys):
    def step_on(letter, step, *settings):
        rows = [{"prompt": f"{letter}{number}"} for number in range(20)]
        data = f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"
        train(config_of(tmp_path / "run", step, data, "data.shuffle=false", *settings))
        first_prompt = read_rows(tmp_path / "run/samples.jsonl")[-1]["prompt"]
        return first_prompt, "data has changed" in capsys.readouterr().err

    assert step_on("a", 1) == ("a0", False)
    assert step_on("b", 2) == ("b3", True)
    assert step_on("c", 3, "data.restart=true") == ("c0", True)
    assert step_on("c", 4, "data.restart=true") == ("c3", False)


def test_a_checkpoint_records_the_revision_of_hub_data(tmp_path, monkeypatch):
    read = PromptSet.__init__

    def read_from_hub(rows, *arguments, **options):
        read(rows, *arguments, **options)
        rows.revisions["owner/name"] = "0123abc"

    monkeypatch.setattr(PromptSet, "__init__", read_from_hub)
    train(config_of(tmp_path, 1))
    saved = Progress.read(tmp_path / "checkpoints/step-000001")
    assert saved.data_revisions == {"owner/name": "0123abc"}


def test_a_resume_may_freeze_a_weight_but_not_unfreeze_one(run_dir):
    train(config_of(run_dir, 3, "learner.freeze=*.router.*"))
    router = "decoder.layers.0.mlp.router.weight"
    assert torch.equal(saved_tensors(run_dir, 3)[router], saved_tensors(run_dir, 2)[router])
    with pytest.raises(UserError, match=r"Keep learner\.freeze as it was"):
        train(config_of(run_dir, 4))


def test_a_second_job_in_the_same_folder_is_refused(run_dir):
    with (
        open_run(config_of(run_dir, 3), GRPO),
        pytest.raises(UserError, match="Another job is training"),
    ):
        train(config_of(run_dir, 3))


@pytest.mark.parametrize("file", ["tensors/__0_0.distcp", "tokenizer.json", "progress.json"])
def test_a_full_disk_during_a_save_leaves_the_only_checkpoint_whole(run_dir, file):
    with open_run(config_of(run_dir, 3, "run.keep_checkpoints=1"), GRPO) as run:
        draft = run_dir / "checkpoints/step-000003.unfinished"
        (draft / "tensors").mkdir(parents=True)
        (draft / file).symlink_to("/dev/full")
        with pytest.raises(UserError, match=r"Cannot write to run\.dir.*No space left on device"):
            run.finish_step(3, GRPO(run).step(3))
    assert checkpoint_names(run_dir) == ["step-000002"]
    verify(run_dir / "checkpoints/step-000002")


def test_a_full_disk_while_logging_is_a_user_error(run_dir):
    with open_run(config_of(run_dir, 3), GRPO) as run:
        (run_dir / "samples.jsonl").unlink()
        (run_dir / "samples.jsonl").symlink_to("/dev/full")
        with pytest.raises(UserError, match=r"Cannot write to run\.dir.*No space left on device"):
            run.finish_step(3, GRPO(run).step(3))


def test_moving_a_damaged_checkpoint_away_resumes_from_the_previous_one(run_dir):
    train(config_of(run_dir, 3))
    unbroken, newest = repeatable_metrics(run_dir), run_dir / "checkpoints/step-000003"
    os.truncate(newest / "tensors/__0_0.distcp", 1000)
    with pytest.raises(UserError, match=r"is damaged.*move it away to go back to step-000002"):
        train(config_of(run_dir, 4))
    newest.rename(newest.with_suffix(".damaged"))
    train(config_of(run_dir, 3))
    assert repeatable_metrics(run_dir) == unbroken
