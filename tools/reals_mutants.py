"""Look for a false proof over the reals among mutants of true laws, by running each proved pair."""

import argparse
import itertools
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))

from tests.reals.mutants import survey

BATCH = 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1000, help="that of the first mutant")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    tally, wrong = Counter(), 0
    for first in itertools.count(options.seed, BATCH):
        false_proofs = []
        survey(range(first, first + BATCH), false_proofs, tally)
        for false_proof in false_proofs:
            print("False proof:", *false_proof, sep="\n  ")
        wrong += len(false_proofs)
        print(f"{tally.total()} mutants, {tally['proved']} proved, {wrong} falsely", flush=True)
        if tally.total() >= options.mutants:
            return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
