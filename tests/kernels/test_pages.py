import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ascua.kernels.pages import Pages
from support.backends import backend


def test_fp8_rows_of_any_size_keep_their_precision():
    sizes = np.array([0, 1e-20, 1e-3, 1, 500, 1e20])[:, None, None, None]
    rows = (np.random.default_rng(0).normal(size=(6, 2, 3, 64)) * sizes).astype(np.float32)
    pages = jax.jit(Pages.write)(
        Pages.empty(2, 4, (2, 3, 64), jnp.float8_e4m3fn), 1, jnp.full(6, 2), jnp.arange(6), rows
    )
    read = np.asarray(pages.read(1, jnp.array([2])))[0].transpose(2, 0, 1, 3)[:6]
    assert np.all(np.abs(read - rows) <= np.abs(rows) / 16 + sizes * 1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_a_row_past_the_pool_is_written_nowhere(dtype):
    pages = Pages.empty(2, 4, (2, 1, 64), dtype).write(0, jnp.array([4]), jnp.array([0]), jnp.ones((1, 2, 1, 64)))
    assert not any(leaf.any() for leaf in jax.tree.leaves(pages))


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_rounding_pages_is_converting_them(name, dtype):
    """Rows that hold 448 have a scale of 1, so that ties and the least values are met exactly."""
    rng, pages = np.random.default_rng(0), jnp.array([2, 0, 2])
    values = rng.normal(size=(2, 3, 2, 64, 64)) * 2.0 ** rng.integers(-18, 7, (2, 3, 2, 64, 64))
    values[0, ..., 0], values[1, 0, 0, 0], values[1, 0, 1] = -448, 0, values[1, 0, 1] * 1e20
    part = Pages(jnp.asarray(values.astype(jnp.bfloat16), dtype), None)
    want = Pages(part.values[:, pages], None).converted(jnp.float8_e4m3fn)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(backend(name).round_pages)(part, pages), want)
    broken = backend(name).round_pages(Pages(part.values.at[0, 2, 0, 0, 5].set(np.nan), None), pages)
    assert np.isnan(broken.read(0, jnp.arange(1))[0, 0, 0, 5])
