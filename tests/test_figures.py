"""Set each explorer's controls, and compare what it draws with a computation that shares none of its code."""

import copy
import html
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial import SphericalVoronoi, geometric_slerp
from scipy.spatial.distance import cdist, pdist
from scipy.special import softmax
from torch import nn

from geolip.constellation import Constellation
from geolip.core import InternalConstellationCore
from geolip.push import AnchorPush
from geolip.relay import RelayLayer
from geolip.train.fit import fit
from geolip.viz.anchor_figures import explore_constellation, explore_patchwork, explore_repulsion, explore_starts
from geolip.viz.globe import Projection, cell_borders, plot_sphere
from geolip.viz.layer_figures import explore_depth, explore_magnitude, explore_phases, explore_volumes
from geolip.viz.training_figures import SphereRecorder, explore_losses, explore_push, explore_training


def move(explorer, **values):
    for name, value in values.items():
        explorer.controls[name].value = value
    return explorer


def trace(shown, name):
    (found,) = getattr(shown, "figure", shown).select_traces({"name": name})
    return found


def places(shown, name):
    found = trace(shown, name)
    points = np.stack([found.x, found.y, found.z], -1).astype(float)
    return points[np.isfinite(points).all(-1)]


def unit(x):
    x = x.detach().double().numpy() if isinstance(x, torch.Tensor) else np.asarray(x, float)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def close(a, b, tolerance=1e-4):
    np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


def gaps(points):
    return np.degrees(np.arccos((points @ points.T - 3 * np.eye(len(points))).max(1)))


def at(longitude, latitude):
    lon, lat = np.radians([longitude, latitude])
    return np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


@pytest.fixture
def core():
    return InternalConstellationCore(num_classes=3, dim=12, n_anchors=10, n_comp=4, d_comp=6, anchor_init="xavier")


def test_projection_is_the_best_three_directions_and_says_what_it_keeps():
    emb = torch.randn(200, 20) * torch.linspace(3, 0.2, 20) + 0.5
    _, singular, directions = np.linalg.svd(unit(emb))
    expected = unit(unit(emb) @ directions[:3].T)
    drawn = places(plot_sphere(emb), "embeddings")
    close(drawn @ drawn.T, expected @ expected.T)
    kept = (singular[:3] ** 2).sum() / 200
    correlation = np.corrcoef([np.arccos(1 - pdist(x, "cosine")) for x in (unit(emb), expected)])[0, 1]
    close(Projection(emb).fidelity(emb), [kept, correlation])
    assert f"keeping {kept:.0%}" in plot_sphere(emb).layout.annotations[0].text


def test_a_collapsed_cloud_is_drawn_collapsed():
    assert pdist(places(plot_sphere(1 + 0.01 * torch.randn(100, 30)), "embeddings")).max() < 0.05


@pytest.mark.parametrize("n", [4, 12, 50])
def test_cell_borders_match_scipy(n):
    anchors = unit(torch.randn(n, 3))
    voronoi = SphericalVoronoi(anchors)
    voronoi.sort_vertices_of_regions()
    rings = [voronoi.vertices[region] for region in voronoi.regions]
    length = sum(np.arccos((ring * np.roll(ring, 1, 0)).sum(1)).sum() for ring in rings) / 2
    arcs = cell_borders(torch.tensor(anchors)).double().numpy()
    close(2 * np.arcsin(np.linalg.norm(arcs[:, 0] - arcs[:, -1], axis=1) / 2).sum(), length)
    scores = np.sort(arcs @ anchors.T)
    close(scores[..., -1], scores[..., -2])


def test_cell_borders_of_one_anchor_and_of_twins():
    assert len(cell_borders(torch.eye(3)[:1])) == len(cell_borders(torch.eye(3)[[0, 0]])) == 0


@pytest.mark.parametrize("n_classes", [3, 30])
def test_class_names_stay_text(n_classes):
    names = [f"<b>{k}</b> &amp; $x$ %{{y}}" for k in range(n_classes)]
    figure = plot_sphere(torch.randn(n_classes, 5), range(n_classes), names)
    hovers = np.hstack([dots.hovertext for dots in figure.data[1:]])
    assert [html.unescape(text) for text in hovers] == names
    assert not set("<>$%") & set("".join([*hovers, *(dots.name for dots in figure.data)]))


@pytest.mark.parametrize("n_classes", [3, 30])
def test_each_sampled_dot_carries_its_own_name_and_class(n_classes):
    emb, labels = torch.randn(200, 3), torch.arange(200) % n_classes
    figure = plot_sphere(emb, labels, max_points=120, names=[f"<{i}>.jpg" for i in range(200)])
    assert sum(len(dots.x) for dots in figure.data[1:]) == 120
    for dots in figure.data[1:]:
        for point, text, label in zip(places(figure, dots.name), dots.hovertext, dots.customdata, strict=True):
            row = (unit(emb) @ point).argmax()
            assert (text, label) == (f"&lt;{row}&gt;.jpg (class {row % n_classes})", row % n_classes)


def test_starts():
    explorer = move(explore_starts(), n=12, seed=3)
    for name in "xavier", "orthogonal", "repulsion":
        close(trace(explorer, name).y, np.sort(gaps(places(explorer, f"{name} anchors"))), 0.01)
    for n, best in {4: 109.47, 6: 90, 12: 63.43}.items():  # the tetrahedron, octahedron and icosahedron
        close(trace(move(explorer, seed=0, n=n), "repulsion").y, [best] * n, 0.2)
    own = torch.randn(9, 40)
    close(trace(explore_starts(own), "yours").y, np.sort(gaps(unit(own))), 0.01)


def test_repulsion():
    start = torch.randn(7, 3)
    explorer, expected = move(explore_repulsion(start, iters=10), step=3), unit(start)
    for step in range(3):
        neighbour = (expected @ expected.T - 3 * np.eye(7)).argmax(1)
        expected = unit(expected - 0.25 * (1 - step / 10) ** 2 * expected[neighbour])
    close(places(explorer, "anchors"), expected)
    close(trace(explorer, "now").y, [gaps(expected).min()], 0.01)
    close(gaps(places(explorer, "closest pair")[[0, -1]]), [gaps(expected).min()] * 2, 0.01)


def test_constellation():
    explorer = move(explore_constellation(), longitude=-40, latitude=55, temperature=0.5, dropout=0.4)
    hidden = np.array(trace(explorer, "anchors").marker.symbol) == "square"
    assert 2 < hidden.sum() < 12
    cos = np.where(hidden, 0, places(explorer, "anchors") @ at(-40, 55))
    close(places(explorer, "the point"), [at(-40, 55)])
    close(trace(explorer, "distance, 1 − cos").y, 1 - cos)
    close(trace(explorer, "share").y, softmax(cos / 0.5))


def test_cells_in_many_dimensions_are_the_true_slice(core):
    explorer, anchors = explore_constellation(core), core.constellation.anchors
    scores = np.sort(places(explorer, "cell borders") @ Projection(anchors).basis.numpy().T @ unit(anchors).T)
    close(scores[:, -1], scores[:, -2])


def test_patchwork(core):
    emb = torch.randn(5, 12)
    explorer = move(explore_patchwork(core, emb), row=3, compartment="2")
    tri = 1 - unit(core.constellation.anchors) @ unit(emb)[3]
    for c in range(4):
        assert list(trace(explorer, f"into compartment {c}").x) == list(range(c, 10, 4))
        close(trace(explorer, f"into compartment {c}").y, tri[c::4])
    close(np.ravel(trace(explorer, "output").z), core.patchwork(torch.tensor(tri).float()).detach())
    nearest = places(explorer, "compartment 2")[tri[2::4].argmin()]
    close(places(explorer, "to the nearest")[-1], nearest)
    colours = [trace(move(explorer, compartment="all"), f"compartment {c}").marker.color for c in range(4)]
    assert len(set(colours)) == 4


@pytest.mark.parametrize("patch_dim", [2, 16])
def test_phases_and_their_globe_are_exact(patch_dim):
    relay, x = RelayLayer(32, patch_dim), torch.randn(32)
    relay.anchors.data += 0.3 * torch.randn_like(relay.anchors)
    explorer = move(explore_phases(relay, x), patch=1, anchor=5, phases=4)
    stations = geometric_slerp(unit(relay.home[1, 5]), unit(relay.anchors[1, 5]), [0, 0.25, 0.5, 0.75])
    expected = 1 - stations @ unit((x - x.mean())[patch_dim : 2 * patch_dim])
    close(trace(explorer, "measured").y, expected)
    close(1 - places(explorer, "phases") @ places(explorer, "the patch")[0], expected)


def test_the_toy_relay_drifts_as_the_lesson_says():
    explorer = move(explore_phases(), anchor=6)
    close(places(explorer, "phases") @ places(explorer, "the anchor now")[0], np.cos(np.radians([90, 60, 30])))


def test_depth():
    x, layers = torch.randn(20, 24), [nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.5)) for _ in range(2)]
    explorer = explore_depth(x, layers, depth=3)
    out = layers[1][0](layers[0][0](x))
    close(trace(explorer, "yours").y[2], (unit(x) * unit(out)).sum(1).mean())
    energy = np.linalg.svd(unit(out))[1] ** 2 / 20
    close(trace(explorer, "yours: rank").y[2], np.exp(-(energy * np.log(energy)).sum()), 1e-3)
    assert trace(explorer, "attention alone: rank").y[-1] < 1.5

    move(explorer, gate_logit=-6)  # a shut relay adds LayerNorm(x), and shut attention adds nothing
    close(trace(explorer, "relay").y[3], F.cosine_similarity(x, x + 3 * F.layer_norm(x, [24])).mean(), 1e-3)
    close(trace(explorer, "attention + skip + gate").y, 1)
    move(explorer, gate_logit=6)
    close(trace(explorer, "attention + skip + gate").y, trace(explorer, "attention + skip").y, 2e-3)
    close(trace(explorer, "relay").y[3], 0.5, 0.15)  # three helpings of noise, each as large as the input


def test_magnitude():
    constellation = Constellation(8, 3).eval()
    flow = InternalConstellationCore(2, 3, 8, n_comp=4, d_comp=4).magnitude
    explorer = move(explore_magnitude(nn.ModuleList([constellation, flow]), lengths=[1, 7, 9]), compartment=2, length=9)
    points = torch.tensor(unit(places(explorer, "scale"))).float()
    expected = flow(points, 1 - points @ constellation.anchors.T, torch.full((len(points), 1), 9.0))[1].detach()
    close(np.ravel(trace(explorer, "scale").surfacecolor), expected[:, 2])
    close(trace(explorer, "compartment 1").y, expected[points[:, 2].abs() < 1e-6, 1])
    close(places(explorer, "its anchors"), unit(constellation.anchors)[[2, 6]])


def test_the_toy_flow_learned_its_rule():
    explorer = move(explore_magnitude(), length=4)
    for c, longitude in enumerate([0, 90, 180, -90]):
        curve = trace(explorer, f"compartment {c}")
        assert at(curve.x[np.argmax(curve.y)], 0) @ at(longitude, 0) > 0.9
    assert max(trace(explorer, "compartment 0").y) > 2 * max(trace(move(explorer, length=0.5), "compartment 0").y)


def test_push():
    labels, start = torch.arange(60) % 3, torch.eye(3) + 0.4 * torch.rand(3, 3)
    emb = torch.eye(3)[labels] + 0.1 * torch.randn(60, 3)
    explorer = move(explore_push(emb, labels, start, n_pushes=6), push=4)
    centroids, expected = unit([unit(emb)[k::3].sum(0) for k in range(3)]), unit(start)
    for _ in range(4):
        expected = unit(expected + 0.1 * (centroids - expected))
    close(places(explorer, "raw anchors"), expected)
    close(trace(explorer, "raw").y[3], np.degrees(np.arccos((expected * centroids).sum(1))).mean(), 0.01)
    for strategy in "momentum", "gru":
        layer, push = Constellation(3, 3, anchor_init="xavier"), AnchorPush(strategy, 3, 3)
        layer.anchors.data = start.clone()
        for _ in range(4):
            push.push(layer, emb, labels)
        close(places(explorer, f"{strategy} anchors"), unit(layer.anchors))
        trails = places(explorer, f"{strategy} trails").reshape(3, -1, 3)
        close(trails[:, [0, -1]], np.stack([unit(start), unit(layer.anchors)], 1))


def test_losses():
    emb, start = torch.randn(30, 3) + 1, torch.randn(4, 3) + 1
    explorer = move(explore_losses(emb, start, n_steps=3), step=1)
    points, anchors = unit(emb), unit(start)
    owner = np.eye(4)[(points @ anchors.T).argmax(1)]

    def stepped(x, pull):
        return unit(x + 0.06 * (pull - (pull * x).sum(1, keepdims=True) * x))

    gather, part = owner.T @ points * 4 / 30, -2 / 3 * ((anchors @ anchors.T > 0) - np.eye(4)) @ anchors
    for name, (attract, spread) in {"attraction": (1, 0), "spread": (0, 1), "both": (1, 1)}.items():
        moved, parted = stepped(points, attract * owner @ anchors), stepped(anchors, attract * gather + spread * part)
        close(places(explorer, f"{name}: points"), moved)
        close(places(explorer, f"{name}: anchors"), parted)
        close(trace(explorer, name).y[1], cdist(moved, parted, "cosine").min(1).mean())
        close(trace(explorer, f"{name}: spread loss").y[1], (1 - pdist(parted, "cosine")).clip(0).mean())


def test_volumes_of_an_even_cloud_follow_the_exact_curve_and_clusters_leave_it():
    explorer = move(explore_volumes(), dim=128)
    sampled, curve = trace(explorer, "sampled"), trace(explorer, "exact, if even")
    np.testing.assert_allclose(sampled.y, np.interp(sampled.x, curve.x, curve.y), rtol=0.07)
    close(np.interp([8, 16, 128], curve.x, curve.y), [0.3624, 0.2030, 0.0578], 1e-3)
    assert trace(move(explorer, clustering=0.75), "sampled").y[4] > 0.3


def test_volumes_against_every_triangle():
    emb = torch.randn(12, 4) + 1
    explorer = move(explore_volumes(emb), vertices=3)
    sides = np.array([pdist(corners) for corners in itertools.combinations(unit(emb), 3)])
    half = sides.sum(1) / 2
    areas = np.sqrt(half * (half[:, None] - sides).prod(1))  # Heron
    np.testing.assert_allclose(trace(explorer, "sampled").y, areas.std() / areas.mean(), rtol=0.06)
    bars = trace(explorer, "this cloud")
    close(np.cumsum(bars.y)[:-1], [(areas / areas.mean() < x + 0.025).mean() for x in bars.x[:-1]], 0.05)


@pytest.mark.parametrize("head", ["geolip", "linear"])
def test_recording_a_run_changes_nothing_and_draws_it_in_one_view(head):
    y = np.arange(90) % 3
    x = (np.eye(8)[y] + 0.3 * torch.randn(90, 8).numpy()).astype("float32")
    options = {"epochs": 2, "head": head, "progress": False, "device": "cpu"}
    recorder = SphereRecorder(x, y)
    run, unwatched = fit((x, y), on_epoch=recorder, **options), fit((x, y), **options)
    torch.testing.assert_close(run.model.state_dict(), unwatched.model.state_dict(), rtol=0, atol=0)

    explorer, last = explore_training(recorder), unit(run.embed(x))
    every = np.concatenate([unit(recorder.epochs[0][0]), unit(recorder.epochs[1][0]), last])
    view = np.linalg.svd(every, full_matrices=False)[2][:3].T
    drawn = np.concatenate([places(move(explorer, epoch=epoch), run.classes[1]) for epoch in range(3)])
    expected = unit(every[1::3] @ view)
    close(drawn @ drawn.T, expected @ expected.T, 1e-3)  # across the epochs too, so the view did not turn
    if head == "geolip":
        anchors = unit(unit(run.model.head.constellation.anchors) @ view)
        close(places(explorer, "anchors") @ drawn.T, anchors @ expected.T, 1e-3)
    neighbour = (last @ last.T - 3 * np.eye(90)).argmax(1)
    close(trace(explorer, "in all 64 dimensions").y[2], (y[neighbour] == y).mean())

    run.model.train().head.eval()
    modes = [module.training for module in run.model.modules()]
    recorder(run)
    assert [module.training for module in run.model.modules()] == modes


def test_a_recording_starts_before_training_in_view_and_follows_a_head_that_is_solved_last(stripes):
    x, y = stripes[0], np.arange(60) % 3
    recorder = SphereRecorder(x, y)
    run = fit((x, y), epochs=2, batch_size=8, progress=False, device="cpu", on_epoch=recorder)
    explorer = explore_training(recorder)
    assert explorer.values == {"epoch": 0} and explorer.figure.layout.annotations[0].text.startswith("Before training")
    eye = explorer.figure.layout.scene.camera.eye
    assert (places(explorer, run.classes[0]) @ unit([eye.x, eye.y, eye.z])).min() > 0.5
    move(explorer, epoch=2)
    last = unit(run.embed(x))
    expected = unit(last[::3] @ np.linalg.svd(last, full_matrices=False)[2][:3].T)
    close(pdist(places(explorer, run.classes[0])), pdist(expected), 1e-3)


@pytest.mark.slow
def test_the_training_demonstration_learns_fashion_mnist():
    state, explorer = torch.get_rng_state(), move(explore_training(), epoch=8)
    assert torch.equal(torch.get_rng_state(), state)
    boots, sneakers, coats = (unit(places(explorer, name).mean(0)) for name in ("Ankle boot", "Sneaker", "Coat"))
    assert boots @ sneakers > boots @ coats + 0.3
    scores = trace(explorer, "in all 128 dimensions").y
    assert scores[-1] > max(scores[0], 0.65)


ON_A_MODEL = {
    "sphere": lambda core, emb, labels: plot_sphere(emb, labels, anchors=core.constellation.anchors),
    "starts": lambda core, emb, labels: explore_starts(core.constellation.anchors),
    "repulsion": lambda core, emb, labels: explore_repulsion(core.constellation.anchors, iters=2),
    "constellation": lambda core, emb, labels: move(explore_constellation(core, emb), dropout=0.5),
    "patchwork": lambda core, emb, labels: explore_patchwork(core, emb),
    "phases": lambda core, emb, labels: explore_phases(core.magnitude.layers[0], emb.flatten()[:64]),
    "depth": lambda core, emb, labels: explore_depth(emb, [core.norm], depth=1),
    "magnitude": lambda core, emb, labels: explore_magnitude(core, emb, lengths=[1]),
    "push": lambda core, emb, labels: explore_push(emb, labels, core.constellation.anchors, n_pushes=2),
    "losses": lambda core, emb, labels: explore_losses(emb, core.constellation.anchors, n_steps=2),
    "volumes": lambda core, emb, labels: explore_volumes(emb),
}
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("dtype", "mode"), [(torch.float32, torch.enable_grad), (torch.bfloat16, torch.inference_mode)]
)
@pytest.mark.parametrize("name", ON_A_MODEL)
def test_figures_leave_everything_as_it_was_and_label_their_axes(core, name, dtype, mode, device):
    core.to(device, dtype).patchwork.eval()
    emb, labels = torch.randn(30, 12).to(device, dtype).requires_grad_(), torch.arange(30, device=device) % 3

    def state():
        generators = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if device == "cuda" else [])]
        modes = [module.training for module in core.modules()]
        return copy.deepcopy([core.state_dict(), emb, generators, modes, core.constellation.anchor_drop])

    before = state()
    with mode():
        shown = ON_A_MODEL[name](core, emb, labels)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(tensor.grad is None for tensor in [emb, *core.parameters()])
    figure = getattr(shown, "figure", shown)
    for drawn in figure.data:
        if "scene" in drawn:
            assert [tip.text for tip in figure.layout[drawn.scene or "scene"].annotations] == ["x", "y", "z"]
        else:
            axes = drawn.xaxis or "x", drawn.yaxis or "y"
            assert all(figure.layout[f"{axis[0]}axis{axis[1:]}"].title.text for axis in axes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_sphere(torch.full((4, 3), math.nan)), "NaN or infinite"),
        (lambda: plot_sphere(torch.eye(3), [0, 1, 2], ["a"]), "classes has 1 names"),
        (lambda: plot_sphere(torch.eye(3), [0.5, 1.5, 2.5]), "labels must be 3 whole numbers"),
        (lambda: plot_sphere(torch.eye(3), anchors=torch.eye(4)), "anchors must have 3 columns"),
        (lambda: plot_sphere(torch.eye(3), names=["a"]), "names must have one entry for each of the 3 rows"),
        (lambda: explore_constellation(torch.eye(3)), "must be a module or a Run"),
        (lambda: explore_phases(RelayLayer(16), torch.ones(2, 16)), "x must be one row"),
        (lambda: explore_depth(layers=[nn.Linear(64, 3)], depth=1), "must return a tensor of the shape"),
        (lambda: explore_depth(layers=nn.Linear(64, 64), depth=1), "layers must be a list"),
        (lambda: explore_training("runs/1"), "must be a SphereRecorder"),
        (lambda: explore_push(torch.eye(3)), "must be given together"),
        (lambda: explore_volumes(torch.eye(3)), "at least 8"),
        (lambda: SphereRecorder(torch.eye(3), [0, 1, 2]).record(torch.eye(2)), "a row for each"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
