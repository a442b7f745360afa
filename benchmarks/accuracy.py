"""Test accuracy and training time of the small model: both heads, and both recipes, over three seeds.

    python benchmarks/accuracy.py [--data-root DIR] [--cifar100 FILE.npz]

It takes about 20 minutes on two cores. The published recipe sees two views of each image, so it gets half the
epochs for the same work.
"""

import argparse

from record import record

import geolip

SEEDS = (0, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", help="where torchvision keeps the data sets")
    parser.add_argument("--cifar100", help="an .npz copy, in place of the download")
    args = parser.parse_args()
    cifar = {"data": args.cifar100} if args.cifar100 else {"data": "cifar100", "data_root": args.data_root}
    tasks = {
        "Bundled sample": {},
        "Fashion-MNIST": {"data": "fashion-mnist", "data_root": args.data_root, "epochs": 1},
        "CIFAR-100": cifar | {"epochs": 3, "flip": True},
    }
    trials = [(task, head, "tuned", options) for task, options in tasks.items() for head in ("geolip", "linear")]
    trials.insert(2, ("Bundled sample", "geolip", "published", {"epochs": 6}))
    rows = []
    for task, head, recipe, options in trials:
        histories = [geolip.fit(head=head, recipe=recipe, seed=s, progress=False, **options).history for s in SEEDS]
        row = {"task": task, "head": head, "recipe": recipe, "epochs": len(histories[0])}
        row |= {
            key: [history[-1].get(key) for history in histories]
            for key in ("accuracy", "knn_accuracy", "anchors_in_use")
        }
        rows.append(row | {"seconds": [round(sum(epoch["seconds"] for epoch in history), 1) for history in histories]})
        print(rows[-1], flush=True)
    record("accuracy", "python benchmarks/accuracy.py" + " --cifar100 FILE.npz" * bool(args.cifar100), rows=rows)


if __name__ == "__main__":
    main()
