import pytest

from ascua.checkpoints.load import fill_decoder
from ascua.kernels import reference
from ascua.server.engine.options import Options
from ascua.server.engine.startup import open_model


def load(folder, **options):
    """A decoder with its weights, in the reference's layout."""
    (checkpoint, decoder), shares = open_model(folder, Options(**options)), []
    fill_decoder(decoder, checkpoint, reference.kernels(), shares.append)
    assert sum(shares) == pytest.approx(1)
    return decoder
