import pytest

from tests.soak import VARIANTS, soak


@pytest.mark.slow
def test_a_few_kills(tmp_path):
    assert soak(tmp_path, kills=6, seed=1, variants=VARIANTS[:1])["save"] >= 2
