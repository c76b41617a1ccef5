"""The datasets of reasoning-gym 0.1.25: those whose reference answers score 100%, and why the others are refused."""

from difflib import get_close_matches

from tot_bench.core import UserError

SINGLE_LINE_DATASETS = (
    "ab", "acre", "advanced_geometry", "aiw", "arc_1d", "base_conversion", "basic_arithmetic", "bf",
    "binary_alternation", "bitwise_arithmetic", "caesar_cipher", "calendar_arithmetic", "chain_sum", "circuit_logic",
    "codeio", "coin_flip", "color_cube_rotation", "complex_arithmetic", "count_bits", "count_primes", "countdown",
    "course_schedule", "cryptarithm", "decimal_arithmetic", "decimal_chain_sum", "dice", "emoji_mystery",
    "family_relationships", "figlet_font", "fraction_simplification", "game_of_life", "gcd", "graph_color",
    "group_anagrams", "gsm_symbolic", "intermediate_integration", "isomorphic_strings", "jugs", "knight_swap",
    "knights_knaves", "largest_island", "lcm", "leg_counting", "letter_counting", "letter_jumble", "list_functions",
    "mahjong_puzzle", "maze", "needle_haystack", "number_filtering", "number_format", "number_sequence",
    "number_sorting", "palindrome_generation", "palindrome_partitioning", "path_star", "polynomial_equations",
    "polynomial_multiplication", "power_function", "prime_factorization", "products", "propositional_logic",
    "quantum_lock", "ransom_note", "rectangle_count", "rotten_oranges", "rubiks_cube", "self_reference",
    "sentence_reordering", "shortest_path", "simple_equations", "simple_geometry", "simple_integration", "sokoban",
    "spell_backward", "spiral_matrix", "string_insertion", "string_manipulation", "string_splitting",
    "string_synthesis", "syllogism", "time_intervals", "tsumego", "word_ladder", "word_sequence_reversal",
    "word_sorting", "zebra_puzzles",
)  # fmt: skip
# Their answers are blocks of lines, such as grids.
MULTILINE_DATASETS = (
    "arc_agi", "binary_matrix", "futoshiki", "kakurasu", "manipulate_matrix", "mini_sudoku", "modulo_grid", "n_queens",
    "pool_matrix", "rearc", "rotate_matrix", "sudoku", "survo", "tower_of_hanoi",
)  # fmt: skip
SUPPORTED_DATASETS = tuple(sorted(SINGLE_LINE_DATASETS + MULTILINE_DATASETS))
REFUSAL_CAUSES = {
    "boxnet": "it has no reference answers, so its grader cannot be checked",
    "composite": "it is a mixture of other datasets. Sweep over task.dataset instead",
    "game_of_life_halting": "its grader accepts every non-empty answer",
    "puzzle24": "its grader ignores the given numbers, so 1*2*3*4 is always correct. Use task=game24",
    "rush_hour": "it has no reference answers, so its grader cannot be checked",
}


def validate_dataset_name(name: str | None) -> str:
    """Return `name` if it is in `SUPPORTED_DATASETS`. Otherwise raise `UserError` with the cause or the valid names."""
    if name in SUPPORTED_DATASETS:
        return name
    if name in REFUSAL_CAUSES:
        raise UserError(f"task.dataset={name} is not supported: {REFUSAL_CAUSES[name]}.")
    cause = f"Unknown task.dataset {name!r}." if name else "task=reasoning_gym requires task.dataset."
    matches = get_close_matches((name or "").lower(), SUPPORTED_DATASETS)
    suggestion = f" Did you mean {' or '.join(matches)}?" if matches else ""
    raise UserError(f"{cause}{suggestion} The datasets are: {', '.join(SUPPORTED_DATASETS)}.")
