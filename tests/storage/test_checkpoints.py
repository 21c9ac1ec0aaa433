import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

import dpjax
from dpjax.data.synthetic import simulate_gaussian_clusters
from dpjax.inference.mcmc import chains
from dpjax.runtime import memory
from dpjax.storage.checkpoint import CheckpointFile
from tests.fits import FRAME, survey

# Other tests compile the same shapes.
SHORT_RUN = {"chains": 2, "warmup": 60, "draws": 60, "thin": 2}
LEARNED_DISCOUNT_PRIOR = dpjax.PitmanYor(discount=dpjax.Beta(1, 3))


def is_same_result(first, second):
    return (
        np.array_equal(first.draws.partitions, second.draws.partitions)
        and np.array_equal(first.elbo, second.elbo)
        and all(np.array_equal(x, second.traces[name]) for name, x in first.traces.items())
    )


@pytest.fixture
def checkpoint_copies(monkeypatch, tmp_path):
    """Copies of the checkpoint after every possible write, which a killed run could leave."""
    copies, write = [], CheckpointFile._write_file

    def write_and_copy(self, name, content):
        write(self, name, content)
        if self.path.name == "uninterrupted.npz":
            copies.append((name, shutil.copy(self.path, tmp_path / f"{len(copies)}.npz")))

    monkeypatch.setattr(CheckpointFile, "_write_file", write_and_copy)
    monkeypatch.setattr(
        CheckpointFile, "is_due", lambda self: self.path.name == "uninterrupted.npz"
    )
    return copies


@pytest.mark.parametrize(
    ("data", "options", "phases"),
    [
        (FRAME, SHORT_RUN, {"searches", "chains"}),
        (FRAME, {"method": "vi"}, {"searches"}),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                (FRAME, {"chains": 2, "max_sweeps": 1500}, {"searches", "chains"}),
                (survey(), SHORT_RUN | {"method": "walker"}, {"searches", "chains"}),
                (simulate_gaussian_clusters(20_000, 3, 6, 0)[0], {"method": "vi"}, {"searches"}),
                (FRAME, {"method": dpjax.VI(8, moves=False, max_iter=30)}, {"searches"}),
                (FRAME, {"method": "svi"}, {"searches", "passes"}),
                (
                    FRAME,
                    SHORT_RUN | {"method": "collapsed", "prior": LEARNED_DISCOUNT_PRIOR},
                    {"searches", "chains"},
                ),
                (FRAME, SHORT_RUN | {"method": "nuts"}, {"searches", "chains"}),
            ]
        ),
    ],
)
def test_resuming_from_any_checkpoint_matches_the_uninterrupted_run(
    data, options, phases, checkpoint_copies, tmp_path
):
    expected = dpjax.fit(data, **options)
    assert is_same_result(
        expected, dpjax.fit(data, **options, checkpoint=tmp_path / "uninterrupted.npz")
    )
    assert {name for name, _ in checkpoint_copies} == phases
    for phase in phases:
        paths = [path for name, path in checkpoint_copies if name == phase]
        for index in np.linspace(0, len(paths) - 1, 5).astype(int):
            assert is_same_result(
                expected, dpjax.fit(data, **options, checkpoint=paths[index], resume=True)
            )


def test_keyboard_interrupt_saves_the_state_and_resuming_repeats_no_sweeps(monkeypatch, tmp_path):
    path, run_batches, ends = tmp_path / "run.npz", chains.Chains._run_batches, []
    expected = dpjax.fit(FRAME, **SHORT_RUN)

    def run_and_interrupt(self, end):
        run_batches(self, end)
        ends.append(end)
        if len(ends) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(chains.Chains, "_run_batches", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        dpjax.fit(FRAME, **SHORT_RUN, checkpoint=path)
    assert is_same_result(expected, dpjax.fit(FRAME, **SHORT_RUN, checkpoint=path, resume=True))
    assert ends[3] == ends[2] > ends[0]


def test_a_finished_run_is_extended(tmp_path):
    path, longer = tmp_path / "run.npz", SHORT_RUN | {"draws": 150}
    dpjax.fit(FRAME, **SHORT_RUN, checkpoint=path)
    extended = dpjax.fit(FRAME, **longer, checkpoint=path, resume=True)
    assert is_same_result(extended, dpjax.fit(FRAME, **longer))
    with pytest.raises(dpjax.InputError, match="150 draws already"):
        dpjax.fit(FRAME, **SHORT_RUN, checkpoint=path, resume=True)


def test_a_mismatched_or_corrupt_checkpoint_is_rejected_and_unchanged(tmp_path):
    path, changed = tmp_path / "run.npz", FRAME.copy()
    changed.iloc[7, 1] += 1
    dpjax.fit(FRAME, method="vi", checkpoint=path)
    original_content = path.read_bytes()
    for name, options in {
        "data": {"data": changed},
        "seed": {"seed": 1},
        "chains": {"chains": 2},
        "prior": {"prior": dpjax.DirichletProcess(2.0)},
        "family": {"family": dpjax.families.Gaussian(kappa=0.5)},
        "method": {"method": dpjax.VI(tol=1e-3)},
    }.items():
        with pytest.raises(dpjax.InputError, match=f"differs in '{name}'"):
            dpjax.fit(**{"data": FRAME, "method": "vi"} | options, checkpoint=path, resume=True)
    with pytest.raises(dpjax.InputError, match="resume=True"):
        dpjax.fit(FRAME, method="vi", checkpoint=path)
    assert path.read_bytes() == original_content
    for damaged in (
        b"",
        original_content[:-40],
        original_content[:200] + b"!" + original_content[201:],
    ):
        path.write_bytes(damaged)
        with pytest.raises(dpjax.InputError, match="damaged"):
            dpjax.fit(FRAME, method="vi", checkpoint=path, resume=True)


@pytest.mark.long
def test_a_changed_custom_function_changes_the_fingerprint(tmp_path):
    from numpyro import distributions as dist

    def fit_student_t(df):
        family = dpjax.families.Custom(lambda loc: dist.StudentT(df, loc), loc=dist.Normal(0, 9))
        options = {"method": dpjax.VI(2, moves=False, max_iter=2), "chains": 1, "resume": True}
        return dpjax.fit(FRAME.eruptions, family=family, checkpoint=tmp_path / "run.npz", **options)

    assert np.array_equal(fit_student_t(4.0).elbo, fit_student_t(4.0).elbo)
    with pytest.raises(dpjax.InputError, match="differs in 'family'"):
        fit_student_t(5.0)


def test_a_full_disk_keeps_the_previous_checkpoint_and_the_run_finishes(monkeypatch, tmp_path):
    path = tmp_path / "run.npz"
    dpjax.fit(FRAME, **SHORT_RUN, checkpoint=path)
    original_content = path.read_bytes()

    def raise_disk_full(file, **arrays):
        file.write(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.warns(UserWarning, match="No space left"):
        post = dpjax.fit(FRAME, **SHORT_RUN | {"draws": 80}, checkpoint=path, resume=True)
    assert post.num_clusters.shape == (2, 80)
    assert path.read_bytes() == original_content and list(Path(tmp_path).iterdir()) == [path]


def test_an_oversized_job_is_rejected_with_feasible_settings(monkeypatch):
    monkeypatch.setattr(memory, "measure_free_memory", lambda device: (2e9, np.inf))
    with pytest.raises(
        dpjax.InputError, match=r"2\.0 GB is free.*chains=\d+,.*method='vi'"
    ) as info:
        dpjax.fit(np.random.default_rng(0).normal(size=100_000), chains=60_000)
    assert 100 < int(str(info.value).partition("chains=")[2].partition(",")[0]) < 2500
    with pytest.raises(dpjax.InputError, match=r"draws=\d+ with thin="):
        dpjax.fit(FRAME, draws=10**8)
    with pytest.raises(dpjax.InputError, match=r"draws=\d+ and a larger thin"):
        dpjax.fit_many([FRAME] * 40, chains=64, draws=10_000)
