"""`moorage llm advise` against measurements. docs/benchmarks.md has the method."""

import argparse
import json
from pathlib import Path

import serving_advice_memory
import serving_advice_winners

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def measure(data: Path = DATA) -> dict[str, object]:
    return {
        **serving_advice_memory.measure(data / "llm" / "vllm_h100_capacity.csv"),
        **serving_advice_winners.measure(data / "llm" / "h100_dgx_all_reduce.csv"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of public data")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    figures = measure(args.data)
    if args.json:
        print(json.dumps(figures, indent=2))
    else:
        for name, figure in figures.items():
            print(f"{name:32}{figure}")


if __name__ == "__main__":
    main()
