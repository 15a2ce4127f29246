"""Look for a false proof among mutants of random programs, by running every pair for real."""

import argparse
import itertools
import sys
from pathlib import Path

import torch
from tabulate import tabulate

sys.path.append(str(Path(__file__).parents[1]))

from tests.prover import model_programs
from tests.prover.programs import Tally, try_program

MUTANTS_PER_PROGRAM = 20
MUTANTS_PER_MODEL = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1000, help="that of the first program")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tally = Tally()

    def total(*key):
        return sum(n for row, n in tally.counts.items() if row[: len(key)] == key)

    for seed in itertools.count(options.seed):
        if total("mutant") >= options.mutants:
            break
        if seed % 50 == 0:
            found = len(tally.false_proofs)
            print(f"program {seed}: {total('mutant')} mutants, {found} false", file=sys.stderr)
        try_program(seed, MUTANTS_PER_PROGRAM, tally)
        model_programs.try_program(seed, MUTANTS_PER_MODEL, tally)
    for false_proof in tally.false_proofs:
        print("False proof:", *false_proof, sep="\n")
    for seed, outcome, reason in tally.unproved:
        print(f"program {seed} is {outcome} when functionalized, and not proved: {reason}")
    rows = [(*key, n) for key, n in sorted(tally.counts.items())]
    print(tabulate(rows, ["pair", "prover", "real runs", "count"]))
    proved = total("functionalized", "proved")
    equal = proved + total("functionalized", "not proved", "equal")
    print(f"{len(tally.false_proofs)} false proofs among {total('mutant')} mutants")
    print(f"{proved / equal:.1%} proved of the {equal} programs that torch functionalizes rightly")
    sys.exit(0 if not tally.false_proofs and proved >= 0.98 * equal else 1)


if __name__ == "__main__":
    main()
