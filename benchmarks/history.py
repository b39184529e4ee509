"""`moorage.History` on the wave solver's fields, over folders that FUSE really throttles.

Run it as root. docs/benchmarks.md has the methods.
"""

import argparse
import importlib
import json

PARTS = {
    "hints": "history_hints",
    "start": "history_start",
    "first-save": "first_save",
    "batching": "history_batching",
    "balance": "history_balance",
    "plans": "history_plans",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object of figures")
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    options = parser.parse_args()
    figures: dict[str, float] = {}
    for part in options.only or PARTS:
        found = importlib.import_module(PARTS[part]).figures()
        figures |= {name: float(f"{value:.4g}") for name, value in found.items()}
        if not options.json:
            print(*(f"{name:40} {figures[name]}" for name in found), sep="\n", flush=True)
    if options.json:
        print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
