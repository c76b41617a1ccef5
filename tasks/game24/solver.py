"""The exact solver, used for diagnosis, dataset generation and simulation. A search never calls it."""

from functools import lru_cache
from itertools import combinations, product
from math import gcd

from .rules import TARGET, Move, Numbers, list_nonnegative_moves

Ratio = tuple[int, int]  # reduced, with a positive denominator; ten times as fast as Fraction
Ratios = tuple[Ratio, ...]

ZERO = (0, 1)
MAX_ENUMERATED_NUMBERS = 3  # up to this many numbers, all reachable values are enumerated


@lru_cache(maxsize=100_000)
def is_solvable(numbers: Numbers, target: int = TARGET) -> bool:
    if len(numbers) < 2:
        return numbers == (target,)
    return _can_reach_target(tuple([number.as_integer_ratio() for number in numbers]), (target, 1))


def list_solvable_moves(numbers: Numbers, target: int = TARGET) -> list[Move]:
    moves = list_nonnegative_moves(numbers) if is_solvable(numbers, target) else []
    return [move for move in moves if is_solvable(move.left, target)]


def _can_reach_target(numbers: Ratios, target: Ratio) -> bool:
    """Search the partitions of `numbers`: each value of the smaller part allows at most six for the larger."""
    for smaller, larger in _list_partitions(numbers):
        for value in _enumerate_values(smaller):
            if value == target == ZERO:
                return True
            # The operations are mutually inverse, so the larger part must equal a combination of value and target.
            subtargets = _combine_ratios(value, target) if value != ZERO else [target, (-target[0], target[1])]
            if len(larger) <= MAX_ENUMERATED_NUMBERS:
                if not _enumerate_values(larger).isdisjoint(subtargets):
                    return True
            elif any(_can_reach_target(larger, subtarget) for subtarget in subtargets):
                return True
    return False


@lru_cache(maxsize=5_000)
def _enumerate_values(numbers: Ratios) -> frozenset[Ratio]:
    if len(numbers) <= 2:
        return frozenset(_combine_ratios(*numbers) if len(numbers) == 2 else numbers)
    pairs = (
        pair
        for smaller, larger in _list_partitions(numbers)
        for pair in product(_enumerate_values(smaller), _enumerate_values(larger))
    )
    return frozenset(result for pair in pairs for result in _combine_ratios(*pair))


def _combine_ratios(first: Ratio, second: Ratio) -> list[Ratio]:
    """Return the results of the six operations on two ratios, omitting division by zero."""
    (a, b), (c, d) = first, second
    ad, bc, bd = a * d, b * c, b * d
    results = []
    for numerator, denominator in (ad + bc, bd), (ad - bc, bd), (bc - ad, bd), (a * c, bd), (ad, bc), (bc, ad):
        if denominator:
            divisor = gcd(numerator, denominator) if denominator > 0 else -gcd(numerator, denominator)
            results.append((numerator // divisor, denominator // divisor))
    return results


@lru_cache(maxsize=5_000)
def _list_partitions(numbers: Ratios) -> list[tuple[Ratios, Ratios]]:
    """Return each distinct partition of `numbers` into two parts, the smaller first."""
    partitions: list[tuple[Ratios, Ratios]] = []
    for size in range(1, len(numbers) // 2 + 1):
        # Reversed, the combinations of the complementary size are the complements of these combinations.
        complements = reversed(list(combinations(numbers, len(numbers) - size)))
        pairs = dict.fromkeys(zip(combinations(numbers, size), complements, strict=True))
        partitions += [(part, rest) for part, rest in pairs if len(part) < len(rest) or part <= rest]
    return partitions
