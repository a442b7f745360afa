import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from geolip import losses
from geolip.constellation import Constellation
from geolip.objective import three_domain_loss

PUBLISHED = {
    "external": {"ce": 1, "nce_emb": 0.5},
    "geometric": {"nce_pw": 1, "bridge": 1},
    "internal": {"assign": 0.5, "assign_nce": 0.25, "nce_tri": 0.5, "attract": 0.25, "cv": 0.01, "spread": 0.01},
}
TERMS = [name for domain in PUBLISHED.values() for name in domain]
NCE = ["nce_emb", "nce_pw", "assign_nce", "nce_tri"]
TARGETS = torch.tensor([0, 1, 0, 2, 1, 0])


@pytest.fixture
def constellation():
    return Constellation(10, 8, anchor_init="xavier")


def outputs(n_rows, constellation):
    emb = F.normalize(torch.randn(n_rows, 8)).requires_grad_()
    cos = emb @ F.normalize(constellation.anchors).T
    widths = {"logits": 3, "patchwork": 12, "bridge": 10}
    heads = {name: torch.randn(n_rows, width, requires_grad=True) for name, width in widths.items()}
    return heads | {"embedding": emb, "cos": cos, "triangulation": 1 - cos, "assignment": (cos / 0.1).softmax(1)}


def only(*names):
    return {f"w_{name}": float(name in names) for name in TERMS}


@pytest.mark.parametrize("class_positives", [False, True])
def test_two_views_give_the_published_sum_of_single_terms(constellation, class_positives):
    out = outputs(12, constellation)
    views, labels = {name: rows.chunk(2) for name, rows in out.items()}, TARGETS if class_positives else None
    torch.manual_seed(1)
    want = {"cv": losses.cv_loss(out["embedding"], 0.5), "spread": losses.spread_loss(constellation.anchors)}
    want["ce"], want["accuracy"] = losses.ce_loss_paired(*views["logits"], TARGETS, 0.1)
    want["nce_emb"], want["nce_accuracy"] = losses.nce_loss(*views["embedding"], 0.07, labels=labels)
    want["nce_pw"], _ = losses.nce_loss(*views["patchwork"], 0.1, labels=labels)
    want["nce_tri"], _ = losses.nce_loss(*views["triangulation"], 0.1, labels=labels)
    want["assign_nce"], _ = losses.assign_nce_loss(*views["assignment"], labels=labels)
    want["bridge"], want["bridge_agreement"] = losses.bridge_loss_paired(*views["bridge"], *views["assignment"])
    want["assign"], want["assign_entropy"] = losses.assign_bce_loss(out["assignment"], out["cos"])
    want["attract"], want["nearest_cos"] = losses.attraction_loss(out["cos"])
    want |= {domain: sum(w * want[name] for name, w in terms.items()) for domain, terms in PUBLISHED.items()}
    expected = sum(want[domain] for domain in PUBLISHED)

    torch.manual_seed(1)
    options = {"class_positives": class_positives, "label_smoothing": 0.1, "cv_target": 0.5}
    total, parts = three_domain_loss(out, TARGETS, constellation, **options)
    assert_close((total, parts), (expected, want))
    assert not any(part.requires_grad for part in parts.values())
    inputs = [constellation.anchors, out["patchwork"], out["logits"], out["bridge"]]
    assert_close(*(torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (total, expected)))


def test_one_view_pairs_rows_with_their_classmates(constellation):
    out = outputs(3, constellation)
    _, parts = three_domain_loss(out, torch.tensor([0, 0, 1]), constellation)
    s = out["embedding"] @ out["embedding"].T / 0.07
    assert_close(parts["nce_emb"], (F.softplus(s[0, 2] - s[0, 1]) + F.softplus(s[1, 2] - s[1, 0])) / 2)


@pytest.mark.parametrize(("n_rows", "class_positives"), [(6, False), (12, False), (12, True)])
def test_one_hot_targets_equal_class_numbers(constellation, n_rows, class_positives):
    out, options = outputs(n_rows, constellation), {"class_positives": class_positives, "w_cv": 0}
    assert_close(*(three_domain_loss(out, y, constellation, **options) for y in (TARGETS, F.one_hot(TARGETS).float())))


@pytest.mark.parametrize("term", TERMS)
def test_a_term_alone_and_whether_it_moves_the_anchors(constellation, term):
    out = outputs(12, constellation)
    _, everything = three_domain_loss(out, TARGETS, constellation)
    state = torch.get_rng_state()
    total, parts = three_domain_loss(out, TARGETS, constellation, **only(term))
    assert list(parts) == list(everything) and parts["accuracy"] == everything["accuracy"]
    assert [name for name in TERMS if parts[name] != 0] == [term] and total == parts[term]
    assert torch.equal(state, torch.get_rng_state()) == (term != "cv")
    total.backward()
    assert (constellation.anchors.grad is not None) == (term in PUBLISHED["internal"] and term != "cv")


@pytest.mark.parametrize(("n_targets", "n_rows"), [(1, 1), (1, 2), (2, 2), (2, 4), (5, 5)])
def test_tiny_batches(constellation, n_targets, n_rows):
    out = outputs(n_rows, constellation)
    total, parts = three_domain_loss(out, TARGETS[:n_targets], constellation)
    grads = torch.autograd.grad(total, [constellation.anchors, out["embedding"], out["patchwork"]])
    assert all(x.isfinite().all() for x in (total, *grads, *parts.values()))


@pytest.mark.parametrize(("n_views", "class_positives"), [(1, False), (2, False), (2, True)])
def test_gather_gives_the_nce_terms_of_the_joined_batch(constellation, n_views, class_positives):
    whole, options = outputs(6 * n_views, constellation), only(*NCE) | {"class_positives": class_positives}
    ranks = [{k: v.view(n_views, 2, 3, -1)[:, rank].flatten(0, 1) for k, v in whole.items()} for rank in (0, 1)]
    sent = []
    three_domain_loss(ranks[1], TARGETS[3:], constellation, gather=lambda x: sent.append(x) or x, **options)
    found, _ = three_domain_loss(
        ranks[0], TARGETS[:3], constellation, gather=lambda x: torch.cat([x, sent.pop(0)]), **options
    )
    expected, _ = three_domain_loss(whole, TARGETS, constellation, **options)
    assert_close(found, expected)
    inputs = [whole["embedding"], whole["patchwork"], constellation.anchors]
    assert_close(*(torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (found, expected)))


def test_autocast_changes_nothing(constellation):
    out, results = outputs(12, constellation), []
    for enabled in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=enabled):
            results.append(three_domain_loss(out, TARGETS, constellation))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("n_rows", [6, pytest.param(12, marks=pytest.mark.slow)])
def test_compiles_to_one_graph(constellation, n_rows):
    out = {name: rows.detach().requires_grad_() for name, rows in outputs(n_rows, constellation).items()}
    results = []
    for function in (three_domain_loss, torch.compile(three_domain_loss, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        total, parts = function(out, TARGETS, constellation, w_cv=1.0)
        results.append((parts, torch.autograd.grad(total, [constellation.anchors, *out.values()])))
    assert_close(*results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("n_rows", [6, 12])
def test_no_host_sync_on_cuda(constellation, n_rows):
    out = {name: rows.detach().cuda().requires_grad_() for name, rows in outputs(n_rows, constellation).items()}
    targets, constellation = TARGETS.cuda(), constellation.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            total, _ = three_domain_loss(out, targets, constellation)
        total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite()


@pytest.mark.parametrize(
    ("n_rows", "options", "message"),
    [
        (6, {"w_nce": 1}, "'w_nce_emb'.*got 'w_nce'"),
        (6, {"w_cv": -1}, "w_cv must be"),
        (6, {"w_ce": float("nan")}, "w_ce must be"),
        (6, {"label_smoothing": 2}, "label_smoothing"),
        (18, {}, "18 rows"),
        (5, {}, "5 rows"),
    ],
)
def test_mistakes_are_named(constellation, n_rows, options, message):
    with pytest.raises(ValueError, match=message):
        three_domain_loss(outputs(n_rows, constellation), TARGETS, constellation, **options)


@pytest.mark.parametrize("row", [[1.0, 1, 0], [0.0, 0, 0], [0.3, 0.3, 0.3], [1.5, -0.5, 0]])
def test_soft_targets_that_are_not_probabilities_are_refused(constellation, row):
    out, targets = outputs(6, constellation), F.one_hot(TARGETS).float()
    targets[2] = torch.tensor(row)
    with pytest.raises(ValueError, match="each row summing to 1"):
        three_domain_loss(out, targets, constellation)
    with pytest.raises(ValueError, match="each row summing to 1"):
        losses.nce_loss(out["embedding"], None, labels=targets)
    compiled = torch.compile(losses.ce_loss, fullgraph=True, backend="eager")
    assert compiled(out["logits"], targets)[0].isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_soft_targets_may_be_rounded_to_sixteen_bits(dtype):
    logits, targets = torch.randn(200, 1000), torch.randn(200, 1000).mul(3).softmax(1)
    assert_close(losses.ce_loss(logits, targets.to(dtype))[0], F.cross_entropy(logits, targets), atol=0, rtol=1e-3)
