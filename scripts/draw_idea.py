"""Draw the README's picture, nbs/images/idea.png, from a short real run."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import geolip
from geolip.viz.globe import Projection
from geolip.viz.style import FAINT, INK, PALETTE, use_style

SHOWN = ["Sneaker", "Coat", "Bag"]


def main() -> None:
    run, val = geolip.fit(head="geolip", epochs=3, device="cpu"), geolip.load_data().val
    emb, anchors = run.embed(val.x), run.model.head.constellation.visible_anchors().detach()
    labels = torch.tensor(val.y)
    members = [(labels == run.classes.index(name)).nonzero()[:, 0] for name in SHOWN]
    project = Projection(emb[torch.cat(members)])
    facing = project(emb[torch.cat(members)]).mean(0, keepdim=True)
    camera = torch.linalg.svd(facing).Vh  # its first row looks at the three classes, and the others span the page
    camera = camera * (camera[0] @ facing[0]).sign()

    def on_page(rows: torch.Tensor) -> torch.Tensor:
        turned = project(rows) @ camera.T
        return turned[turned[:, 0] > 0, 1:].T

    use_style()
    mosaic = [[f"image {k}", "sphere", f"bars {k}"] for k in range(3)]
    figure, axes = plt.subplot_mosaic(mosaic, figsize=(10, 3.9), width_ratios=[1, 3.1, 3.9])
    sphere = axes["sphere"]
    sphere.add_patch(plt.Circle((0, 0), 1, facecolor="#F7F7F7", edgecolor=FAINT))
    sphere.scatter(*on_page(anchors), marker="*", s=45, color=INK, label="learned anchors", zorder=3)
    for k, (rows, colour) in enumerate(zip(members, PALETTE, strict=False)):
        row = rows[(emb[rows] @ emb[rows].mean(0)).argmax()]  # the most typical
        sphere.scatter(*on_page(emb[rows]), s=7, color=colour, alpha=0.45, linewidths=0)
        sphere.scatter(*on_page(emb[row, None]), s=110, color=colour, edgecolor="white", linewidths=2, zorder=4)
        picture, bars = axes[f"image {k}"], axes[f"bars {k}"]
        picture.imshow(val.x[row, ..., 0], cmap="gray_r")
        picture.set(xticks=[], yticks=[])
        picture.spines[:].set(visible=True, color=colour, linewidth=2.5)
        answer = run.predict(val.x[row])[0]
        bars.bar(range(len(anchors)), geolip.angle(emb[row], anchors).rad2deg(), color=colour)
        bars.set(ylim=(0, 125), yticks=[0, 90], yticklabels=["0°", "90°"], xticks=[], xlim=(-1, len(anchors)))
        bars.text(1.02, 0.5, f"{answer['label']}\n{answer['probability']:.0%}", va="center", transform=bars.transAxes)
    sphere.set(aspect="equal", title="2. becomes a point on a sphere,")
    sphere.axis("off")
    sphere.legend(loc="upper center", bbox_to_anchor=(0.5, 0.03))
    axes["image 0"].set_title("1. An image")
    axes["bars 0"].set_title("3. and its angles to the anchors give its class.")
    axes["bars 2"].set_xlabel(f"the {len(anchors)} anchors")
    figure.savefig(Path(__file__).parents[1] / "nbs" / "images" / "idea.png", dpi=110)


if __name__ == "__main__":
    main()
