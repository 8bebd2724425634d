"""A program that compares formulas: a JSON line in, a JSON line out. It imports nothing of Tandem's, to start fast."""

import json
import resource
import signal
import sys
from dataclasses import replace

MEMORY_BYTES = 4 * 2**30


def main() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    # It would take the last letter of 2m or 3c for a unit, and drop it.
    latex = LatexExtractionConfig(
        normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
    )

    def equal(label: str, answer: str) -> bool:
        gold, given = (parse(f"\\boxed{{{text}}}", [latex], parsing_timeout=None) for text in (label, answer))
        if not verify(gold, given, float_rounding=12, timeout_seconds=None):
            return False
        # Its tolerance is absolute, so it takes any two tiny numbers for equal.
        values = [getattr(parsed[0], "rhs", parsed[0]) for parsed in (gold, given)]
        if all(getattr(value, "is_number", False) for value in values):
            first, second = (value.doit().evalf(30) for value in values)
            if first.is_comparable and second.is_comparable and 0 < abs(first) < 1e-6:
                return bool(abs(first - second) <= 1e-9 * abs(first))
        return True

    equal("\\frac{1}{2}", "0.5")  # The parser loads on first use, which should not count against a time limit.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for line in sys.stdin:
        label, answer, seconds = json.loads(line)
        # With no handler the alarm kills this process, even inside one huge multiplication and with no parent left.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        verdict = equal(label, answer)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
