"""Which device a command takes, on machines that are made up of what torch, the driver and SLURM would report."""

import os

import pytest
import torch

from cm6.errors import UserError
from cm6.hardware import gpus
from cm6.model.trained import Trained

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
GPU_JOB = {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(variables=(), *, cards=2, build="13.0", driver=(12, 4), capability=None, kernels=CUDA_13):
        """torch sees the cards only if they have a `capability`."""
        for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_VISIBLE", "LOCAL_RANK"))]:
            monkeypatch.delenv(name)
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value)
        for name in ["nvidiactl", *(f"nvidia{number}" for number in range(cards))]:
            (tmp_path / name).touch()
        monkeypatch.setattr(gpus, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(gpus, "driver_version", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", build)
        reports = {"is_available": bool(capability), "device_count": cards, "current_device": 0}
        reports |= {"get_device_capability": capability, "get_arch_list": kernels, "get_device_name": "a card"}
        for name, value in reports.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    return make


@pytest.mark.parametrize("variables", [GPU_JOB, {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}, {}])
@pytest.mark.parametrize(
    ("build", "driver", "advice"),
    [
        ("13.0", (12, 4), r"built for CUDA 13\.0, and the driver supports only CUDA 12\.4.*torch==[\d.]+\+cu126 "),
        (None, (12, 4), r"has no CUDA.*whl/cu126"),
        (None, (13, 1), r"has no CUDA.*whl/cu130"),
        ("12.6", (11, 8), "update the driver"),
        ("13.0", None, "driver can't be loaded"),
        ("13.0", (13, 0), "can't start CUDA"),
    ],
)
def test_gpus_that_torch_cannot_use_are_refused_with_the_remedy(machine, variables, build, driver, advice):
    machine(variables, build=build, driver=driver)
    for wanted in ("auto", "cuda"):
        with pytest.raises(UserError, match=advice):
            gpus.choose_device(wanted)


@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        ({}, 0),
        ({"CUDA_VISIBLE_DEVICES": "0"}, 0),
        ({"SLURM_JOB_ID": "7"}, 2),
        ({"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "NoDevFiles"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, 2),
        (GPU_JOB | {"CUDA_VISIBLE_DEVICES": ""}, 2),
    ],
)
def test_a_machine_or_job_with_no_gpu_takes_the_cpu(machine, variables, cards):
    machine(variables, cards=cards)
    assert gpus.choose_device("auto") == torch.device("cpu")
    with pytest.raises(UserError, match="sees no GPU"):
        gpus.choose_device("cuda")


@pytest.mark.parametrize(("capability", "kernels", "build"), [((7, 0), CUDA_13, "cu126"), ((10, 0), CUDA_12, "cu130")])
def test_a_gpu_for_which_torch_has_no_kernels_is_refused(machine, capability, kernels, build):
    machine(capability=capability, kernels=kernels)
    with pytest.raises(UserError, match=f"no kernels for a card.*whl/{build}"):
        gpus.choose_device("auto")


@pytest.mark.parametrize(("capability", "kernels"), [((8, 9), CUDA_12), ((13, 0), CUDA_13), ((9, 4), ["gfx942"])])
def test_a_gpu_that_can_run_the_kernels_of_another_is_taken(machine, capability, kernels):
    machine(capability=capability, kernels=kernels)
    assert gpus.choose_device("auto", 3) == torch.device("cuda", 1)


@pytest.mark.parametrize(("variables", "index"), [({}, 0), ({"LOCAL_RANK": "1"}, 1)])
def test_a_trained_model_goes_to_a_gpu_with_an_index(machine, tmp_path, variables, index):
    machine(variables, capability=(9, 0))
    assert Trained(tmp_path, device="auto").place == torch.device("cuda", index)


def test_a_gpu_job_trains_and_scores_on_the_cpu_only_if_it_is_told_to(cm6, machine, run):
    machine(GPU_JOB)
    with pytest.raises(UserError, match=r"SLURM gave this job a GPU.*run\.device=cpu"):
        run.train("run.device=auto", "train.max_steps=1")
    assert not run.path.exists()
    run.train("run.device=cpu", "train.max_steps=1")
    assert "--device cpu" in cm6("eval", run.path, status=2)
    assert cm6("eval", run.path, "--device=cpu", "--json")["step"] == 1
