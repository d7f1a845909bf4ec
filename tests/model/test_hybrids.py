"""The models with recurrent layers match their oracles, wherever their state has been. Its faults are silent."""

import functools
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.checkpoints.describe import describe_decoder, shard_decoder
from ascua.checkpoints.folder import read_config
from ascua.checkpoints.load import fill_decoder
from ascua.checkpoints.opening import open_with_mtp
from ascua.kernels import cpu
from ascua.kernels.batch import Batch, StateBatch
from ascua.server.engine.planner.memory import size_of
from ascua.sharding.devices import Devices
from ascua.sharding.mesh import Mesh
from ascua.sharding.rules import RULES
from support import heads, hybrids, releases
from support.live import with_support
from support.oracle import recorded
from support.shapes import describe
from support.stepping import TENTATIVE, TOKENS, Chunk, Request, Stepper, error_in_any_chunks, error_of, feed, text_of

# The first two have all that the others have but Kimi-Linear's unbounded decay, which test_parity.py covers.
MODELS = [
    "glm-5.3-flash",
    "kimi-k3.1",
    *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("kimi-linear", "kimi-k3")),
]


@pytest.fixture(scope="module")
def stepper_of(tmp_path_factory):
    return functools.cache(lambda name: Stepper(releases.write_release(tmp_path_factory.mktemp("model"), name)))


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_in_whole_chunks(stepper_of, name):
    run, rows = recorded(name)["runs"][1], []
    for first in range(0, len(text_of(run)), TOKENS):
        tokens = text_of(run)[first : first + TOKENS]
        rows += list(stepper_of(name).step([Chunk(0, first, tokens, first, 0, first + len(tokens), 0)])[0])
    assert error_of(rows, run) < 0.002


@pytest.mark.parametrize("name", MODELS)
def test_any_chunks_with_rejected_drafts_and_denied_steps(stepper_of, name):
    assert np.max([error_in_any_chunks(stepper_of(name), name, seed) for seed in range(2)]) < 0.002


@pytest.mark.parametrize("name", MODELS)
def test_two_requests_resume_from_one_snapshot(stepper_of, name):
    stepper, run, rng = stepper_of(name), recorded(name)["runs"][1], random.Random(0)
    table = stepper.table.copy()
    for at in (64, 128):
        feed(stepper, [Request(text_of(run), 0, rng, snapshot_at=at, snapshot=6)], rng)
        stepper.table[1:3, : at // 64] = table[0, : at // 64]
        resumed = [Request(text_of(run), slot, rng, start=at, source=6) for slot in (1, 2)]
        feed(stepper, resumed, rng)
        stepper.table = table.copy()
        assert np.max([error_of(request.rows, run) for request in resumed]) < 0.002


def test_a_snapshot_may_lie_among_the_replayed_rows(stepper_of):
    stepper, run = stepper_of("kimi-k3.1"), recorded("kimi-k3.1")["runs"][0]
    text = text_of(run)
    stepper.step([Chunk(0, 0, text[: 20 + TENTATIVE], 0, 0, 20, 0)])
    stepper.step([Chunk(0, 24, text[24:25], 20, 0, 24, 0, snapshot_at=21, snapshot=7)])
    stepper.step([Chunk(0, 21, text[21:50], 21, 7, 50, 1)])
    assert error_of(stepper.step([Chunk(0, 50, text[50:], 50, 1, len(text), 1)])[0], run) < 0.002


@pytest.mark.parametrize("name", MODELS)
def test_a_denied_sequence_and_padding_store_nothing(stepper_of, name):
    stepper = stepper_of(name)
    before = jax.tree.map(np.array, stepper.pool)
    stepper.step([Chunk(1, 3, [5] * 9, 1, 2, 9, 1, snapshot_at=4, snapshot=5, may_write=False)])
    jax.tree.map(np.testing.assert_array_equal, stepper.pool, before)


@pytest.mark.slow
def test_flashs_mtp_layer_drafts_as_its_oracle_does(tmp_path):
    folder, kernels = heads.write_case(tmp_path, "glm-5.3-flash")[0], cpu.kernels()
    checkpoint, config, _ = open_with_mtp(folder, read_config(folder))
    decoder = shard_decoder(describe_decoder(checkpoint, config, {}, "float32", "float32"), Mesh(), RULES, kernels)
    fill_decoder(decoder, checkpoint, kernels, Devices(jax.devices()[:1]), lambda share: None)
    run, size, may_write = recorded("heads")["cases"]["glm-5.3-flash"][0], 13, jnp.ones(1, bool)  # chunks cut pools

    def batch(end, rows):
        return Batch(jnp.array([0, rows]), jnp.array([end]), jnp.array([0]), jnp.arange(4)[None], rows)

    @jax.jit
    def extend(decoder, pool, tokens, end):
        passed = decoder(tokens[:-1], batch(end, size), pool, kernels)
        drafted, pool = decoder.draft(tokens[1:], passed.states, batch(end, size), passed.pool, kernels, may_write)
        return jax.tree.map(lambda rows: rows[-1:], drafted), pool

    @jax.jit
    def draft(decoder, pool, residual, first, token, end):
        logits, states = decoder.draft_logits(residual, jnp.int32(1), kernels)
        return logits, *decoder.draft(token[None], states, batch(end, 1), pool, kernels, may_write, first)

    pool, text, length = decoder.cache.empty(4, 1, 1, 4), np.array([*run["prompt"], run["token"]]), len(run["prompt"])
    for end in range(size, length + 1, size):
        drafted, pool = extend(decoder, pool, text[end - size : end + 1], end)
    first = np.array([length - 1]), drafted
    for end, (token, want) in enumerate(zip(run["drafts"], run["logits"], strict=True), length + 1):
        logits, drafted, pool = draft(decoder, pool, drafted.residual, first, token, end)
        np.testing.assert_allclose(logits[0, ::4], want, rtol=0, atol=0.002)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.exhaustive)])
def test_a_steps_temporaries_do_not_grow_with_states_or_slots(tmp_path, dtype):
    kernels, config = cpu.kernels(), hybrids.published_config("glm-5.3-flash", releases.RELEASES["glm-5.3-flash"][0])
    decoder = describe(tmp_path, config, kernels, dtype=dtype)[1]
    column, pool = jnp.zeros(2, jnp.int32), decoder.cache.share(4, states=1000, slots=1000, tentative=4)
    batch = Batch(jnp.arange(3), column, column, jnp.zeros((2, 2), jnp.int32), 2, StateBatch(*[column] * 6))
    step = jax.jit(lambda pool, decoder, batch: decoder(batch.slots, batch, pool, kernels).pool, donate_argnums=0)
    used = step.lower(pool, decoder, batch).compile().memory_analysis()
    assert used.temp_size_in_bytes < min(map(size_of, jax.tree.leaves((pool.states, pool.scratch)))) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-5.3-flash", pytest.param("kimi-k3.1", marks=pytest.mark.exhaustive)])
def test_other_sizes(tmp_path, name):
    folder = releases.write_release(tmp_path, name, **hybrids.ODD[name])
    assert error_in_any_chunks(Stepper(folder, most_replayed=2 * TENTATIVE), f"{name}-odd") < 0.002


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param("glm-5.3-flash", "tp=4,cp=2,ep=4", marks=pytest.mark.exhaustive),
        pytest.param("kimi-k3.1", "dp=2,tp=2,ep=2", marks=pytest.mark.exhaustive),
        pytest.param("kimi-linear", "tp=4,cp=4", marks=pytest.mark.exhaustive),
        pytest.param("glm-5.3-flash", "dp=2,tp=2", marks=pytest.mark.exhaustive),
        pytest.param("kimi-k3", "tp=4,cp=2,ep=4", marks=pytest.mark.exhaustive),
        pytest.param("kimi-k3", "dp=4,ep=4", marks=pytest.mark.exhaustive),
    ],
)
def test_on_a_mesh(tmp_path, name, mesh):
    command = [sys.executable, "-P", "-m", "ascua.tests.support.stepping", releases.write_release(tmp_path, name)]
    done = subprocess.run([*command, name, mesh], env=with_support(), stdout=subprocess.PIPE, check=True, timeout=600)
    assert float(done.stdout) < 0.002
