"""The GPU's training, sampling and RL against the plain computation. These are the part `checks` of `gpu.py`."""

import sys
import tempfile
import unittest
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tokenloom.storage.arrays import Ragged
from tokenloom.tasks.model.attention import fast_attention_error
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.devices import use_repeatable_kernels
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.weights import dump_weights
from tokenloom.tasks.rl.loss import Learner, LearnerConfig
from tokenloom.tasks.rl.publisher import WeightPublisher
from tokenloom.tasks.train.batch import Batch
from tokenloom.tasks.train.config import ComputeConfig, OptimizerConfig
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.engine import Engine, RunSize

REHEARSAL = "--rehearse" in sys.argv
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")
SHAPE = ModelConfig(vocab_size=512, context=128, layers=2, width=128, heads=2, kv_heads=1, head_width=64, ffn_width=256)
TUNED = {"precision": "bf16", "compile": not REHEARSAL, "micro_rows": 2}


def batch_of(seed, rows=4):
    """Documents of random length that count upwards, which a model can learn."""
    draw = np.random.default_rng(seed)
    ids = 1 + (draw.integers(511, size=(rows, 1)) + np.arange(129)) % 511
    return Batch.of(Ragged.of(list((ids * (draw.random(ids.shape) > 0.03)).astype(np.int32))), 0)


def engine_of(optimizer="muon", **compute):
    model = Decoder(SHAPE)
    model.initialize(0, edition=1)  # no matrix is zero, so every one has a gradient
    return Engine(model, Ranks(DEVICE), RunSize(4, 128), OptimizerConfig(3e-3, optimizer), ComputeConfig(**compute))


def losses(engine, steps):
    found = [engine.step(engine.split(batch_of(step, 4 - step % 3)), 3e-3).wait() for step in steps]
    return np.array([each.losses[0] / each.tokens[0] for each in found])


class Checks(unittest.TestCase):
    def test_the_fast_attention_is_causal_and_keeps_to_documents(self):
        batch = batch_of(0)
        positions, cu_seqlens = (torch.tensor(each, device=DEVICE) for each in (batch.positions, batch.cu_seqlens()))
        for like in ((4, 4, 64), (4, 2, 64), (2, 1, 128)):
            self.assertLess(fast_attention_error(positions, cu_seqlens, like, torch.bfloat16), 0.03)

    def test_the_tuned_path_learns_as_the_plain_one_does(self):
        for optimizer in ("adamw", "muon"):
            tuned = engine_of(optimizer, **TUNED)
            plain = losses(engine_of(optimizer, precision="fp32", attention="plain", compile=False), range(20))
            self.assertTrue(tuned.fast)
            self.assertLess(plain[-1], 0.9 * plain[0])
            np.testing.assert_allclose(losses(tuned, range(20)), plain, rtol=0.03)

    def test_deterministic_runs_end_with_equal_weights(self):
        self.addCleanup(torch.use_deterministic_algorithms, False)
        first, second = (engine_of(deterministic=True, **TUNED) for _ in range(2))
        np.testing.assert_array_equal(losses(first, range(5)), losses(second, range(5)))
        torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)

    @unittest.skipIf(REHEARSAL, "needs a GPU")
    def test_later_steps_neither_compile_nor_wait_for_the_device(self):
        losses(engine := engine_of(**TUNED), range(4))
        staged = [engine.split(batch_of(seed, rows)) for seed, rows in ((10, 4), (11, 1))]
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        with torch.compiler.set_stance("fail_on_recompile"):
            pending = [engine.step(each, 3e-3) for each in staged]
        torch.cuda.set_sync_debug_mode("default")
        self.assertEqual([each.wait().tokens for each in pending], [[512], [128]])

    def test_transformers_gives_the_logits_of_a_trained_model(self):
        from transformers import AutoModelForCausalLM

        losses(engine := engine_of(**TUNED), range(5))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_bytes(SHAPE.to_config(0, 0))
            Path(folder, "model.safetensors").write_bytes(dump_weights(engine.model))
            theirs = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
        ids, model = torch.arange(100, device=DEVICE)[None], engine.model.place(DEVICE, torch.float32)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            torch.testing.assert_close(model.logits(model(ids, ids)), theirs(ids).logits, atol=1e-3, rtol=1e-3)

    def test_the_samplers_graphs_follow_new_weights_and_agree_with_a_plain_pass(self):
        served, trained = (engine_of(precision="fp32", attention="plain", compile=False) for _ in range(2))
        sampler = DecoderSampler(served.model, fixed_shapes=True)
        publisher, sampling = WeightPublisher(served.model), Sampling(40, 0.7, tuple(range(20)))
        requests = [Request(tuple(range(30, 30 + length)), tuple(range(length, length + 6))) for length in (3, 70, 100)]
        for version in (1, 2):
            losses(trained, range(3))
            for name, tensor in trained.model.state_dict().items():
                publisher.stage(version, name, tensor)
            if not REHEARSAL:
                torch.cuda.synchronize()
            publisher.publish(version)
            for request, group in zip(requests, sampler.sample(requests, sampling), strict=True):
                for each in group:
                    ids = torch.tensor([request.prompt + each.ids], device=DEVICE)
                    hidden = trained.model(ids, torch.arange(ids.size(1), device=DEVICE)[None])
                    plain = (trained.model.logits(hidden)[0, len(request.prompt) - 1 : -1] / 0.7).log_softmax(-1)
                    np.testing.assert_allclose(each.logprobs, plain[range(len(each.ids)), each.ids].tolist(), atol=1e-3)

    def test_in_bf16_the_ratio_is_near_one_and_deterministic_updates_repeat(self):
        self.addCleanup(torch.use_deterministic_algorithms, False)
        use_repeatable_kernels()
        sampling, prompt, found = Sampling(30, 0.7, (), 0.9), tuple(range(30, 80)), []
        for _ in range(2):
            served, trained = (engine_of("adamw", precision="bf16", compile=False) for _ in range(2))
            (samples,) = DecoderSampler(served.model, fixed_shapes=True).sample(
                [Request(prompt, tuple(range(8)))], sampling
            )
            group = [SimpleNamespace(**vars(each), prompt_ids=prompt, reward=at % 2) for at, each in enumerate(samples)]
            if not REHEARSAL:
                trained.model.compile_layers()
            config = LearnerConfig(1e-3, sampling.temperature, 256, packed=True)
            found.append(Learner(config, trained.model, None, trained.optimizers, trained.ranks).update([group]))
        self.assertAlmostEqual(found[0]["ratio"], 1, delta=0.02)
        self.assertEqual(*found)
