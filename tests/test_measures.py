import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import pdist

from geolip.clouds import random_simplices
from geolip.measures import (
    cayley_menger_vol2,
    cv_dimension,
    cv_metric,
    cv_multi_scale,
    cv_uniform,
    effective_rank,
    mean_pairwise_angle,
)

MEASURES = [cv_metric, effective_rank, mean_pairwise_angle]


def seeded():
    return torch.Generator().manual_seed(1)


def bordered_vol2(points):
    r = len(points) - 1
    matrix = np.ones((r + 2, r + 2))
    matrix[0, 0] = 0
    matrix[1:, 1:] = [[float((a - b).square().sum()) for a in points] for b in points]
    return (-1) ** (r + 1) * np.linalg.det(matrix) / (2**r * math.factorial(r) ** 2)


@pytest.mark.parametrize("n_points", [2, 3, 5, 8])
def test_volumes_equal_the_bordered_determinant(n_points):
    points = torch.randn(6, n_points, 9, dtype=torch.float64)
    assert cayley_menger_vol2(points).tolist() == pytest.approx([bordered_vol2(p) for p in points], rel=1e-8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_volumes_are_computed_in_float32(dtype):
    points = torch.randn(6, 5, 16).to(dtype)
    with torch.autocast("cpu"):
        found = cayley_menger_vol2(points)
    torch.testing.assert_close(found, cayley_menger_vol2(points.double()).float(), rtol=1e-4, atol=0)


def test_every_set_of_distinct_vertices_is_equally_likely():
    counts = Counter(map(tuple, random_simplices(6, 20_000, 3).sort().values.tolist()))
    assert set(counts) == set(itertools.combinations(range(6), 3))
    assert all(880 < count < 1120 for count in counts.values())


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("n_points", [2, 5, 8])
def test_cv_equals_the_naive_loop(batched, n_points):
    emb = F.normalize(torch.randn(40, 12).double())
    volumes = np.sqrt([bordered_vol2(emb[rows]) for rows in random_simplices(40, 30, n_points, seeded())])
    found = cv_metric(emb, 30, n_points, batched, generator=seeded())
    assert found == pytest.approx(volumes.std(ddof=1) / volumes.mean(), rel=1e-6)


def test_cv_draws_from_all_rows():
    emb = torch.randn(20_000, 16)
    emb[:512] = emb[0]
    assert 0.18 < cv_metric(emb, 2000) < 0.26


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n_points", [3, 5, 8])
def test_cv_is_nan_exactly_where_there_is_no_volume(dtype, n_points):
    def randn(*shape):
        return torch.randn(*shape, dtype=dtype)

    flat = [
        torch.zeros(50, 16),
        randn(1, 16).expand(50, 16),
        (1 + randn(50, 1).abs()) * randn(1, 384),
        randn(300, n_points - 2),
        randn(300, n_points - 2) @ randn(n_points - 2, 384),
        randn(n_points - 1, 16).repeat(20, 1),
        randn(n_points - 1, 16),
    ]
    assert [math.isnan(cv_metric(emb, n_points=n_points)) for emb in flat] == [True] * len(flat)
    for emb in (1 + 1e-4 * randn(300, 16), randn(300, n_points - 1), randn(12, 16).repeat(20, 1)):
        assert cv_metric(emb, n_points=n_points) > 0.1


@pytest.mark.parametrize(("dim", "n_points"), [(4, 5), (3, 3), (8, 5), (16, 8), (128, 5)])
def test_exact_cv_agrees_with_sampling(dim, n_points):
    assert cv_metric(torch.randn(10_000, dim), 10_000, n_points) == pytest.approx(cv_uniform(dim, n_points), rel=0.04)


def test_cv_dimension_inverts_cv_uniform():
    for dim, n_points in itertools.product([7, 14.5, 384, 10_000], [2, 5, 8]):
        assert cv_dimension(cv_uniform(dim, n_points), n_points) == pytest.approx(dim, rel=1e-4)
    assert all(map(math.isnan, [cv_uniform(3), cv_dimension(math.nan), cv_dimension(5.0)]))
    assert cv_dimension(0.0) == math.inf


def test_multi_scale_follows_the_exact_values():
    found = cv_multi_scale(torch.randn(5000, 16), n_samples=3000)
    assert found == pytest.approx({n: cv_uniform(16, n) for n in range(3, 9)}, rel=0.06)


@pytest.mark.parametrize("shape", [(5000, 12), (12, 300)])
def test_effective_rank_equals_the_svd(shape):
    emb = torch.randn(shape) * torch.linspace(0, 2, shape[1]) + 0.5
    energy = np.linalg.svd(F.normalize(emb).numpy(), compute_uv=False) ** 2 / len(emb)
    assert effective_rank(emb) == pytest.approx(np.exp(-(energy * np.log(energy)).sum()), rel=1e-4)


@pytest.mark.parametrize(("n_rows", "tolerance"), [(100, 1e-5), (1000, 0.01)])
def test_mean_angle_equals_scipy(n_rows, tolerance):
    emb = torch.randn(n_rows, 8) + torch.linspace(0, 2, n_rows)[:, None]
    assert mean_pairwise_angle(emb) == pytest.approx(np.arccos(1 - pdist(emb, "cosine")).mean(), abs=tolerance)


def test_degenerate_clouds():
    assert effective_rank(torch.ones(30, 8)) == pytest.approx(1, abs=1e-4)
    assert mean_pairwise_angle(torch.ones(30, 8)) == 0
    assert math.isnan(effective_rank(torch.zeros(30, 8)))
    assert math.isnan(mean_pairwise_angle(torch.ones(1, 8)))


@pytest.mark.parametrize("measure", MEASURES)
def test_measures_ignore_scale_layout_and_autocast(measure):
    def read(emb):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=emb is not x):
            return measure(emb)

    x = torch.randn(60, 8).bfloat16().float()
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    forms = [x * 1e-25, x * 1e25, x * (0.1 + torch.rand(60, 1)), x.bfloat16(), x.clone().requires_grad_()]
    for form in [*forms, frozen, frozen[:, ::-1], frozen.astype(">f8"), x.T.contiguous().T]:
        assert type(read(form)) is float
        assert read(form) == pytest.approx(read(x), rel=1e-4)


@pytest.mark.parametrize("measure", [cv_metric, cv_multi_scale, mean_pairwise_angle])
def test_a_generator_leaves_the_global_state_alone(measure):
    emb = torch.randn(300, 16)
    state = torch.get_rng_state()
    assert measure(emb, generator=seeded()) == measure(emb, generator=seeded())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("measure", MEASURES)
def test_bad_clouds_are_refused(measure):
    for value in (math.nan, math.inf):
        emb = torch.randn(5000, 8)
        emb[-1, 3] = value
        with pytest.raises(ValueError, match="1 of 5000 rows"):
            measure(emb)
    for emb in (torch.zeros(0, 8), torch.zeros(8), np.array([["a"]])):
        with pytest.raises(ValueError, match="emb must"):
            measure(emb)
