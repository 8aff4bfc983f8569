"""Fit the tree of cuDNN's forward plans to what `measure_plans` recorded. It needs scikit-learn, and no GPU.

python -m benchmarks.kernels.fit_plans [--write]

It prints how well such a tree does on families of models that it was not fitted to.
"""

import argparse
import gzip
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from memplan.kernels import ConvolutionWorkspace, plans

MEASURED = Path(__file__).with_name("plans.json.gz")
_LEAVES, _FEWEST_IN_A_LEAF, _FOLDS = 800, 8, 4
# With smaller operands the plans cannot be told apart, and do not matter.
_SMALLEST_FITTED_BYTES, _SMALLEST_SCORED_BYTES = 2e6, 16e6
_TOLERANCE = 0.15


def _fitted(traits: Any, labels: Any) -> Any:
    options = {"max_leaf_nodes": _LEAVES, "min_samples_leaf": _FEWEST_IN_A_LEAF, "criterion": "entropy"}
    return DecisionTreeClassifier(random_state=0, **options).fit(traits, labels)


def _as_json(model: Any, names: list[str], node: int = 0) -> Any:
    tree = model.tree_
    if tree.children_left[node] >= 0:
        children = (_as_json(model, names, side[node]) for side in (tree.children_left, tree.children_right))
        return [names[tree.feature[node]], int(tree.threshold[node]), *children]
    counts = zip(model.classes_, (tree.value[node][0] * tree.n_node_samples[node]).round(), strict=True)
    return {str(plan): int(count) for plan, count in sorted(counts, key=lambda pair: -pair[1]) if count}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace memplan's tree")
    options = parser.parse_args()
    rows = dict.fromkeys(map(tuple, json.loads(gzip.decompress(MEASURED.read_bytes()))))
    points = [(family, ConvolutionWorkspace(*shape), size_bytes) for family, *shape, size_bytes in rows]
    points = [p for p in points if p[1].direction == "forward" and p[1].operand_bytes > _SMALLEST_FITTED_BYTES]
    traits = np.array([list(shape.traits().values()) for _, shape, _ in points])
    errors = np.array(
        [[(s.bytes_under(plan) - real) / s.operand_bytes for plan in plans.PLANS] for _, s, real in points]
    )
    labels = abs(errors).argmin(axis=1)
    folds, held_out = np.array([zlib.crc32(family.encode()) % _FOLDS for family, _, _ in points]), np.zeros_like(labels)
    for fold in range(_FOLDS):
        held_out[folds == fold] = _fitted(traits[folds != fold], labels[folds != fold]).predict(traits[folds == fold])
    is_scored = np.array([shape.operand_bytes > _SMALLEST_SCORED_BYTES for _, shape, _ in points])
    missed_by = errors[np.arange(len(points)), held_out][is_scored]
    print(f"{len(missed_by):,} convolutions of {len({family for family, _, _ in points})} families")
    print(f"matched {np.mean(abs(missed_by) <= _TOLERANCE):.1%}, further under {np.mean(missed_by < -_TOLERANCE):.1%}")
    if options.write:
        tree = _as_json(_fitted(traits, labels), list(points[0][1].traits()))
        Path(plans.__file__).with_suffix(".json").write_text(json.dumps(tree, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
