"""Evaluates each detector on defect families that are excluded from the synthetic defects of training.

    python benchmarks/unseen_family.py WORK [SET...] [--exclude pattern|surface]

With `--exclude pattern`, every synthetic defect that adds, removes or moves the layer's material is excluded. With
`--exclude surface`, those that resemble real particles, craters and residue are. The base model was trained on both, so
the networks start from random weights. A SET has a truth.json that gives each defect's kind.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from runs import SCORERS, RecipeRun, create_parser, get_dataset, print_table

EXCLUDED_FAMILIES = {
    "pattern": ("material", "misplaced", "swell", "vanish", "span", "line"),
    "surface": ("debris", "crater", "residue"),
}
EXCLUDED_KINDS = {"bridge", "break", "open", "missing"}


def calibrate_without_families(group: str, arguments: list[str]) -> None:
    from simref import cli
    from simref.calibration import pipeline
    from simref.calibration.augmentation import synthetic_defects

    for family in EXCLUDED_FAMILIES[group]:
        del synthetic_defects.FAMILIES[family]
    pipeline.load_base = lambda networks: None
    cli.main(arguments)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("sets", nargs="*", default=["lines"])
    parser.add_argument("--exclude", choices=EXCLUDED_FAMILIES, default="pattern")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.sets:
        dataset = get_dataset(arguments.work, name)
        run = RecipeRun(arguments.work / f"{dataset.name}-unseen-{arguments.exclude}")
        run.ensure_recipe("calibrate", dataset / "train/good", command=(sys.executable, __file__, arguments.exclude))
        results = run.inspect(dataset / "test")
        ground_truth = json.loads((dataset / "truth.json").read_text())
        unseen_ids = {
            stem
            for stem, truth in ground_truth.items()
            if all(defect["kind"] in EXCLUDED_KINDS for defect in truth["defects"])
        }
        records = [record for record in results.records if Path(record["frame_id"]).stem in unseen_ids]
        unseen = replace(results, records=records)
        subsets = {"all defects": results} | ({"bridges and breaks": unseen} if arguments.exclude == "pattern" else {})
        for title, subset in subsets.items():
            cells = (
                f"{subset.compute_metrics(scorer)['auroc']:.3f}; {subset.format_rates(scorer)}" for scorer in SCORERS
            )
            rows.append([f"{dataset.name}, {title}", *cells])
    print_table(["AUROC; capture/filter", *SCORERS], rows)


if __name__ == "__main__":
    if sys.argv[2:3] == ["calibrate"]:
        calibrate_without_families(sys.argv[1], sys.argv[2:])
    else:
        main()
