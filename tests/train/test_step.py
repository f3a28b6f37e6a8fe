"""One step: its attention, its loss, its optimizers and its size."""

import copy
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tokenloom import TokenloomError
from tokenloom.storage.arrays import Ragged
from tokenloom.tasks.model import attention
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import IGNORED, Decoder, summed_loss
from tokenloom.tasks.model.devices import sampling_precision, should_compile
from tokenloom.tasks.model.memory import GIB, Device, TooLarge, TrainingMemory
from tokenloom.tasks.train.batch import Batch
from tokenloom.tasks.train.config import ComputeConfig, OptimizerConfig, Schedule
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.engine import Engine, RunSize, even_rows
from tokenloom.tasks.train.optim import Muon

CPU = Ranks(torch.device("cpu"))
SHAPE = ModelConfig(vocab_size=60, context=32, layers=2, width=32, heads=4, kv_heads=2, head_width=8, ffn_width=48)
ROOT = Path(__file__).parents[2]


def fresh():
    model = Decoder(SHAPE)
    model.initialize(0, edition=1)  # no matrix is zero, so every one has a gradient
    return model


def engine_of(rows=4, **compute):
    return Engine(fresh(), CPU, RunSize(rows, 32), OptimizerConfig(1e-3, grad_clip=1e9), ComputeConfig(**compute))


def batch_of(*lengths, seed=0, ends=0.1):
    draw = np.random.default_rng(seed)
    return Batch.of(
        Ragged.of([(draw.integers(1, 60, n) * (draw.random(n) > ends)).astype(np.int32) for n in lengths]), 0
    )


def gradients(engine, batch):
    engine.step(engine.split(batch), 1e-3)
    return {name.partition("/")[0]: each * 10 for name, each in engine.optimizers.state() if name.endswith("exp_avg")}


@pytest.mark.parametrize(
    "compute", [{"micro_rows": 1}, {"micro_rows": 4}, {"attention": "plain"}, {"activation_checkpointing": True}]
)
def test_a_steps_gradient_is_that_of_the_mean_over_its_tokens_however_its_rows_are_split(compute):
    batch, model = batch_of(3, 31), fresh()
    ids, supervised = torch.tensor(batch.ids).long(), torch.tensor(batch.supervised)
    logits = model.logits(model(ids[:, :-1], torch.tensor(batch.positions)))
    F.cross_entropy(logits[supervised], ids[:, 1:][supervised]).backward()
    expected = {name: each.grad for name, each in model.named_parameters()}
    torch.testing.assert_close(gradients(engine_of(precision="fp32", **compute), batch), expected, atol=1e-6, rtol=1e-4)


def test_bf16_gives_the_same_gradient_to_its_rounding_and_leaves_the_weights_in_fp32():
    engine, batch = engine_of(precision="bf16"), batch_of(33, 33, 20)
    rough, exact = gradients(engine, batch), gradients(engine_of(precision="fp32"), batch)
    assert all(0 < (rough[name] - exact[name]).norm() < 0.05 * exact[name].norm() for name in exact)
    assert {each.dtype for each in engine.model.parameters()} == {torch.float32}


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=4))
def test_the_bounds_of_a_padded_batch_are_its_documents_and_the_fast_attention_keeps_to_them(rows):
    batch = Batch.of(Ragged.of([np.array(row, np.int32) for row in rows]), 0).padded(5, 10)
    starts = {10 * at + column for at, row in enumerate(rows) for column, token in enumerate(row[:-1]) if token == 0}
    assert starts | set(range(0, 51, 10)) <= set(batch.cu_seqlens())
    assert len(batch.cu_seqlens()) <= len(starts | set(range(0, 51, 10))) + 2 * len(rows)
    positions, cu_seqlens = torch.tensor(batch.positions), torch.tensor(batch.cu_seqlens())
    assert attention.fast_attention_error(positions, cu_seqlens, (4, 2, 8), torch.float32) < 1e-5


def test_in_bf16_the_fast_attention_is_right_for_short_and_long_documents_in_one_row():
    lengths = [7, attention._FP32_BELOW_TOKENS, 1, 40]
    positions, cu_seqlens = (
        torch.cat([torch.arange(n) for n in lengths])[None],
        torch.tensor([0, *lengths]).cumsum(0).int(),
    )
    assert 0 < attention.fast_attention_error(positions, cu_seqlens, (4, 2, 8), torch.bfloat16) < 0.01


def test_the_first_step_refuses_a_fast_attention_that_crosses_documents(monkeypatch):
    right = attention._cpu_attention
    monkeypatch.setattr(attention, "_cpu_attention", lambda *args: right(*args[:3], args[3][args[3] % 32 == 0]))
    with pytest.raises(TokenloomError, match=r"fast attention differs from the plain one.*`attention` to plain"):
        gradients(engine_of(), batch_of(33, 33))


@pytest.fixture
def flash_on_cpu(monkeypatch):
    """PyTorch's `varlen_attn` as a GPU calls it, with only its two innermost kernels spelled out for the CPU."""

    def mix(query, key, value, cu_seqlens, causal):
        document = torch.searchsorted(cu_seqlens, torch.arange(len(query)), right=True)
        visible = document[:, None] == document
        return attention.plain_attention(query[None], key[None], value[None], visible.tril() if causal else visible)[0]

    def forward(query, key, value, cu_seqlens, _, longest, __, dropout, causal, *args, **options):
        assert cu_seqlens.dtype == torch.int32 and cu_seqlens.diff().max() <= longest and query.is_contiguous()
        unused = torch.zeros(query.size(1), len(query))
        return mix(query, key, value, cu_seqlens, causal).contiguous(), unused, *(unused.clone() for _ in range(3))

    def backward(upstream, query, key, value, out, sums, cu_seqlens, _, __, ___, dropout, causal, *args, **options):
        with ThreadPoolExecutor(1) as thread:  # autograd is off in the thread of a kernel
            return thread.submit(differentiate, upstream, (query, key, value), cu_seqlens, causal).result()

    def differentiate(upstream, inputs, cu_seqlens, causal):
        inputs = [each.detach().requires_grad_() for each in inputs]
        return tuple(
            each.contiguous() for each in torch.autograd.grad(mix(*inputs, cu_seqlens, causal), inputs, upstream)
        )

    monkeypatch.setattr(attention, "_cpu_attention", attention._gpu_attention)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.slow
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_gpus_attention_call_is_causal_and_compiles_once_for_any_documents_and_rows(
    flash_on_cpu, monkeypatch, recomputes
):
    torch.compiler.reset()
    monkeypatch.setattr("tokenloom.tasks.train.engine.should_compile", lambda asked, *_: bool(asked))
    compiled = engine_of(compile=True, precision="fp32", activation_checkpointing=recomputes)
    plain = engine_of(attention="plain", precision="fp32")
    batches = [batch_of(33, 33, 33, 33), batch_of(33, 33, 33, 33, ends=0.6), batch_of(33, 7, ends=0), batch_of(2)]
    with torch.compiler.set_stance(force_backend="aot_eager"):
        first = gradients(compiled, batches[0])
    torch.testing.assert_close(first, gradients(plain, batches[0]), atol=1e-6, rtol=1e-4)
    with torch.compiler.set_stance(force_backend="aot_eager"), torch._dynamo.config.patch(error_on_recompile=True):
        for batch in batches[1:]:
            ours, theirs = (each.step(each.split(batch), 1e-3).wait() for each in (compiled, plain))
            assert ours.losses == pytest.approx(theirs.losses, rel=1e-4)


class Watch(TorchDispatchMode):
    """Notes each operation, and the size of the largest result."""

    def __init__(self):
        super().__init__()
        self.largest, self.operations = 0, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operations.add(str(operation))
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_the_chunked_loss_is_cross_entropy_and_never_holds_more_than_a_chunks_logits():
    torch.manual_seed(0)
    hidden, head = torch.randn(100, 4, requires_grad=True), torch.randn(50, 4, requires_grad=True)
    targets = torch.randint(50, (100,)).where(torch.rand(100) < 0.7, IGNORED)
    with Watch() as watch:
        total, each = summed_loss(hidden, head, targets, 16)
        ours = torch.autograd.grad(total * 0.3, (hidden, head))
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="none")
    torch.testing.assert_close(each, expected)
    torch.testing.assert_close(ours, torch.autograd.grad(expected.sum() * 0.3, (hidden, head)))
    assert watch.largest == 16 * 50


def test_a_step_reads_no_value_back_from_the_device():
    engine = Engine(
        fresh(), CPU, RunSize(4, 32), OptimizerConfig(1e-3, "muon"), ComputeConfig(micro_rows=2, attention="plain")
    )
    staged = engine.split(batch_of(33, 33, 33))
    with Watch() as watch:
        engine.step(staged, 1e-3)
    assert "aten._fused_adamw_.default" in watch.operations
    assert not [each for each in watch.operations if re.search("_local_scalar_dense|nonzero|masked_select", each)]


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_muon_takes_the_steps_of_pytorchs(precision):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((16, 48), (48, 16), (16, 48), (24, 24))]
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    stacked, stock = Muon(ours, 0.1, CPU, precision), torch.optim.Muon(theirs, 0.1, adjust_lr_fn="match_rms_adamw")
    for group in stacked.param_groups:
        group["lr"] = 0.1
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            one.grad = other.grad.clone()
        stacked.step()
        stock.step()
    for one, other, before in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.03 * (other - before).norm()


def test_optimizer_state_is_gathered_in_one_order_whatever_order_a_rank_loaded_it_in():
    trained, resumed = engine_of(), engine_of()
    gradients(trained, batch_of(33))
    state = dict(trained.optimizers.state())
    resumed.optimizers.load_state(dict(reversed(state.items())))
    assert [name for name, _ in resumed.optimizers.state()] == list(state)


def test_cosine_falls_to_a_tenth_and_wsd_holds_until_its_decay():
    cosine = [Schedule(0.2).scale(step, 10) for step in range(10)]
    assert cosine[:3] == [0.5, 1.0, 1.0]
    assert cosine[2:] == sorted(cosine[2:], reverse=True)
    assert cosine[-1] == pytest.approx(0.1)
    assert [Schedule(0.2, "wsd", 0.4).scale(step, 10) for step in range(10)] == [0.5, *[1] * 6, 0.75, 0.5, 0.25]
    assert {Schedule(0, "wsd", 0).scale(step, 10) for step in range(10)} == {1}


def test_the_micro_batch_follows_the_memory_and_divides_the_step_evenly():
    def chosen(rows, recomputes):
        need = TrainingMemory("pretrain", SHAPE, 32, 48).estimate(Device("cpu", 0), rows, recomputes).bytes
        engine = engine_of(rows=48, precision="fp32", memory_gb=(need + 9) / 0.85 / GIB)
        return engine.micro_rows, engine.fit.recomputes

    assert [chosen(rows, False) for rows in (1, 7, 47, 99)] == [(1, False), (6, False), (24, False), (48, False)]
    assert chosen(1, True) == (1, True)
    with pytest.raises(TooLarge, match="pretrain needs about"):
        engine_of(memory_gb=0.1)
    assert [even_rows(32, most) for most in (5, 15, 31, 40)] == [4, 8, 16, 32]
    assert even_rows(7, 3) == 2


def test_the_check_of_a_long_rows_attention_holds_no_square_of_its_length(monkeypatch):
    monkeypatch.setattr("tokenloom.tasks.train.engine._CHECKED_TOKENS", 64)
    engine = Engine(fresh(), CPU, RunSize(1, 1024), OptimizerConfig(1e-3), ComputeConfig(precision="fp32"))
    with Watch() as watch:
        gradients(engine, batch_of(1025))
    assert watch.largest < 1024**2 / 10


def test_without_pythons_headers_the_default_goes_on_uncompiled_and_asking_for_it_is_refused(monkeypatch, caplog):
    monkeypatch.setattr("sysconfig.get_path", lambda _: "/nowhere")
    assert not should_compile(None, CPU.device, flops=1e20) and "Python.h" in caplog.text
    with pytest.raises(TokenloomError, match=r"`compile` needs .*Python.h"):
        should_compile(True, CPU.device)


def test_a_gpu_without_bf16_samples_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7 + device.index, 5))
    assert [sampling_precision("auto", torch.device("cuda", n)) for n in (0, 1)] == [torch.float32, torch.bfloat16]


def test_the_flops_behind_mfu_are_those_that_pytorch_counts_and_half_of_full_attention():
    engine = engine_of(rows=1, attention="plain")
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        gradients(engine, batch_of(33, ends=0))
    counts = {str(operation): flops for operation, flops in counter.get_flop_counts()["Global"].items()}
    assert 32 * SHAPE.flops_per_token(32) == counts["aten.mm"] + counts["aten.bmm"] / 2


@pytest.mark.slow
def test_the_gpu_command_runs_every_part_without_the_other_dependencies(tmp_path):
    absent = "datasets fastokens msgspec prefect psutil pydantic pytest rich ruamel typer xxhash"
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules |= dict.fromkeys('{absent}'.split())")
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--out", tmp_path / "gpu.json"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert results["checks"]["passed"] >= 6
    assert all(results[part]["tokens_per_second"] > 0 for part in ("nanocoder", "sft", "sampler", "rl"))
    assert results["checkpoint"]["gib"] > 0 == results["checkpoint"]["resume_error"]


@pytest.mark.parametrize(
    ("fault", "parts"),
    [
        ("decoder.Norm.forward = lambda self, x: x * self.weight.to(x.dtype) * float('nan')", ["sampler"]),
        ("decoder.fast_attention = lambda query, key, value, *_: (query + key + value) / 3", ["nanocoder", "sft"]),
        ("decoder.Decoder.load_state_dict = lambda *_: None", ["checkpoint"]),
    ],
)
def test_the_gpu_command_fails_a_model_that_computes_wrong_numbers(tmp_path, fault, parts):
    program = f"from tokenloom.tasks.model import decoder; {fault}; from benchmarks.gpu import main; main()"
    command = [sys.executable, "-c", program, "--rehearse", "--out", tmp_path / "gpu.json", *parts]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert f"These parts failed: {', '.join(parts)}." in done.stderr
