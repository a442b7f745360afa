import math
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from geolip.neighbours import (
    anchor_use,
    anchors_in_use,
    compartment_correlation,
    knn_accuracy,
    nearest_neighbours,
    share_near_anchor,
)


def all_cosines(query, reference=None):
    if reference is None:
        return all_cosines(query, query).fill_diagonal_(-2)
    return F.normalize(query) @ F.normalize(reference).T


@given(n=st.integers(2, 40), k=st.integers(1, 12), tile=st.integers(2, 50), own=st.booleans())
def test_tiles_find_what_the_whole_matrix_finds(n, k, tile, own):
    query, reference = torch.randn(n, 5).double(), None if own else torch.randn(23, 5).double()
    k = min(k, n - 1)
    expected = all_cosines(query, reference).topk(k)
    torch.testing.assert_close(nearest_neighbours(query, reference, k, tile=tile), tuple(expected))


@pytest.mark.parametrize("k", [1, 9])
def test_identical_rows_never_choose_themselves_or_one_row_twice(k):
    _, index = nearest_neighbours(torch.ones(10, 4), k=k, tile=3)
    assert all(len(set(found) - {row}) == k for row, found in enumerate(index.tolist()))


@pytest.mark.parametrize("k", [1, 2, 4, 7])
@pytest.mark.parametrize("own", [True, False])
def test_votes_equal_the_naive_loop_under_any_names(k, own):
    emb, targets = torch.randn(150, 6), torch.randint(4, (150,))
    reference, known = (None, targets) if own else (torch.randn(70, 6), torch.randint(3, (70,)))
    votes = known[all_cosines(emb, reference).topk(k).indices].tolist()
    expected = np.mean([Counter(row).most_common(1)[0][0] for row in votes] == targets.numpy())
    for names in (np.arange(4), np.array([10**12, -1, 7, 0]), np.array(["z", "b", "é", "a"], dtype=object)):
        others = {} if own else {"reference": reference.numpy(), "reference_targets": names[known.numpy()]}
        assert knn_accuracy(emb, names[targets.numpy()], k, **others) == expected


def test_no_tensor_grows_with_the_square_of_the_rows():
    sizes = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    with Watch():
        knn_accuracy(torch.randn(6000, 4), torch.arange(6000), k=3)
    assert 6000 < max(sizes) < 6000**2 / 30


def test_neighbours_stay_precise_under_autocast():
    emb = 1 + 0.02 * torch.randn(50, 8)
    with torch.autocast("cpu"):
        _, index = nearest_neighbours(emb)
    assert torch.equal(index[:, 0], all_cosines(emb.double()).argmax(1))


def test_anchor_counts():
    for nearest in (torch.tensor([[0, 3], [3, 3]]), np.array([3, 0, 3, 3], dtype=np.uint16)):
        assert anchor_use(nearest, 5).tolist() == [1, 0, 0, 3, 0]
        assert anchors_in_use(nearest, 5) == 2


def test_share_near_anchor_equals_arccos():
    emb, anchors = torch.randn(5000, 3).double(), 5 * torch.randn(20, 3).double()
    expected = (all_cosines(emb, anchors).amax(1).acos() <= 0.29154).double().mean().item()
    assert 0.1 < expected < 0.9
    assert share_near_anchor(emb, anchors.numpy()) == pytest.approx(expected)


def test_compartment_correlation_equals_the_naive_loop():
    x = torch.randn(60, 5) @ torch.randn(5, 12) + 3
    before = x.clone()
    parts = (x - x.mean(0)).chunk(3, 1)
    pairs = [(parts[i], parts[j]) for i, j in [(0, 1), (0, 2), (1, 2)]]
    pearson = np.mean([abs(np.corrcoef(a.flatten(), b.flatten())[0, 1]) for a, b in pairs])
    cka = np.mean([F.cosine_similarity((a @ a.T).flatten(), (b @ b.T).flatten(), 0).item() for a, b in pairs])
    assert compartment_correlation(x, 3) == pytest.approx(pearson, abs=1e-5)
    assert compartment_correlation(x, 3, "cka") == pytest.approx(cka, abs=1e-5)
    assert torch.equal(x, before)
    assert math.isnan(compartment_correlation(torch.full((70, 12), 0.1), 3))
    assert math.isnan(compartment_correlation(x, 1))


ROWS = torch.eye(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: knn_accuracy(ROWS, [0, 1, 2]), "one label to a row"),
        (lambda: knn_accuracy(ROWS, [0, 1, 2, math.nan]), "NaN labels"),
        (lambda: knn_accuracy(ROWS.log(), range(4)), "NaN or infinite"),
        (lambda: knn_accuracy(ROWS[:1], [0]), "at most 0"),
        (lambda: knn_accuracy(ROWS, range(4), k=0), "k must be"),
        (lambda: knn_accuracy(ROWS, range(4), reference=ROWS), "together"),
        (lambda: knn_accuracy(ROWS, range(4), reference=ROWS, reference_targets=list("0123")), "both be"),
        (lambda: nearest_neighbours(ROWS, ROWS[:, :3]), "reference has 3"),
        (lambda: anchor_use(torch.tensor([4]), 4), "from 0 to 3"),
        (lambda: anchor_use(torch.tensor([]), 4), "empty"),
        (lambda: share_near_anchor(ROWS, ROWS, 16.7), "radius"),
        (lambda: compartment_correlation(ROWS, 3), "divide"),
        (lambda: compartment_correlation(ROWS, 2, "CKA"), "'pearson', 'cka'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
